"""Translates Pad, and applies the padding of convolutions and pools. A negative pad crops."""

from dataclasses import dataclass

import numpy as np

from irc import ops
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, Value, maps
from irc.frontend.onnx.sizes import Sizes
from irc.ops.base import Ints
from irc.ops.common_constraints import bad_axes
from irc.tensor import INT64_MAX


@dataclass(frozen=True)
class Border:
    """The amounts of padding before and after each of `axes`, which may be symbolic or negative."""

    axes: Ints
    before: Sizes
    after: Sizes

    def crop(self, x: Value) -> Value:
        """Crop x by the pads that are negative."""
        starts, ends = (-self.before).at_least(0), self.after.at_most(0)
        if starts.is_zero and ends.is_zero:
            return x
        bounds = starts.followed_by(ends.replacing(0, INT64_MAX))
        return bounds.call.add(ops.DynamicSlice(axes=self.axes), x, bounds.value)

    def extend(self, x: Value, mode: str = "constant", value: float = 0.0) -> Value:
        """Pad x by the pads that are positive."""
        in_pairs = np.arange(2 * len(self.axes)).reshape(2, -1).T.ravel()
        pads = self.before.followed_by(self.after).picked(in_pairs).at_least(0)
        return pads.call.add(ops.DynamicPad(axes=self.axes, mode=mode, value=value), x, pads.value)


@maps("Pad")
def pad(call: Call) -> Value:
    x, given = call[0], call.shape_input(1)
    axes = call.ints(3) or tuple(range(call.rank(x)))
    if bad_axes(axes, x.type) or given.type.shape not in ((2 * len(axes),), (-1,)):
        raise error("onnx-invalid", f"its pads are {given.type}, for axes {list(axes)} of {x.type}")
    pads, places = Sizes.held_by(call, given), np.arange(len(axes))
    border = Border(axes, pads.picked(places), pads.picked(places + len(axes)))
    mode, value = call.attribute("mode"), call.number(2) or 0.0
    # A constant border is added first, since a crop may cut into it. Other modes crop first, since
    # they copy from what remains.
    if mode == "constant":
        return border.crop(border.extend(x, mode, value))
    return border.extend(border.crop(x), mode, value)
