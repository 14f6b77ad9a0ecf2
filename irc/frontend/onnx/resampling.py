"""Pad and Resize."""

import math
from dataclasses import replace

import numpy as np

from irc import ops
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, Value, maps, unsupported
from irc.ops.base import Op
from irc.ops.breaches import bad_axes
from irc.tensor import INT64_MAX, DType, TensorType


@maps("Pad")
def pad(call: Call) -> Value:
    x, given = call[0], call.shape_input(1)
    rank = call.rank(x)
    axes = call.ints(3) or tuple(range(rank))
    if bad_axes(axes, x.type) or given.type.shape not in ((2 * len(axes),), (-1,)):
        raise error("onnx-invalid", f"its pads are {given.type}, for axes {list(axes)} of {x.type}")
    # Where each of irc's pads is among ONNX's, which are followed by a 0 for the other axes.
    places = np.full((rank, 2), -1)
    places[list(axes)] = np.arange(2 * len(axes)).reshape(2, -1).T
    mode, value = call.attribute("mode"), call.number(2) or 0.0
    if not call.is_constant(given):
        entries = call.add(ops.Concat(axis=0), given, call.const([0]))
        entries = call.add(ops.Gather(), entries, call.const(places.ravel()))
        return call.add(ops.DynamicPad(mode=mode, value=value), x, entries)
    pads = np.array([*(call.ints(1) or ()), 0])[places]
    steps: list[Op] = [ops.Pad(pads=np.maximum(pads, 0).ravel().tolist(), mode=mode, value=value)]
    if (pads < 0).any():
        starts, ends = np.maximum(-pads[:, 0], 0), np.where(pads[:, 1] < 0, pads[:, 1], INT64_MAX)
        # A crop can reach into a constant border, while the other borders copy what it leaves.
        steps.insert(mode == "constant", ops.Slice(starts=starts.tolist(), ends=ends.tolist()))
    for step in steps:
        x = call.add(step, x)
    return x


@maps("Resize", ignoring=["extrapolation_value"])  # only tf_crop_and_resize extrapolates
def resize(call: Call) -> Value:
    x, scales = call[0], call.optional(2)
    target = call.shape_input(2 if scales and scales.type.size else 3)
    op = ops.DynamicResize(
        axes=call.attribute("axes"),
        mode=call.attribute("mode"),
        coordinate_mode=call.attribute("coordinate_transformation_mode"),
        nearest_mode=call.attribute("nearest_mode"),
        cubic_coefficient=call.attribute("cubic_coeff_a"),
    )
    if op.mode != "cubic":
        call.attribute("exclude_outside")  # leaving taps out and clamping them are then the same
    if call.importer.exported_opset <= 10 and op.mode == "nearest" and call.is_constant(target):
        factors = np.asarray(call.constant(2))
        if (factors < 1).any():  # onnxruntime rounds up on the axes that such a model shrinks
            shrinking = call.const(np.minimum(factors, 1), DType.FLOAT32)
            x = call.add(replace(op, nearest_mode="ceil"), x, shrinking)
            target = call.const(np.maximum(factors, 1), DType.FLOAT32)
    policy = call.attribute("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch" or target.type.dtype.is_float:
        return call.add(op, x, target)
    stretching = ops.Resize(sizes=call.ints(3), **op.attributes())
    return call.add(_keeping_aspect(stretching, x.type, policy), x)


def _keeping_aspect(op: ops.Resize, x: TensorType, policy: str) -> ops.Resize:
    stretched = op.result_type([x])
    if not x.is_static or policy not in ("not_larger", "not_smaller"):
        raise unsupported(f"keep_aspect_ratio_policy={policy} for {x}")
    axes = op.on_axes(x).axes or ()
    ratios = (stretched.shape[axis] / x.shape[axis] for axis in axes)
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    sizes = tuple(math.floor(x.shape[axis] * scale + 0.5) for axis in axes)
    return replace(op, sizes=sizes, scales=(scale,) * len(axes))
