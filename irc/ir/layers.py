"""Lowered convolutions as the tiler sees them, for the passes and the code generator alike."""

from collections.abc import Sequence

from irc.npu.axes import Axis
from irc.npu.tiling import ConvLayer
from irc.ops.correlate import Sliding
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
        cores=options.cores_per_layer,
        address_window=options.address_window,
    )
