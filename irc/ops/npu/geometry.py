"""The stride, dilation, padding and upsampling attributes of lowered window operators."""

from collections.abc import Sequence
from typing import TypedDict

from irc.ops.base import Ints, attributes
from irc.ops.traits import ChannelsFirst
from irc.ops.window import Sliding, Window
from irc.tensor import Shape


class Geometry(TypedDict):
    strides: Ints
    dilations: Ints
    pads: Ints
    upsampling: Ints


@attributes
class Slides(ChannelsFirst):
    """Each list has one entry for each spatial axis, except `pads`, which has two. An empty list
    means the default.

    A negative pad crops. `upsampling` spreads the inputs that far apart, with padding between them.
    """

    strides: Ints = ()
    dilations: Ints = ()
    pads: Ints = ()
    upsampling: Ints = ()

    def slidings(self, sizes: Shape, taps: Shape) -> list[Sliding]:
        ones, pads = (1,) * len(sizes), self.pads or (0, 0) * len(sizes)
        lists = (self.strides or ones, self.dilations or ones, pads[::2], pads[1::2])
        found = []
        for size, factor, *rest in zip(sizes, self.upsampling or ones, taps, *lists, strict=True):
            window = Window((size - 1) * factor + 1, *rest)
            found.append(
                Sliding(window.positions, window.stride, window.dilation, window.before, factor)
            )
        return found

    def misfit(self, sizes: Shape, taps: Shape) -> str | None:
        """Return why a kernel of `taps` cannot slide over `sizes`, or None if it can."""
        steps = (taps, self.strides, self.dilations, self.upsampling)
        lengths = {len(entries) for entries in steps if entries} | {len(taps)}
        if lengths != {len(sizes)} or len(self.pads) not in (0, 2 * len(sizes)):
            return f"the lists do not suit {len(sizes)} spatial axes"
        if min(entry for entries in (sizes, *steps) for entry in (*entries, 1)) < 1:
            return "a size, a tap count or a step is below 1"
        axes = self.slidings(sizes, taps)
        if any(axis.outputs < 1 or min(axis.stride, axis.upsampling) > 1 for axis in axes):
            return "an axis has no outputs, or both a stride and upsampling"
        return None


def geometry(sizes: Shape, taps: Shape, axes: Sequence[Sliding]) -> Geometry:
    """Return the attributes that slide as `axes` do, omitting values that have no effect."""
    strides = tuple(axis.stride if axis.outputs > 1 else 1 for axis in axes)
    dilations = tuple(axis.dilation if n > 1 else 1 for axis, n in zip(axes, taps, strict=True))
    upsampling = tuple(axis.upsampling for axis in axes)
    pads: list[int] = []
    for size, count, axis, stride in zip(sizes, taps, axes, strides, strict=True):
        last = (axis.outputs - 1) * stride + (count - 1) * axis.dilation - axis.before
        after = last - (size - 1) * axis.upsampling
        pads += [axis.before, 0 if -stride < after < 0 else after]
    return Geometry(
        strides=strides if max(strides) > 1 else (),
        dilations=dilations if max(dilations) > 1 else (),
        pads=tuple(pads) if any(pads) else (),
        upsampling=upsampling if max(upsampling) > 1 else (),
    )
