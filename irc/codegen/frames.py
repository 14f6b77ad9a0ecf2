"""Routes that process many frames in one task, which shares its start and its weights."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product, starmap

import numpy as np

from irc.codegen.buffers import constant, scratch, zeros
from irc.codegen.quantized_weights import Quantization
from irc.codegen.routes import Declined, Phase, Route, alongside, best, built_route, followed_by
from irc.codegen.sweeps import Sweep, sweep_phase
from irc.codegen.tiles import Bias, Epilogue, Operands
from irc.codegen.windows import constant_filter, window_routes
from irc.npu.axes import Axis, Limits, Segment
from irc.npu.cubes import Volume
from irc.npu.layout import Layout
from irc.npu.tasks import MAX_DEPTHWISE_CHANNELS
from irc.npu.tiling import ConvLayer
from irc.npu.weights import Taps
from irc.options import Options
from irc.tensor import Array, DType, ceil_div

_NARROW_KERNELS = 32
_FRAMES_AT_ONCE = (2, 4)
# In a frame of more pixels than this, the MACs take longer than fetching the weights.
_SMALL_FRAME = 100
_LARGE_FILTER = 1 << 17  # A filter with fewer weights than this stays in the CBUF anyway.
_LARGEST_MOSAIC = 1 << 20  # the most bytes that a layer's mosaics may take


@dataclass(frozen=True)
class ConstantLayer:
    """A convolution with constant weights, which a route may therefore rearrange."""

    name: str
    layer: ConvLayer
    operands: Operands
    weights: Callable[[], Array]
    bias: Callable[[], Array] | None
    options: Options


@dataclass(frozen=True)
class FrameRoutes(ConstantLayer):
    """Iterates over the routes that treat several adjacent frames as one frame with more
    channels.
    """

    quantization: Quantization | None = None

    def __iter__(self) -> Iterator[Route]:
        layer, target = self.layer, self.operands.target
        dtypes = (DType.FLOAT16, DType.INT8) if layer.is_depthwise else (DType.FLOAT16,)
        if not (layer.dtype is layer.result and layer.dtype in dtypes and target.frames > 1):
            return
        if not layer.item_frames and all(v.has_adjacent_frames for v in self.operands.volumes):
            yield from self._as_channels() if layer.is_depthwise else self._as_kernels()

    def _as_channels(self) -> Iterator[Route]:
        """Yield the route that runs a depthwise layer on many frames as one frame's channels.

        With 3 taps along depth, output frames 1 to 4 are the sum of three such layers, which read
        frames 0 to 3, 1 to 4 and 2 to 5. The weights are stored once for each frame.
        """
        layer, depth, frames = self.layer, self.layer.depth, self.operands.target.frames
        if depth.is_pointwise:  # The batch items can then be treated as further frames.
            layer, depth = replace(layer, batch=1), Axis(frames, frames)
        most = MAX_DEPTHWISE_CHANNELS // layer.frame_channels // 2 * 2
        if not most or max(depth.stride, depth.upsampling) > 1:
            return
        # No task may pad in depth, so each segment's output frames all use the same taps.
        limits = Limits(depth.kernel, depth.size, most, dilation=depth.dilation, pad=0)

        def route(item: int, frames: Segment) -> Route:
            # Frames that read only padding have no run, and their window lies before the input.
            taps, read = frames.runs[0][:2] if frames.runs else (Taps(0, 1), 0)
            count = frames.size
            window = Axis(taps.length, 1, taps.length, before=int(not frames.runs))

            def kernels() -> Array:
                by_tap = self.weights().reshape(layer.channels, depth.kernel, -1)
                return self._stacked([by_tap[:, taps.slice]] * count)

            channels = count * layer.frame_channels
            first = item * depth.size + read
            source = _joined(self.operands.source, first, channels, taps.length, depth.dilation)
            operands = self._writing(item * depth.outputs + frames.start, count, 1, kernels)
            one_frame = replace(layer, batch=1, depth=window)
            one_frame = replace(one_frame, channels=channels, kernels=channels, groups=channels)
            return best(
                window_routes(self.name, one_frame, operands._replace(source=source)), self.options
            )

        with suppress(Declined):
            whole = alongside(starmap(route, product(range(layer.batch), depth.segments(limits))))
            yield replace(whole, name=f"{whole.name}, frames as channels")

    def _as_kernels(self) -> Iterator[Route]:
        """Yield routes in which a layer with few kernels computes several output frames at once.

        For example, two frames of 16 kernels with 3 depth taps become one frame of 32 kernels, with
        4 taps and stride 2.
        """
        layer = self.layer
        is_narrow = layer.groups == 1 and layer.padded_kernels <= _NARROW_KERNELS
        for count in _FRAMES_AT_ONCE if is_narrow and not layer.depth.is_pointwise else ():
            if folded := layer.depth.folded(1, count):
                frames = self.operands.target.frames // count
                operands = self._writing(
                    0, count, frames, partial(self._multi_frame_filter, folded[1][:, 0])
                )
                wide = replace(layer, kernels=count * layer.padded_kernels, depth=folded[0])
                for route in window_routes(self.name, wide, operands):
                    yield replace(route, name=f"{route.name}, {count} frames at once")

    def _multi_frame_filter(self, taps: Array) -> Array:
        """Return the filter that computes several frames at once.

        `taps[frame, new tap]` is the original depth tap to use, or the kernel's depth for a zero
        weight.
        """
        layer = self.layer
        filter = self.weights().reshape(layer.kernels, layer.channels, layer.depth.kernel, -1)
        with_zero = np.pad(filter, [(0, 0), (0, 0), (0, 1), (0, 0)])
        return self._stacked([with_zero[:, :, own] for own in taps])

    def _stacked(self, frames: list[Array]) -> Array:
        """Concatenate each frame's per-kernel values, padding each frame's kernels with zeros."""
        spare = self.layer.padded_kernels - self.layer.kernels
        return np.concatenate([np.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1)) for x in frames])

    def _writing(
        self, first: int, count: int, frames: int, kernels: Callable[[], Array]
    ) -> Operands:
        """Return the operands of a task that writes `count` output frames as the channels of one.

        There are `frames` such merged frames, starting at output frame `first`. `kernels` gives
        their filter.
        """
        channels, (_, _, target, epilogue, _) = count * self.layer.padded_kernels, self.operands
        joined = partial(_joined, first=first, channels=channels, count=frames, step=count)
        epilogue = epilogue._replace(residual=epilogue.residual and joined(epilogue.residual))
        filter, own = constant_filter(self.name, kernels), self.bias

        def for_frames(values: Array | tuple[int, ...]) -> Array:
            return self._stacked([np.broadcast_to(values, self.layer.kernels)] * count)

        bias = own and (lambda: for_frames(own()))
        if quantization := self.quantization:
            filter, tables = quantization._replace(
                multipliers=for_frames(quantization.multipliers),
                filter_zero_points=for_frames(quantization.filter_zero_points),
            ).packed(self.name, kernels, bias)
            epilogue = epilogue._replace(bias=tables)
        elif bias:
            added = constant(self.name, Layout(DType.FLOAT32, (channels,)), bias)
            epilogue = epilogue._replace(bias=Bias.of(added))
        return self.operands._replace(filter=filter, target=joined(target), epilogue=epilogue)


def _joined(volume: Volume, first: int, channels: int, count: int, step: int) -> Volume:
    """View a volume as `count` frames of `channels` channels, which span several real frames.

    They start at frame `first` and are `step` frames apart.
    """
    return Volume(volume.frame(first).channels(0, channels), count, step * volume.frame_pitch)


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
    clearing = sweep_phase(Volume.of(layout, zeros(layout.nbytes)), mosaics, Sweep())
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
    before = built_route("a mosaic", [clearing, copies], layer.timing)
    after = built_route("its frames copied out", [last], layer.timing)
    one_frame = replace(layer, batch=1, depth=Axis(depth.kernel, 1, depth.kernel), height=tall)
    own = operands._replace(source=mosaics, target=sums, epilogue=Epilogue(epilogue.bias))
    for route in window_routes(name, one_frame, own):
        yield followed_by(before, route, after)


def _pieces(mosaics: Volume, index: int, first: int, count: int, height: int, step: int) -> Volume:
    """View `count` frames inside mosaic number `index`. The frames start `step` rows apart."""
    width = mosaics.grid.width
    return Volume(mosaics.frame(index).tile(first * step, height, 0, width), count, step * width)
