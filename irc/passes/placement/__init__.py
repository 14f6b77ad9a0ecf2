"""Passes that decide where each node runs: on the NPU or on the host."""
