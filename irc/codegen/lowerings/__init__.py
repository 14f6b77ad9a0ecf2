"""This package lowers each operator that runs on the NPU to tasks, with a file for each family."""

from irc.codegen.lowerings import (  # noqa: F401 (importing a family registers its lowerings)
    convolution,
    elementwise,
    integers,
    matmul,
    moves,
    pooling,
    rings,
)
from irc.codegen.lowerings.registry import lowered

__all__ = ["lowered"]
