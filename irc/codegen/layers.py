"""Lowered convolutions as the tiler sees them."""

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
    """Depth, height and width. A 2-D window has a depth of one."""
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
    """The tilings of a convolution. One that gives int8 must finish each sum in a single task."""
    views = [layer]
    if not has_residual:  # which is read in dense rows
        area = layer.height.outputs * layer.width.outputs
        views += filter(None, [layer.with_frames_as_rows(area)])
    found = [t for view in views if least_tasks(view) <= MAX_TASKS for t in tilings(view)]
    if layer.result is not DType.INT8:
        return found
    if has_residual:
        found = [t for t in found if t.has_dense_tiles() and not t.has_one_pixel_tile]
    return [t for t in found if t.most_parts <= 1]


def byte_layer(result: TensorType, options: Options) -> ConvLayer:
    """The convolution between int8 channels and the bytes of as many float16 ones."""
    batch, channels, *sizes = Layout(result.dtype, result.shape).volume
    inputs, outputs = (2, 1) if result.dtype is DType.INT8 else (1, 2)
    x = TensorType(DType.INT8, (batch, inputs * channels, *sizes))
    axes = [Axis(size, size) for size in sizes]
    return conv_layer(x, DType.INT8, outputs * channels, channels, axes, options)


def converts_on_npu(scale: float) -> bool:
    """Whether the scale, its inverse and 255 steps of it all lie well within float16."""
    return 2.0**-15 <= scale <= 2.0**7
