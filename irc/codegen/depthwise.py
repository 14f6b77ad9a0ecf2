"""Routes for depthwise convolutions that treat the frames of a clip as channels.

A task's kernel has only two axes, so a kernel with taps in depth needs such a rearrangement.

A *clip* is one surface (8 channels) through all the frames of one batch item, and a *plane* is one
frame of a clip. Planes are numbered clip by clip, so with 13 frames, plane 15 is frame 2 of clip 1.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from math import gcd

import numpy as np

from irc.codegen.buffers import constant, require_room_for
from irc.codegen.frames import ConstantLayer
from irc.codegen.routes import Declined, Phase, Route, alongside, best, built_route
from irc.codegen.sweeps import Sweep, sweep_phase
from irc.codegen.tiles import Bias, Epilogue, Operands, tile_chains
from irc.codegen.windows import constant_filter, window_routes
from irc.npu import cbuf
from irc.npu.axes import Axis
from irc.npu.cubes import Buffer, Cube, Grid, Ref, Volume
from irc.npu.layout import ATOM, Layout, lanes
from irc.npu.pipeline import Combine, Operation, Pipeline
from irc.npu.tasks import MAX_DEPTHWISE_CHANNELS, Chain, in_order
from irc.npu.tiler import tilings
from irc.npu.tiling import ConvLayer, Tiling
from irc.npu.weights import depthwise_group
from irc.tensor import Array, DType, ceil_div, round_up

_LANES = lanes(DType.FLOAT16)
_GROUP = depthwise_group(DType.FLOAT16) // _LANES  # the planes in one depthwise channel group
_MOST_PLANES = MAX_DEPTHWISE_CHANNELS // _LANES
# A banded task computes this many output frames. With more, its weights would be mostly zeros.
_BANDS = (2, 4, 6)


def is_depthwise_3d(layer: ConvLayer) -> bool:
    slides = layer.depth.kernel > 1 and layer.depth.upsampling == 1 and not layer.is_temporal
    return slides and layer.is_depthwise and layer.dtype is DType.FLOAT16


def is_depthwise_2d(layer: ConvLayer) -> bool:
    return layer.depth.is_pointwise and layer.is_depthwise and layer.dtype is DType.FLOAT16


def clips_in_a_task(layer: ConvLayer) -> int:
    """Return how many whole clips fit the CBUF at once, in whole depthwise channel groups.

    The result is 0 unless the depth has stride 1 and the output has as many frames as the input.
    """
    depth, height, width = layer.depth, layer.height, layer.width
    if depth.stride > 1 or depth.outputs != depth.size or 0 not in _shifts(depth):
        return 0
    step = _GROUP // gcd(depth.size, _GROUP)

    def fits(clips: int) -> bool:
        planes = clips * depth.size
        weight_bytes = planes * height.kernel * width.kernel * ATOM
        rows = cbuf.rows_that_fit(width.size, planes, cbuf.resident_banks(weight_bytes))
        return weight_bytes <= cbuf.MAX_KERNEL_BYTES and rows >= height.size

    counts = range(step, _MOST_PLANES // depth.size + 1, step)
    return max(filter(fits, counts), default=0)


def _shifts(depth: Axis) -> dict[int, int]:
    """Map each useful depth tap's shift (output frame minus input frame) to that tap.

    The centre tap, whose shift is 0, comes last.
    """
    shifts = ((depth.before - tap * depth.dilation, tap) for tap in range(depth.kernel))
    live = (pair for pair in shifts if abs(pair[0]) < depth.size)
    return dict(sorted(live, key=lambda pair: not pair[0]))


class ClipRoutes(ConstantLayer):
    def __iter__(self) -> Iterator[Route]:
        source, _, target, _, _ = self.operands
        if is_depthwise_3d(self.layer):
            for frames in _BANDS:
                with suppress(Declined):
                    yield self._banded(frames)
            if source.is_interleaved and target.is_interleaved:
                with suppress(Declined):
                    yield from window_routes(self.name, self.layer, self.operands, self._resident)
        elif is_depthwise_2d(self.layer) and all(v.is_interleaved for v in self.operands.volumes):
            with suppress(Declined):
                yield self._as_channels()

    def _as_channels(self) -> Route:
        """Return the route for a 2-D depthwise layer that takes many planes as one task's
        channels.
        """

        def route(planes: range) -> Route:
            operands = self.operands.viewed(partial(self._planes, planes=planes))
            filter = constant_filter(self.name, partial(self._one_tap, planes, 0, 0))
            epilogue = operands.epilogue._replace(bias=self._bias(planes))
            layer = self._in_plane(len(planes), len(planes), groups=len(planes) * _LANES)
            return self._best(layer, operands._replace(filter=filter, epilogue=epilogue))

        every = range(self.operands.target.frames * self.operands.target.grid.surfaces)
        whole = alongside(route(every[first:][:_MOST_PLANES]) for first in every[::_MOST_PLANES])
        return replace(whole, name=f"{whole.name}, clips as channels")

    def _banded(self, frames: int) -> Route:
        """Return the route that computes `frames` output frames of a clip in each direct
        convolution.

        The clip's frames are the task's channels, so the convolution also sums the taps in depth.

        With 3 taps, 4 input frames and 2 output frames make 32 channels and 16 kernels, which is
        one cycle of the MAC array. Each task has few channels, so the route suits large frames. A
        group of kernels covers two frames, so an odd last frame takes the ordinary route.
        """
        layer, depth, (source, _, target, epilogue, _) = self.layer, self.layer.depth, self.operands
        paired = depth.outputs // 2 * 2
        if frames > paired:
            raise Declined("the output has fewer frames than one band")
        bands = [range(start, min(start + frames, paired)) for start in range(0, paired, frames)]
        can_copy = depth.outputs <= depth.size and target.grid.area <= source.grid.area
        surfaces = ceil_div(layer.channels, _LANES) if can_copy else target.grid.surfaces
        clips = surfaces * layer.batch

        def route(clip: int, band: range) -> Route:
            inputs = _offset(self._frames_read_by(band), clip * depth.size)
            outputs = _offset(band, clip * depth.outputs)
            written = partial(self._planes, planes=outputs)
            residual = epilogue.residual and written(epilogue.residual)
            own = Epilogue(self._bias(outputs), epilogue.activation, residual)
            return self._direct(inputs, outputs, range(depth.kernel), written(target), own)

        def build() -> list[Phase]:
            require_room_for(clips * len(bands), self.name)
            return alongside(route(clip, band) for clip in range(clips) for band in bands).build()

        shapes = [(len(band), len(self._frames_read_by(band))) for band in bands]
        alike = {shape: route(0, bands[shapes.index(shape)]) for shape in set(shapes)}
        time = clips * sum(alike[shape].microseconds for shape in shapes)
        routes = [Route(f"{alike[shapes[0]].name}, bands of {frames} frames", time, build)]
        if surfaces < target.grid.surfaces:
            routes.append(self._padding(surfaces, paired))
        return alongside([*routes, self._last_frame()] if depth.outputs % 2 else routes)

    def _frames_read_by(self, band: range) -> range:
        """Return the input frames that a band of output frames reads, extended to an even count."""
        depth = self.layer.depth
        first, last = (frame * depth.stride - depth.before for frame in (band[0], band[-1]))
        stop = min(depth.size, last + (depth.kernel - 1) * depth.dilation + 1)
        count = round_up(stop - max(0, first), 2)
        if not 0 < count <= depth.size:
            raise Declined("a band cannot read an even number of input frames")
        return _offset(range(count), min(max(0, first), depth.size - count))

    def _padding(self, surface: int, frames: int) -> Route:
        """Fill the output's surface of padding channels with finite values, by copying the
        input's.
        """
        depth, target, phase = self.layer.depth, self.operands.target, []

        def padding(volume: Volume, first: int) -> Volume:
            cube = volume.frame(first).channels(surface * _LANES, _LANES)
            return Volume(cube, frames, volume.frame_pitch).with_plane(*target.grid[2:4])

        for item in range(self.layer.batch):
            source = padding(self.operands.source, item * depth.size)
            phase += sweep_phase(source, padding(target, item * depth.outputs), Sweep())
        return built_route("padding", [phase], self.layer.timing)

    def _last_frame(self) -> Route:
        depth, (_, _, target, epilogue, _) = self.layer.depth, self.operands

        def last(volume: Volume) -> Volume:
            pitch = depth.outputs * volume.frame_pitch
            return Volume(volume.frame(depth.outputs - 1), self.layer.batch, pitch)

        axis = replace(depth, outputs=1, before=depth.before - (depth.outputs - 1) * depth.stride)
        own = epilogue._replace(residual=epilogue.residual and last(epilogue.residual))
        operands = self.operands._replace(target=last(target), epilogue=own)
        return self._best(replace(self.layer, depth=axis), operands)

    def _resident(self, name: str, layer: ConvLayer, operands: Operands) -> Iterator[Route]:
        """Yield the route that keeps whole clips in the CBUF, with a depthwise task for each depth
        tap.

        With an odd number of frames, the first chain's clips may fill only half of a channel group.
        That chain then overruns into the second chain's clips, and the second chain overwrites
        those results.
        """
        epilogue, frames = operands.epilogue, layer.depth.size
        if epilogue.residual or not epilogue.clamps_last or not (most := clips_in_a_task(layer)):
            return
        clips, step = layer.batch * operands.target.grid.surfaces, _GROUP // gcd(frames, _GROUP)
        steps, is_ragged = ceil_div(clips, step), clips % step > 0
        count = max(ceil_div(steps, most // step), 1 + is_ragged)
        if count > steps:
            return
        require_room_for(count * layer.depth.kernel, name)
        stops = [(clips - steps * n // count * step) * frames for n in reversed(range(count))]
        chains = [
            self._taps_in_turn(range(start, start + round_up(stop - start, _GROUP)), operands)
            for start, stop in pairwise([0, *stops])
        ]
        phase = [chains[0] + chains[1], *chains[2:]] if is_ragged else chains
        name = f"depthwise, {layer.depth.kernel} partial sums, clips as channels"
        yield built_route(name, [phase], layer.timing)

    def _taps_in_turn(self, planes: range, operands: Operands) -> Chain:
        """Return the chain of tasks that sums the depth taps of some planes, one tap in each task.

        Every task multiplies the same input planes, and adds the previous partial sums from a
        shifted address.

        Take 3 taps over planes 0 to 7. The first task computes its terms of outputs 1 to 8, the
        second those of outputs -1 to 6, and the centre tap those of 0 to 7. A tap that would cross
        the end of a clip has zero weights. The second task also needs partial sums for outputs -1
        and 0, and the third for output 7, which the previous task did not write. So a small direct
        convolution first fills those gaps:

            [ second: -1 .. 6 | gap: 7, zero, zero | first: 1 .. 8 ]
        """
        shifts, count = _shifts(self.layer.depth), len(planes)
        tail, parts = -min(shifts), len(shifts) - 1
        gap = round_up(tail + max([0, *(a - b for a, b in pairwise(shifts))]), 2)
        # If all its tasks had the same number of channels, the scheduler could wrongly split the
        # chain by channels.
        if not 0 < gap < count:
            raise Declined("the gaps between partial sums would be as long as the clips")
        plane, slot = Grid.dense(DType.FLOAT16, 1, *operands.target.grid[2:4]), count + gap
        room = Ref(Buffer(f"{self.name} partial sums", parts * slot * plane.nbytes))

        def at(start: int, size: int) -> Volume:
            cube = Cube(plane._replace(surfaces=size), room.plus(start * plane.nbytes))
            return Volume(cube, 1, 0)

        # Each partial sum is stored after a gap of zeros. If the last one needs its gap behind it
        # instead, it is stored first.
        starts = [
            (part * slot + gap + count * (tail > 0)) % (parts * slot) for part in range(parts)
        ]
        gaps = [start - gap for start in starts if start] or [count]
        inputs = planes[-min(count, round_up(tail + max(shifts) + 1, 2)) :]
        chain: Chain = []
        for start in gaps:
            outputs = planes[count - tail * (start == count) :]
            early = list(shifts.values())[:-1]
            filling = self._direct(inputs, outputs, early, at(start, gap), Epilogue())
            chain += in_order(*filling.build())
        source, tiling = self._planes(operands.source, planes), self._one_task(count)
        targets = [*(at(start, count) for start in starts), self._planes(operands.target, planes)]
        first_outputs = [start - shift for start, shift in zip(starts, shifts, strict=False)]
        for part, (shift, tap) in enumerate(shifts.items()):
            epilogue = Epilogue()
            if part:
                ceiling = None if shift else operands.epilogue.ceiling
                adding = Pipeline(ew=Combine(Operation.ADD, None, ceiling))
                so_far = at(first_outputs[part - 1] + shift, count)
                epilogue = Epilogue(None if shift else self._bias(planes), adding, so_far)
            filter = constant_filter(self.name, partial(self._one_tap, planes, shift, tap))
            own = Operands(source, filter, targets[part], epilogue)
            chain += tile_chains(self.name, tiling, own)[0]
        return chain

    def _one_task(self, planes: int) -> Tiling:
        for tiling in tilings(self._in_plane(planes, planes, groups=planes * _LANES)):
            if tiling.tasks == 1 and tiling.blocks[0].depthwise:
                return tiling
        raise Declined("its window needs several tasks")

    def _direct(
        self, inputs: range, outputs: range, taps: Collection[int], into: Volume, epilogue: Epilogue
    ) -> Route:
        """Return a direct convolution that computes the depth `taps` of the planes `outputs`.

        It reads the planes `inputs`. Any further surfaces of `into` get zeros.
        """
        depth, count = self.layer.depth, into.grid.surfaces

        def kernels() -> Array:
            filter, lane = self._filter, np.arange(_LANES)
            band = np.zeros((count, _LANES, len(inputs), _LANES, filter.shape[-1]), filter.dtype)
            for row, (clip, frame) in enumerate(divmod(plane, depth.outputs) for plane in outputs):
                for tap in taps:
                    read = frame * depth.stride + tap * depth.dilation - depth.before
                    if 0 <= read < depth.size and (plane := clip * depth.size + read) in inputs:
                        own = filter[clip // self.layer.batch, :, tap]
                        band[row, lane, inputs.index(plane), lane] = own
            return band

        source = self._planes(self.operands.source, inputs)
        operands = Operands(source, constant_filter(self.name, kernels), into, epilogue)
        return self._best(self._in_plane(len(inputs), count, groups=1), operands)

    def _one_tap(self, planes: range, shift: int, tap: int) -> Array:
        frames = self.layer.depth.size
        clip, frame = np.divmod(planes, frames)
        filter = self._filter[clip // self.layer.batch, :, tap]
        filter[(frame + shift < 0) | (frame + shift >= frames)] = 0
        return filter

    def _bias(self, planes: range) -> Bias | None:
        if not (bias := self.bias):
            return None
        surfaces = np.array(planes) // (self.layer.batch * self.layer.depth.outputs)
        layout = Layout(DType.FLOAT32, (len(planes) * _LANES,))
        return Bias.of(
            constant(self.name, layout, lambda: self._by_surface(bias())[surfaces].ravel())
        )

    @cached_property
    def _filter(self) -> Array:
        """The weights, with the axes (surface, lane, depth tap, spatial tap)."""
        layer = self.layer
        return self._by_surface(self.weights().reshape(layer.channels, layer.depth.kernel, -1))

    def _by_surface(self, values: Array) -> Array:
        spare = [(0, self.layer.padded_kernels - len(values))] + [(0, 0)] * (values.ndim - 1)
        return np.pad(values, spare).reshape(-1, _LANES, *values.shape[1:])

    def _planes(self, volume: Volume, planes: range) -> Volume:
        """View some planes as the surfaces of one frame.

        The planes may span several clips only if the volume is interleaved.
        """
        surface, frame = divmod(planes.start, volume.frames)
        first = volume.frame(frame).channels(surface * _LANES, len(planes) * _LANES)
        return Volume(Cube(first.grid._replace(surface_pitch=volume.frame_pitch), first.ref), 1, 0)

    def _in_plane(self, inputs: int, outputs: int, groups: int) -> ConvLayer:
        one_frame = replace(self.layer, batch=1, depth=Axis(1, 1), groups=groups)
        return replace(one_frame, channels=inputs * _LANES, kernels=outputs * _LANES)

    def _best(self, layer: ConvLayer, operands: Operands) -> Route:
        return best(list(window_routes(self.name, layer, operands)), self.options)


def _offset(planes: range, by: int) -> range:
    return range(planes.start + by, planes.stop + by)
