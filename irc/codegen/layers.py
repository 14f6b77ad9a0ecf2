"""Converts lowered convolutions to the `ConvLayer` descriptions that the tiler takes."""

from collections.abc import Sequence

from irc.data.limits import MAX_TASKS
from irc.npu.axes import Axis
from irc.npu.cost import TIMINGS
from irc.npu.layout import Layout
from irc.npu.tiler import least_tasks, tilings
from irc.npu.tiling import ConvLayer, Tiling
from irc.ops.window import Sliding
from irc.options import Options
from irc.tensor import DType, Shape, TensorType


def volume_axes(sizes: Shape, taps: Shape, slidings: Sequence[Sliding]) -> list[Axis]:
    """Return a window's depth, height and width axes. A 2-D window gets a depth of one."""
    axes = [
        Axis(size, axis.outputs, count, axis.stride, axis.dilation, axis.before, axis.upsampling)
        for size, count, axis in zip(sizes, taps, slidings, strict=True)
    ]
    return [Axis(1, 1)] * (3 - len(axes)) + axes


def conv_layer(
    x: TensorType, result: DType, kernels: int, groups: int, axes: Sequence[Axis], options: Options
) -> ConvLayer:
    depth, height, width = axes
    batch, channels = x.shape[:2]
    return ConvLayer(
        *(x.dtype, result, batch, channels, kernels, groups, depth, height, width),
        timing=TIMINGS[options.target],
        address_window=options.address_window,
    )


def usable_tilings(layer: ConvLayer, has_residual: bool = False) -> list[Tiling]:
    """Return the tilings that a convolution can use.

    If the result is int8, each sum must be completed in a single task.
    """
    views = [layer]
    if not has_residual:  # A residual must have dense rows, which rules out frames as rows.
        area = layer.height.outputs * layer.width.outputs
        views += filter(None, [layer.with_frames_as_rows(area)])
    found = [t for view in views if least_tasks(view) <= MAX_TASKS for t in tilings(view)]
    if layer.result is not DType.INT8:
        return found
    if has_residual:
        found = [t for t in found if t.has_dense_tiles() and not t.has_one_pixel_tile]
    return [t for t in found if t.most_parts <= 1]


def byte_layer(result: TensorType, options: Options) -> ConvLayer:
    """Describe the int8 convolution that maps int8 channels to or from the bytes of float16
    ones.
    """
    batch, channels, *sizes = Layout(result.dtype, result.shape).volume
    inputs, outputs = (2, 1) if result.dtype is DType.INT8 else (1, 2)
    x = TensorType(DType.INT8, (batch, inputs * channels, *sizes))
    axes = [Axis(size, size) for size in sizes]
    return conv_layer(x, DType.INT8, outputs * channels, channels, axes, options)


def converts_on_npu(scale: float) -> bool:
    """Whether the NPU can quantize or dequantize with this scale.

    The scale, its inverse and 255 times the scale must all lie well within float16's range.
    """
    return 2.0**-15 <= scale <= 2.0**7
