"""Ways to give a task many frames, where a task for each would be mostly overhead."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np

from irc.codegen.buffers import constant
from irc.codegen.quantized_weights import QuantizedWeights
from irc.codegen.routes import Declined, Route, alongside, best
from irc.codegen.tiles import Bias, Operands
from irc.codegen.windows import constant_filter, window_routes
from irc.npu.axes import Axis
from irc.npu.cubes import Volume
from irc.npu.layout import Layout
from irc.npu.tasks import MAX_DEPTHWISE_CHANNELS
from irc.npu.tiling import ConvLayer
from irc.ops import npu
from irc.options import Options
from irc.tensor import Array, DType

_NARROW_KERNELS = 32
_FRAMES_AT_ONCE = (2, 4)


@dataclass(frozen=True)
class ConstantLayer:
    """A layer whose weights are known, so that a route can rearrange them."""

    name: str
    layer: ConvLayer
    operands: Operands
    weights: Callable[[], Array]
    bias: Callable[[], Array] | None
    options: Options


@dataclass(frozen=True)
class FrameRoutes(ConstantLayer):
    """The routes that take adjacent frames as one."""

    op: npu.Conv

    def __iter__(self) -> Iterator[Route]:
        layer, target = self.layer, self.operands.target
        dtypes = (DType.FLOAT16, DType.INT8) if layer.is_depthwise else (DType.FLOAT16,)
        if not (layer.dtype is layer.result and layer.dtype in dtypes and target.frames > 1):
            return
        if not layer.item_frames and all(v.has_adjacent_frames for v in self.operands.volumes):
            yield from self._as_channels() if layer.is_depthwise else self._as_kernels()

    def _as_channels(self) -> Iterator[Route]:
        """A depthwise layer on adjacent frames is one on a single frame with all their channels.

        With 3 taps along depth, output frames 1 to 4 are the sum of three such layers, which read
        frames 0 to 3, 1 to 4 and 2 to 5. The weights are stored once for each frame.
        """
        layer, depth, frames = self.layer, self.layer.depth, self.operands.target.frames
        if depth.is_pointwise:  # then the items of a batch are frames too
            layer, depth = replace(layer, batch=1), Axis(frames, frames)
        most = MAX_DEPTHWISE_CHANNELS // layer.frame_channels // 2 * 2
        runs = list(_runs(depth, most)) if most and depth.stride == depth.upsampling == 1 else []
        if not runs:
            return

        def route(item: int, start: int, count: int, taps: range) -> Route:
            window, read = Axis(len(taps), 1, len(taps)), start - depth.before
            read += taps.start * depth.dilation
            if not taps:  # these frames see only padding
                window, read, taps = Axis(1, 1, before=1), 0, range(1)

            def kernels() -> Array:
                by_tap = self.weights().reshape(layer.channels, depth.kernel, -1)
                return self._stacked([by_tap[:, taps.start : taps.stop]] * count)

            channels = count * layer.frame_channels
            first = item * depth.size + read
            source = _joined(self.operands.source, first, channels, len(taps), depth.dilation)
            operands = self._writing(item * depth.outputs + start, count, 1, kernels)
            one_frame = replace(layer, batch=1, depth=window)
            one_frame = replace(one_frame, channels=channels, kernels=channels, groups=channels)
            routes = window_routes(self.name, one_frame, operands._replace(source=source))
            return best(list(routes), self.options)

        with suppress(Declined):
            whole = alongside(route(item, *run) for item in range(layer.batch) for run in runs)
            yield replace(whole, name=f"{whole.name}, frames as channels")

    def _as_kernels(self) -> Iterator[Route]:
        """A narrow layer makes several frames at once, with kernels for each.

        Two frames of 16 kernels and 3 taps are one of 32 kernels, 4 taps and stride 2.
        """
        layer = self.layer
        is_narrow = layer.groups == 1 and layer.padded_kernels <= _NARROW_KERNELS
        for count in _FRAMES_AT_ONCE if is_narrow and not layer.depth.is_pointwise else ():
            if folded := layer.depth.folded(1, count):
                frames = self.operands.target.frames // count
                operands = self._writing(0, count, frames, partial(self._for_each, folded[1][:, 0]))
                wide = replace(layer, kernels=count * layer.padded_kernels, depth=folded[0])
                for route in window_routes(self.name, wide, operands):
                    yield replace(route, name=f"{route.name}, {count} frames at once")

    def _for_each(self, taps: Array) -> Array:
        """The kernels for each frame, given the old tap under each of its new ones."""
        layer = self.layer
        filter = self.weights().reshape(layer.kernels, layer.channels, layer.depth.kernel, -1)
        with_zero = np.pad(filter, [(0, 0), (0, 0), (0, 1), (0, 0)])
        return self._stacked([with_zero[:, :, own] for own in taps])

    def _stacked(self, frames: list[Array]) -> Array:
        """Values for the kernels of each frame in turn, with zeros for those that only pad."""
        spare = self.layer.padded_kernels - self.layer.kernels
        return np.concatenate([np.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1)) for x in frames])

    def _repeated(self, count: int) -> npu.Conv:
        """The operator, with its integers for each kernel given for that many frames."""

        def stacked(values: tuple[int, ...]) -> tuple[int, ...]:
            each = [np.broadcast_to(values, self.layer.kernels)] * count
            return values if len(values) == 1 else tuple(self._stacked(each).tolist())

        points = stacked(self.op.filter_zero_points)
        return replace(self.op, multipliers=stacked(self.op.multipliers), filter_zero_points=points)

    def _writing(
        self, first: int, count: int, frames: int, kernels: Callable[[], Array]
    ) -> Operands:
        """For `frames` results from `first`, each of which is `count` of the layer's own."""
        channels, (_, _, target, epilogue, _) = count * self.layer.padded_kernels, self.operands
        joined = partial(_joined, first=first, channels=channels, count=frames, step=count)
        epilogue = epilogue._replace(residual=epilogue.residual and joined(epilogue.residual))
        filter = constant_filter(self.name, kernels)
        own = self.bias
        bias = own and (lambda: self._stacked([own()] * count))
        if self.op.is_quantized:
            weights = QuantizedWeights(self.name, self._repeated(count), kernels, bias, filter)
            filter, epilogue = weights.filter, epilogue._replace(bias=weights.bias)
        elif bias:
            added = constant(self.name, Layout(DType.FLOAT32, (channels,)), bias)
            epilogue = epilogue._replace(bias=Bias.of(added))
        return self.operands._replace(filter=filter, target=joined(target), epilogue=epilogue)


def _runs(depth: Axis, most: int) -> Iterator[tuple[int, int, range]]:
    """The start and length of each run of output frames whose same taps meet the input."""

    def live_taps(output: int) -> range:
        first = output - depth.before
        live = [t for t in range(depth.kernel) if 0 <= first + t * depth.dilation < depth.size]
        return range(live[0], live[-1] + 1) if live else range(0)

    for taps, group in groupby(range(depth.outputs), live_taps):
        frames = list(group)
        for start in frames[::most]:
            yield start, min(most, frames[-1] + 1 - start), taps


def _joined(volume: Volume, first: int, channels: int, count: int, step: int) -> Volume:
    """`count` frames of that many channels, each of which runs on into the frames after it."""
    return Volume(volume.frame(first).channels(0, channels), count, step * volume.frame_pitch)
