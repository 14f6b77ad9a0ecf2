"""Passes that choose each value's layout in the NPU's memory."""
