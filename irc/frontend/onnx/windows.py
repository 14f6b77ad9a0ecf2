"""Convolutions and pools. Those with one spatial axis become 2-D ones of height 1."""

import math
from dataclasses import dataclass, replace
from typing import Any

from irc import ops
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, Value, maps, unsupported
from irc.ops import window
from irc.ops.base import Ints, Op
from irc.ops.pools import Pool
from irc.ops.window import SAME, Window
from irc.tensor import INT64_MAX, UNKNOWN_DIM, Format


@dataclass(frozen=True)
class Geometry:
    """A node's window attributes, read for 2 or 3 spatial axes."""

    call: Call
    given_axes: int

    def __post_init__(self) -> None:
        if not 1 <= self.given_axes <= 3:
            raise unsupported(f"{self.given_axes} spatial axes")
        if self.auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise error("onnx-invalid", f"auto_pad is {self.auto_pad!r}")

    @property
    def format(self) -> Format:
        return Format.NCDHW if self.given_axes == 3 else Format.NCHW

    @property
    def auto_pad(self) -> str:
        return str(self.call.attribute("auto_pad") or "NOTSET")

    def lifted(self, x: Value) -> Value:
        """A feature map or a filter, as irc's operator takes it."""
        if x.type.has_rank and x.type.rank != self.given_axes + 2:
            raise error("x-rank", f"{x.name} is {x.type}, but the kernel is {self.given_axes}-D")
        if self.given_axes == 1:
            return self.call.add(ops.Unsqueeze(axes=(2,), format=self.format), x)
        return self.call.tagged(x, self.format)

    def lowered(self, y: Value) -> Value:
        return self.call.add(ops.Squeeze(axes=(2,)), y) if self.given_axes == 1 else y

    def entries(self, name: str, least: int, sides: int = 1) -> Ints:
        """A list attribute, whose least value is also its default."""
        count = self.given_axes * sides
        given = self.call.attribute(name) or (least,) * count
        if len(given) != count or min(given) < least:
            raise error("onnx-invalid", f"{name} is {list(given)}, for {self.given_axes} axes")
        return given if self.given_axes > 1 else tuple(n for side in given for n in (least, side))

    def windows(self, x: Value, taps: Ints) -> list[Window]:
        """The windows with the pads that are written out, which `auto_pad` overrides."""
        listed = self.entries("pads", 0, sides=2)  # every pad before, then every pad after
        pads = [pad for axis in range(len(taps)) for pad in listed[axis :: len(taps)]]
        steps = self.entries("strides", 1), self.entries("dilations", 1)
        sizes = window.spatial_dims(x.type)
        return window.windows(sizes, taps, *steps, pads if self.auto_pad == "NOTSET" else None)

    def attributes(self, windows: list[Window]) -> dict[str, Any]:
        return {
            "strides": window.arranged(self.format, (w.stride for w in windows)),
            "dilations": window.arranged(self.format, (w.dilation for w in windows)),
            "pads": window.pads_of(windows),
            "data_format": self.format.value,
        }

    def sliding_attributes(self, x: Value, taps: Ints) -> dict[str, Any]:
        """The attributes of a convolution or a pool."""
        windows = self.windows(x, taps)
        if self.auto_pad == "SAME_UPPER":
            return self.attributes(windows) | {"padding": SAME}
        if self.auto_pad == "SAME_LOWER":
            # At stride 1 the pads are the same for every size.
            windows = [replace(w, size=1) if w.stride == 1 else w for w in windows]
            windows = [_known(w, "SAME_LOWER with a stride").same(lower=True) for w in windows]
        return self.attributes(windows)


def _known(w: Window, feature: str) -> Window:
    if UNKNOWN_DIM in (w.size, w.taps):
        raise unsupported(f"{feature} on a symbolic dim; export the model with fixed dims")
    return w


def _convolved(call: Call) -> tuple[Geometry, Value, Value]:
    geometry = Geometry(call, call.rank(call[1]) - 2)
    return geometry, geometry.lifted(call[0]), geometry.lifted(call[1])


@maps("Conv", ignoring=["kernel_shape"])
def conv(call: Call) -> Value:
    geometry, x, filter = _convolved(call)
    x = _centred(geometry, x, filter.type.shape[2:], slack=1)
    kind = ops.Conv3D if geometry.given_axes == 3 else ops.Conv2D
    op = kind(
        groups=call.attribute("group"), **geometry.sliding_attributes(x, filter.type.shape[2:])
    )
    if op.effective_groups(x.type, filter.type) != op.groups:  # irc would infer what ONNX refuses
        message = f"group is {op.groups}, but x is {x.type} and the filter is {filter.type}"
        raise error("groups-match", message)
    return geometry.lowered(call.add(op, x, filter, call.optional(2)))


@maps("ConvTranspose", ignoring=["kernel_shape"])
def conv_transpose(call: Call) -> Value:
    geometry, x, filter = _convolved(call)
    windows = geometry.windows(x, filter.type.shape[2:])
    extras = list(geometry.entries("output_padding", 0))
    sizes = geometry.entries("output_shape", 1) if call.attribute("output_shape") else None
    if sizes or geometry.auto_pad.startswith("SAME"):
        for axis, w in enumerate(windows):
            w = replace(w, before=0, after=0)
            # SAME cuts as much from every size.
            w = _known(w if sizes else replace(w, size=1), "output_shape")
            excess = w.transposed_outputs(extras[axis]) - (sizes[axis] if sizes else w.stride)
            if sizes and excess < 0:
                extras[axis] -= excess
            cut = max(excess, 0)
            before = (cut + (geometry.auto_pad != "SAME_UPPER")) // 2
            windows[axis] = replace(w, before=before, after=cut - before)
    kind = ops.Conv3DTranspose if geometry.given_axes == 3 else ops.Conv2DTranspose
    padding = tuple(extras) if any(extras) else (0,)
    op = kind(
        groups=call.attribute("group"), output_padding=padding, **geometry.attributes(windows)
    )
    return geometry.lowered(call.add(op, x, filter, call.optional(2)))


def _pooled(
    call: Call, flat: type[Pool], deep: type[Pool], **more: Any
) -> tuple[Geometry, Value, Pool]:
    geometry = Geometry(call, len(call.attribute("kernel_shape")))
    x, taps = geometry.lifted(call[0]), geometry.entries("kernel_shape", 1)
    if call.op_type != "MaxPool":
        x = _centred(geometry, x, taps)
    op = (deep if geometry.given_axes == 3 else flat)(
        ksize=window.arranged(geometry.format, taps),
        ceil_mode=bool(call.attribute("ceil_mode")),
        **geometry.sliding_attributes(x, taps),
        **more,
    )
    return geometry, x, op


def _centred(geometry: Geometry, x: Value, taps: Ints, slack: int = 0) -> Value:
    """Where SAME windows stop short of the edge, onnxruntime skips half the gap, less `slack`."""
    if not geometry.auto_pad.startswith("SAME"):
        return x
    skips = []
    for w in geometry.windows(x, taps):
        if w.stride - w.span < 2 + slack:
            skips.append(0)
            continue
        gap = (_known(w, "SAME with gaps between windows").size - 1) % w.stride + 1 - w.span
        skips.append(max(gap - slack - (geometry.auto_pad == "SAME_LOWER"), 0) // 2)
    if not any(skips):
        return x
    return geometry.call.add(ops.Slice(starts=(0, 0, *skips), ends=(INT64_MAX,) * x.type.rank), x)


@maps("MaxPool", ignoring=["storage_order"])
def max_pool(call: Call) -> Value:
    geometry, x, op = _pooled(call, ops.MaxPool, ops.MaxPool3D)
    return geometry.lowered(call.add(op, x))


@maps("AveragePool")
def average_pool(call: Call) -> Value:
    counted = bool(call.attribute("count_include_pad"))
    geometry, x, op = _pooled(call, ops.AvgPool, ops.AvgPool3D, count_include_pad=counted)
    return geometry.lowered(call.add(op, x))


@maps("LpPool")
def lp_pool(call: Call) -> Value:
    geometry, x, op = _pooled(call, ops.AvgPool, ops.AvgPool3D, count_include_pad=True)
    if op.ceil_mode:  # the overhang must count too, for the mean to be a sum over a fixed number
        op.result_type([x.type])
        pads = window.pads_of(_known(w, "ceil_mode") for w in op.windows(x.type))
        op = replace(op, pads=tuple(max(pad, 0) for pad in pads), padding=None, ceil_mode=False)
    return geometry.lowered(_lp_norm(call, x, op, math.prod(op.ksize)))


@maps("GlobalLpPool")
def global_lp_pool(call: Call) -> Value:
    axes = tuple(range(2, call.rank(call[0])))
    return _lp_norm(call, call[0], ops.ReduceSum(axes=axes, keep_dims=True), 1)


def _lp_norm(call: Call, x: Value, summing: Op, factor: int) -> Value:
    p = call.attribute("p")
    if p <= 0:
        raise unsupported(f"p={p}")
    sums = call.add(summing, call.broadcasting(ops.Pow(), call.add(ops.Abs(), x), p))
    return call.broadcasting(ops.Pow(), call.broadcasting(ops.Mul(), sums, factor), 1 / p)


@maps("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call) -> Value:
    averaging = call.op_type == "GlobalAveragePool"
    return call.add(ops.GlobalAveragePool() if averaging else ops.GlobalMaxPool(), call[0])
