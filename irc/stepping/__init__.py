"""The timing of a graph that runs a few frames at a time, shared by compiler and runtime."""
