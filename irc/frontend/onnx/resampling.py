"""Translates Resize, GridSample and RoiAlign."""

from dataclasses import replace

from irc import ops
from irc.frontend.onnx.call import Call, Value, maps
from irc.tensor import DType


# The ignored attribute applies only to tf_crop_and_resize, which is not supported.
@maps("Resize", ignoring=["extrapolation_value"])
def resize(call: Call) -> Value:
    x, scales = call[0], call.optional(2)
    target = call.shape_input(2 if scales and scales.type.size else 3)
    op = call.operator(ops.DynamicResize)
    if call.site.exported_opset <= 10 and op.mode == "nearest" and _may_shrink(call, target):
        # Up to opset 10, onnxruntime rounds nearest indices up on the axes that shrink.
        shrinking = call.broadcasting(ops.Minimum(), target, 1)
        x = call.add(replace(op, nearest_mode="ceil"), x, shrinking)
        target = call.broadcasting(ops.Maximum(), target, 1)
    # QOperator models resize integers linearly. The result is computed in float and truncated.
    if x.type.dtype.is_integer and op.mode == "linear":
        return call.cast(call.add(op, call.cast(x, DType.FLOAT32), target), x.type.dtype)
    return call.add(op, x, target)


def _may_shrink(call: Call, scales: Value) -> bool:
    return not call.is_constant(scales) or bool((call.scope.elements(scales) < 1).any())


@maps("GridSample")
def grid_sample(call: Call) -> Value:
    # Before opset 20 the modes are called "bilinear" and "bicubic".
    op = call.operator(ops.GridSample, mode=call.attribute("mode").removeprefix("bi"))
    return call.add(op, *call.inputs)


@maps("RoiAlign")
def roi_align(call: Call) -> Value:
    op = call.operator(
        ops.RoiAlign,
        output_size=(call.attribute("output_height"), call.attribute("output_width")),
        aligned=call.attribute("coordinate_transformation_mode") == "half_pixel",
    )
    return call.add(op, *call.inputs)
