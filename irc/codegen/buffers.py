"""Creates the buffers for a graph's tensors. They get their addresses later."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from irc.data.limits import MAX_TASKS
from irc.diagnostics import error
from irc.npu.cubes import Buffer, Ref, Volume
from irc.npu.layout import MAX_RANK, Layout
from irc.npu.weights import WeightBlock
from irc.tensor import Array, TensorType


@lru_cache(maxsize=4096)
def layout_of(type: TensorType) -> Layout:
    """Return a type's layout.

    Axes past the fifth are merged into the depth, which moves no element.
    """
    layout = Layout(type.dtype, type.shape)
    return layout if type.rank <= MAX_RANK else Layout(type.dtype, layout.volume)


def scratch(name: str, layout: Layout) -> Volume:
    return Volume.of(layout, Ref(Buffer(name, layout.nbytes)))


def constant(name: str, form: Layout | WeightBlock, values: Callable[[], Array]) -> Ref:
    """Make a constant buffer in a packed form. `values` runs only if a chosen task reads it."""
    return Ref(Buffer(name, form.nbytes, lambda memory: form.pack(values(), memory)))


def repeating(name: str, size: int, period: Array) -> Ref:
    """Make a constant that repeats the bytes of `period`. Only what its tasks read is stored."""

    def fill(memory: Array) -> None:
        memory[:] = np.resize(period.view(np.uint8), len(memory))

    return Ref(Buffer(name, size, fill, period=period.nbytes))


@lru_cache(maxsize=256)
def zeros(size: int) -> Ref:
    return Ref(Buffer("zeros", size, lambda memory: None))


def require_room_for(tasks: int, name: str) -> None:
    if tasks > MAX_TASKS:
        message = f"with {name} the program would have at least {tasks:,} tasks"
        raise error("too-many-tasks", f"{message}; the limit is {MAX_TASKS:,}")
