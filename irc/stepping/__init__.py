"""Frame timing for graphs that run a few frames at a time. Compiler and runtime both use it."""
