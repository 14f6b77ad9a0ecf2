"""Passes that choose each value's dtype, so that the outputs stay within the error budget."""
