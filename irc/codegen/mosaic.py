"""A route that copies small frames into one tall frame, so that large weights are read only
once.
"""

from collections.abc import Iterator
from dataclasses import replace

from irc.codegen.buffers import scratch
from irc.codegen.routes import Phase, Route, built_route, followed_by
from irc.codegen.sweeps import Sweep, sweep_phase
from irc.codegen.tiles import Epilogue, Operands
from irc.codegen.windows import window_routes
from irc.npu.axes import Axis
from irc.npu.cubes import Buffer, Ref, Volume
from irc.npu.layout import Layout
from irc.npu.tiling import ConvLayer
from irc.tensor import DType, ceil_div

# In a frame of more pixels than this, the MACs take longer than fetching the weights.
_SMALL_FRAME = 100
_LARGE_FILTER = 1 << 17  # A filter with fewer weights than this stays in the CBUF anyway.
_LARGEST_MOSAIC = 1 << 20  # the most bytes that a layer's mosaics may take


def mosaic_routes(name: str, layer: ConvLayer, operands: Operands) -> Iterator[Route]:
    """Yield the routes that convolve a mosaic of all the frames, if the layer suits that.

    Rows of zeros between the frames serve as their padding, and each depth tap has a mosaic of its
    own.

    For example, four frames of 4 rows under a 3x3x3 kernel become three mosaics of 19 rows. They
    hold the frames -1 to 2, 0 to 3 and 1 to 4. A final copy keeps 16 of the result's 19 rows.
    """
    depth, rows, (source, _, target, epilogue, _) = layer.depth, layer.height, operands
    if depth.is_pointwise:  # The batch items can then be treated as further frames.
        layer, depth = replace(layer, batch=1), Axis(target.frames, target.frames)
    weights = layer.kernels * layer.channels // layer.groups * depth.kernel
    is_heavy = weights * rows.kernel * layer.width.kernel >= _LARGE_FILTER
    is_plain = layer.dtype is layer.result is DType.FLOAT16 and not layer.is_temporal
    if not (is_plain and is_heavy and target.frames > 1 and target.grid.area <= _SMALL_FRAME):
        return
    reach = (rows.outputs - 1) * rows.stride + (rows.kernel - 1) * rows.dilation + 1 - rows.before
    step = max(rows.outputs, ceil_div(max(rows.size + rows.before, reach), rows.stride))
    more = (target.frames - 1) * step
    tall = replace(rows, size=rows.size + more * rows.stride, outputs=rows.outputs + more)
    layout = Layout(layer.dtype, (depth.kernel, layer.channels, tall.size, layer.width.size))
    if layout.nbytes > _LARGEST_MOSAIC or depth.upsampling > 1 or rows.upsampling > 1:
        return
    mosaics = scratch(f"{name} mosaic", layout)
    zeros = Volume.of(layout, Ref(Buffer("zeros", layout.nbytes, lambda memory: None)))
    copies: Phase = []
    for item in range(layer.batch):
        for tap in range(depth.kernel):
            read = [
                n * depth.stride + tap * depth.dilation - depth.before for n in range(depth.outputs)
            ]
            if live := [n for n, frame in enumerate(read) if 0 <= frame < depth.size]:
                first = source.frame(item * depth.size + read[live[0]])
                frames = Volume(first, len(live), depth.stride * source.frame_pitch)
                place = item * depth.outputs + live[0]
                into = _pieces(mosaics, tap, place, len(live), rows.size, step * rows.stride)
                copies += sweep_phase(frames, into, Sweep())
    shape = (1, layer.kernels, tall.outputs, layer.width.outputs)
    sums = scratch(f"{name} mosaic's sums", Layout(layer.result, shape))
    kept = _pieces(sums, 0, 0, target.frames, rows.outputs, step)
    last = sweep_phase(kept, target, Sweep(epilogue.activation, epilogue.residual))
    before = built_route("a mosaic", [sweep_phase(zeros, mosaics, Sweep()), copies], layer.timing)
    after = built_route("its frames copied out", [last], layer.timing)
    one_frame = replace(layer, batch=1, depth=Axis(depth.kernel, 1, depth.kernel), height=tall)
    own = operands._replace(source=mosaics, target=sums, epilogue=Epilogue(epilogue.bias))
    for route in window_routes(name, one_frame, own):
        yield followed_by(followed_by(before, route), after)


def _pieces(mosaics: Volume, index: int, first: int, count: int, height: int, step: int) -> Volume:
    """View `count` frames inside mosaic number `index`. The frames start `step` rows apart."""
    width = mosaics.grid.width
    return Volume(mosaics.frame(index).tile(first * step, height, 0, width), count, step * width)
