"""Translates convolutions, transposed convolutions and pools."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from irc import ops
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, Value, maps, unsupported
from irc.frontend.onnx.geometry import Geometry
from irc.frontend.onnx.sizes import Sizes
from irc.ops import window
from irc.ops.conv import Convolution
from irc.ops.pools import WindowPool
from irc.ops.window import SAME_LOWER, Window
from irc.tensor import INT64_MAX

# The `slack` of `Geometry.same_border`: onnxruntime crops less for a convolution than for a pool.
_CONV_SLACK = 1


def _convolved(call: Call) -> tuple[Geometry, Value, Value]:
    geometry = Geometry(call, call.rank(call[1]) - 2)
    return geometry, geometry.lifted(call[0]), geometry.lifted(call[1])


@maps("Conv", ignoring=["kernel_shape"])
def conv(call: Call) -> Value:
    geometry, x, filter = _convolved(call)
    windows, padding = geometry.windows(x, filter.type.shape[2:]), geometry.padding
    kind = ops.Conv3D if geometry.given_axes == 3 else ops.Conv2D
    too_wide = padding and _axis_over_dilation_limit(kind, windows) is not None
    if too_wide or padding == SAME_LOWER or geometry.skips_a_gap(windows, _CONV_SLACK):
        border = geometry.same_border(x, geometry.spans(windows), _CONV_SLACK)
        x, windows = geometry.bordered(x, windows, replace(border, after=border.after.at_least(0)))
        padding = None
    op = kind(groups=call.attribute("group"), padding=padding, **geometry.attributes(windows))
    # irc would infer the group count from the channels, but in ONNX a mismatch is invalid.
    if op.effective_groups(x.type, filter.type) != op.groups:
        message = f"group is {op.groups}, but x is {x.type} and the filter is {filter.type}"
        raise error("groups-match", message)
    return geometry.lowered(_within_limits(geometry, op, windows, x, filter, call.optional(2)))


def _axis_over_dilation_limit(kind: type[Convolution], windows: list[Window]) -> int | None:
    """Return the first spatial axis whose dilation exceeds the limit of `kind`, or None."""
    limits = zip(windows, kind.max_dilations.values(), strict=True)
    return next((i for i, (w, most) in enumerate(limits) if w.dilation > most), None)


def _within_limits(
    geometry: Geometry,
    op: Convolution,
    windows: list[Window],
    x: Value,
    filter: Value,
    bias: Value | None,
) -> Value:
    """Emit the convolution, splitting it by taps if a dilation exceeds irc's limit.

    ONNX has no such limit. Along that axis each tap convolves its own slice of x, and the results
    are summed.
    """
    call = geometry.call
    if (index := _axis_over_dilation_limit(type(op), windows)) is None:
        return call.add(replace(op, **geometry.attributes(windows)), x, filter, bias)
    axis, w = index + 2, windows[index]
    pads = [pad for i in range(op.rank) for pad in ((w.before, w.after) if i == axis else (0, 0))]
    x, plain = call.add(ops.Pad(pads=tuple(pads)), x), list(windows)
    plain[index] = replace(w, dilation=1, before=0, after=0)
    terms = []
    for tap in range(taps := call.dim(filter, axis)):
        part = call.slice(x, axis, tap * w.dilation, (tap + 1 - taps) * w.dilation or INT64_MAX)
        kernel = call.slice(filter, axis, tap, tap + 1)
        terms.append(_within_limits(geometry, op, plain, part, kernel, None if tap else bias))
    return call.onnx("Sum", *terms)


@maps("ConvTranspose", ignoring=["kernel_shape"])
def conv_transpose(call: Call) -> Value:
    geometry, x, filter = _convolved(call)
    windows = geometry.windows(x, filter.type.shape[2:])
    extras, sizes, padding = geometry.entries("output_padding", 0), None, None
    if call.attribute("output_shape"):
        sizes, padding = geometry.entries("output_shape", 1), geometry.padding or SAME_LOWER
    elif geometry.padding:
        lower = geometry.padding == SAME_LOWER
        axes = zip(windows, geometry.spans(windows), extras, strict=True)
        windows = [_cut_by_same(w, span + extra, lower) for w, span, extra in axes]
    kind = ops.Conv3DTranspose if geometry.given_axes == 3 else ops.Conv2DTranspose
    op = kind(
        groups=call.attribute("group"),
        output_padding=extras if any(extras) else (0,),
        output_size=sizes,
        padding=padding,
        **geometry.attributes(windows),
    )
    return geometry.lowered(call.add(op, x, filter, call.optional(2)))


@maps("Col2Im")
def col2im(call: Call) -> Value:
    """Translate Col2Im as a transposed convolution with one-hot kernels, one for each tap."""
    x, sizes, block = call[0], call.ints(1) or (), call.ints(2) or ()
    geometry, taps = Geometry(call, len(block)), math.prod(block)
    if len(sizes) != len(block) or min(block) < 1 or call.dim(x, 1) % taps:
        raise error("onnx-invalid", f"{x.type} holds no blocks of {list(block)} of {list(sizes)}")
    lifted = (1,) * (len(block) == 1)
    windows = geometry.windows_on((*lifted, *sizes), (*lifted, *block))[len(lifted) :]
    maps = Sizes.of(call, x, [0, 1]).followed_by([w.outputs for w in windows]).shaping(x)
    channels = x.type.shape[1] // taps
    places = call.const(np.eye(taps).reshape(taps, 1, *block), x.type.dtype)
    filter = call.add(ops.Tile(multiples=(channels, 1, *[1] * len(block))), places)
    unreached = [(w.padded - w.span) % w.stride for w in windows]
    given = call.attributes("dilations", "pads", "strides")
    return call.onnx(
        "ConvTranspose", maps, filter, group=channels, output_padding=unreached, **given
    )


def _cut_by_same(w: Window, reach: int, lower: bool) -> Window:
    """Return a transposed convolution's window with the SAME pads that onnxruntime uses.

    Unlike irc's SAME, they never add outputs when the kernel's `reach` is shorter than its stride.
    """
    cut = max(reach - w.stride, 0)
    before = (cut + lower) // 2
    return replace(w, before=before, after=cut - before)


def _pool(
    call: Call, flat: type[WindowPool], deep: type[WindowPool], **more: Any
) -> tuple[Geometry, Value, WindowPool]:
    geometry = Geometry(call, len(call.attribute("kernel_shape")))
    x, taps = geometry.lifted(call[0]), geometry.entries("kernel_shape", 1)
    op = (deep if geometry.given_axes == 3 else flat)(
        ksize=window.arranged(geometry.format, taps),
        ceil_mode=bool(call.attribute("ceil_mode")),
        padding=geometry.padding,
        **geometry.attributes(geometry.windows(x, taps)),
        **more,
    )
    return geometry, x, op


def _with_whole_windows(geometry: Geometry, x: Value, op: WindowPool, value: float) -> Value:
    """Emit the pool with onnxruntime's window positions, on explicit padding of `value`.

    The padding is extended so that every window lies entirely inside it.
    """
    op.result_type([x.type])
    taps, strides = geometry.entries("kernel_shape", 1), geometry.entries("strides", 1)
    windows, sizes = geometry.windows(x, taps), geometry.sizes(x)
    spans = geometry.spans(windows)
    # onnxruntime computes a pool's SAME pads without its dilation.
    border = geometry.same_border(x, taps) if op.padding else geometry.given_border(windows)
    end = border.before + sizes
    room = end + border.after - spans
    if op.ceil_mode:
        last_start = (room + -room % strides).at_most((end - 1).over(strides) * strides)
    else:
        last_start = room.over(strides) * strides
    border = replace(border, after=last_start + spans - end)
    x, windows = geometry.bordered(x, windows, border, value)
    op = replace(op, pads=window.pads_of(windows), padding=None, ceil_mode=False)
    return geometry.call.add(op, x)


def _pool_after_cropping(geometry: Geometry, x: Value, op: WindowPool) -> Value:
    """Emit the pool, first cropping x as onnxruntime does when SAME windows end before x does."""
    if geometry.skips_a_gap(windows := op.windows(x.type)):
        border = geometry.same_border(x, geometry.spans(windows))
        x = replace(border, after=border.after.at_least(0)).crop(x)
    return geometry.call.add(op, x)


@maps("MaxPool", ignoring=["storage_order"])
def max_pool(call: Call) -> Value:
    if isinstance(quantize := call[0].op, ops.Quantize) and quantize.axis is None:
        # A QOperator model pools integers. Dequantize, pool and Quantize is equivalent, and runs on
        # the NPU.
        real = call.add(
            ops.Dequantize(scale=quantize.scale, zero_point=quantize.zero_point), call[0]
        )
        given = call.attributes(*call.schema.attributes)
        return call.add(quantize, call.onnx("MaxPool", real, **given))
    geometry, x, op = _pool(call, ops.MaxPool, ops.MaxPool3D)
    if op.padding and max(op.dilations) > 1:
        return geometry.lowered(_with_whole_windows(geometry, x, op, x.type.dtype.bounds[0]))
    return geometry.lowered(_pool_after_cropping(geometry, x, op))


@maps("AveragePool")
def average_pool(call: Call) -> Value:
    counted = bool(call.attribute("count_include_pad"))
    geometry, x, op = _pool(call, ops.AvgPool, ops.AvgPool3D, count_include_pad=counted)
    return geometry.lowered(_pool_after_cropping(geometry, x, op))


@maps("LpPool")
def lp_pool(call: Call) -> Value:
    geometry, x, op = _pool(call, ops.AvgPool, ops.AvgPool3D, count_include_pad=True)
    means = _with_whole_windows(geometry, _powers(call, x), op, 0)
    sums = call.broadcasting(ops.Mul(), means, math.prod(op.ksize))
    return geometry.lowered(_roots(call, sums))


@maps("GlobalLpPool")
def global_lp_pool(call: Call) -> Value:
    axes = tuple(range(2, call.rank(call[0])))
    summing = ops.ReduceSum(axes=axes, keep_dims=True)
    return _roots(call, call.add(summing, _powers(call, call[0])))


def _powers(call: Call, x: Value) -> Value:
    if (p := call.attribute("p")) <= 0:
        raise unsupported(f"p={p}")
    return call.broadcasting(ops.Pow(), call.add(ops.Abs(), x), p)


def _roots(call: Call, sums: Value) -> Value:
    return call.broadcasting(ops.Pow(), sums, 1 / call.attribute("p"))
