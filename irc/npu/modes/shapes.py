"""Windows that the registers allow, but that are larger than any reported from a board.

They are no modes, and change no mode's evidence. The self-test probes them all the same.
"""

from collections.abc import Callable

from numpy.typing import ArrayLike

from irc.npu.decode import Window, decode

SHAPES: dict[str, Callable[[Window], bool]] = {
    "long-stride": lambda window: window.stride > 2,
    "long-dilation": lambda window: window.dilation > 2,
    "large-kernel": lambda window: window.kernel > 5,
}


def shapes_of(words: ArrayLike) -> set[str]:
    """Those that one task's convolution has, along either axis."""
    conv = decode(words).body.conv
    windows = (conv.y, conv.x) if conv else ()
    return {name for name, exceeds in SHAPES.items() if any(map(exceeds, windows))}
