"""How each operator that runs on the NPU becomes tasks, a file a family."""

from irc.codegen.lowerings import (
    activations,
    arithmetic,
    concat,
    conversions,
    convolution,
    integers,
    picks,
    pooling,
    views,
)
from irc.codegen.lowerings.registry import LOWERINGS

FAMILIES = (
    activations,
    arithmetic,
    concat,
    conversions,
    convolution,
    integers,
    picks,
    pooling,
    views,
)

__all__ = ["LOWERINGS"]
