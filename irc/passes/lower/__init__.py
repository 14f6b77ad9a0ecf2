"""Passes that lower the language's operators to the few `npu.` ones that are close to a task."""
