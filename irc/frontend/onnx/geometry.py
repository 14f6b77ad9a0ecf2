"""Reads the window attributes of an ONNX convolution or pool. 1-D becomes 2-D with height 1."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from irc import ops
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, Value, unsupported
from irc.frontend.onnx.sizes import Border, Sizes
from irc.ops import window
from irc.ops.base import Ints
from irc.ops.window import SAME, SAME_LOWER, Window
from irc.tensor import UNKNOWN_DIM, Format


class Geometry:
    """A node's strides, dilations and pads, converted to irc's 2 or 3 spatial axes."""

    def __init__(self, call: Call, given_axes: int) -> None:
        if not 1 <= given_axes <= 3:
            raise unsupported(f"{given_axes} spatial axes")
        self.call, self.given_axes = call, given_axes
        self.format = Format.NCDHW if given_axes == 3 else Format.NCHW
        self.axes = tuple(range(2, len(self.format)))
        self.auto_pad = call.attribute("auto_pad") or "NOTSET"
        if self.auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise error("onnx-invalid", f"auto_pad is {self.auto_pad!r}")
        # This is irc's `padding`, which is None unless `auto_pad` is a kind of SAME.
        self.padding = {"SAME_UPPER": SAME, "SAME_LOWER": SAME_LOWER}.get(self.auto_pad)

    def lifted(self, x: Value) -> Value:
        """Put a feature map or filter in irc's format, adding a height of 1 if it is 1-D."""
        if x.type.has_rank and x.type.rank != self.given_axes + 2:
            raise error("x-rank", f"{x.name} is {x.type}, but the kernel is {self.given_axes}-D")
        if self.given_axes == 1:
            return self.call.add(ops.Unsqueeze(axes=(2,), format=self.format), x)
        return self.call.tagged(x, self.format)

    def lowered(self, y: Value) -> Value:
        return self.call.add(ops.Squeeze(axes=(2,)), y) if self.given_axes == 1 else y

    def entries(self, name: str, least: int, sides: int = 1) -> Ints:
        """Read and validate the list attribute `name`, which has `sides` entries for each axis.

        `least` is both the smallest valid entry and the default.
        """
        count = self.given_axes * sides
        given = self.call.attribute(name) or (least,) * count
        if len(given) != count or min(given) < least:
            raise error("onnx-invalid", f"{name} is {list(given)}, for {self.given_axes} axes")
        return given if self.given_axes > 1 else tuple(n for side in given for n in (least, side))

    def windows(self, x: Value, taps: Ints) -> list[Window]:
        """Return the window on each spatial axis of x. With `auto_pad`, its pads are left at 0."""
        return self.windows_on(window.spatial_dims(x.type), taps)

    def windows_on(self, sizes: Sequence[int], taps: Ints) -> list[Window]:
        # ONNX lists all the leading pads, and then all the trailing ones.
        listed = self.entries("pads", 0, sides=2)
        pads = [pad for axis in range(len(taps)) for pad in listed[axis :: len(taps)]]
        steps = self.entries("strides", 1), self.entries("dilations", 1)
        return window.windows(sizes, taps, *steps, pads if self.auto_pad == "NOTSET" else None)

    def attributes(self, windows: list[Window]) -> dict[str, Any]:
        return {
            "strides": window.arranged(self.format, (w.stride for w in windows)),
            "dilations": window.arranged(self.format, (w.dilation for w in windows)),
            "pads": window.pads_of(windows),
            "data_format": self.format.value,
        }

    def sizes(self, x: Value) -> Sizes:
        return Sizes.of(self.call, x, self.axes)

    def same_border(self, x: Value, spans: Sequence[int], slack: int = 0) -> Border:
        """Return the pads for SAME as onnxruntime computes them.

        They are negative if the last window ends before the input does. onnxruntime then crops half
        of that gap, after subtracting `slack`, from the start of the axis.
        """
        strides = self.entries("strides", 1)
        # At stride 1 the pads do not depend on the input's size, so any constant stands in for it.
        sizes = self.sizes(x) if max(strides) > 1 else Sizes(self.call, self.call.const(strides))
        excess = -((sizes - 1) % strides) + spans - 1
        first = excess + int(self.padding == SAME_LOWER)
        before = first.at_least(0).over(2) + (first + slack).at_most(0).over(2)
        return Border(self.axes, before, excess - before)

    def given_border(self, windows: list[Window]) -> Border:
        pads = window.pads_of(windows)
        before, after = (Sizes(self.call, self.call.const(pads[side::2])) for side in (0, 1))
        return Border(self.axes, before, after)

    def skips_a_gap(self, windows: list[Window], slack: int = 0) -> bool:
        """Whether `same_border` would crop the start of an axis, for some input size."""
        gaps = (w.stride - max(w.span, 1) for w in windows)
        return bool(self.padding) and max(gaps) >= 2 + slack

    def spans(self, windows: list[Window]) -> list[int]:
        if any(w.taps == UNKNOWN_DIM for w in windows):
            raise self.call.needs_shapes("the size of its kernel")
        return [w.span for w in windows]

    def bordered(
        self, x: Value, windows: list[Window], border: Border, value: float = 0.0
    ) -> tuple[Value, list[Window]]:
        """Apply `border`, and return the new x with the windows that read it.

        Known pads go into the windows. Symbolic ones become a Pad of `value`, which fold-pads
        merges into the operator once the shapes are bound.
        """
        before, after = border.before.at_least(0).known, border.after.at_least(0).known
        x = border.crop(x)
        if before is None or after is None:
            x = border.extend(x, value=value)
            before = after = (0,) * len(windows)
        sides = zip(windows, before, after, strict=True)
        return x, [replace(w, before=first, after=last) for w, first, last in sides]
