"""Choosing the dtype of each value, so that the outputs stay within the error budget."""
