"""Layouts as values: which parts of a tensor's axes are its frames, its channels and its pixels.

The NPU reads any tensor as N, C, D, H, W. For tokens `[1, 196, 384]` that were a 14 x 14 map, the
channels are axis 2, the rows are 14 places of axis 1 that lie 14 apart, and the columns are 14
places that lie 1 apart. Work on the tokens in that arrangement reads the map where it lies.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from irc.index_map import IndexMap, row_major_steps
from irc.npu.layout import BATCH, CHANNELS, DEPTH, HEIGHT, WIDTH, Layout
from irc.tensor import DType, Shape

_WHOLE = 0  # as a part's size: all of its axis, however long that is in the tensor at hand


class Part(NamedTuple):
    """`size` places of an axis, `step` apart."""

    axis: int
    size: int = _WHOLE
    step: int = 1


_Slots = Sequence[Sequence[Part]]


class Stored(NamedTuple):
    """A tensor as the NPU is to hold it."""

    shape: Shape
    map: IndexMap  # from the stored elements to the tensor's own

    @property
    def back(self) -> IndexMap:
        """The move that restores the tensor, which must be stored whole and only once."""
        back = self.map.inverse(self.map.size)
        assert back
        return back


class Arrangement(NamedTuple):
    slots: tuple[tuple[Part, ...], ...]  # the parts that make each stored axis, outermost first

    @staticmethod
    def identity(rank: int) -> Arrangement:
        return Arrangement(tuple((Part(axis),) for axis in range(rank)))

    @staticmethod
    def with_channels(axis: int, shape: Shape) -> Arrangement:
        """The other axes in order. A lone one becomes the rows of one frame."""
        others = [Part(other) for other, dim in enumerate(shape) if other != axis and dim > 1]
        batch = [others.pop(0)] if len(others) > 1 and others[0].axis == 0 else []
        depth = [others.pop(0)] if len(others) > 2 else []
        columns = [others.pop()] if len(others) > 1 else []
        return _of([batch, [Part(axis)], depth, others, columns])

    @staticmethod
    @lru_cache(maxsize=1024)
    def where_it_lies(shape: Shape, map: IndexMap, source: Shape) -> Arrangement | None:
        """The arrangement that reads a stored `source` in place, where `map` gives the tensor.

        None if a part of one of the tensor's axes runs across several axes of the source.
        """
        axes = map.on_axes(shape, Layout(DType.FLOAT16, source).volume)
        if axes is None:
            return None
        found: list[list[tuple[float, Part]]] = [[] for _ in range(5)]
        for axis, (walks, step) in enumerate(zip(axes, shape, strict=True)):
            slot, order = HEIGHT, -math.inf  # copies go beside the part before them
            for size, stored_axis, stored_step in walks:
                step //= size
                if stored_axis is not None:
                    slot, order = stored_axis, -abs(stored_step)
                found[slot].append((order, Part(axis, size, step)))
        slots = [[part for _, part in sorted(slot, key=lambda entry: entry[0])] for slot in found]
        short = {1: [CHANNELS], 2: [BATCH, CHANNELS], 3: [BATCH, CHANNELS, WIDTH]}
        if (own := short.get(len(source))) and not any(slots[s] for s in {*range(5)} - {*own}):
            return Arrangement(tuple(tuple(slots[slot]) for slot in own))
        return _of(slots, keeps_depth=len(source) == 5)

    @property
    def channels(self) -> tuple[Part, ...]:
        return self.slots[min(CHANNELS, len(self.slots) - 1)]

    @lru_cache(maxsize=4096)  # noqa: B019 (arrangements are small values)
    def stored(self, shape: Shape, whole: Shape | None = None) -> Stored:
        """A tensor so arranged, which may be one that broadcasts to `whole`.

        A stored axis along which it only broadcasts has size 1.
        """
        steps, dims, loops = row_major_steps(shape), [], []
        for parts in self.slots:
            own = [
                (size or (whole or shape)[axis], step * steps[axis] * (shape[axis] > 1))
                for axis, size, step in parts
            ]
            own = own if any(step for _, step in own) else []
            dims.append(math.prod(size for size, _ in own))
            loops += own
        return Stored(tuple(dims), IndexMap.of(loops))

    def position(self, axis: int) -> int:
        """The stored axis that an isolated axis is."""
        return self.slots.index((Part(axis),))

    def isolating(self, named: Collection[int], as_channels: bool) -> Arrangement | None:
        """The nearest arrangement in which each named axis is, whole, a stored axis of its own."""
        alone = all((Part(axis),) in self.slots for axis in named)
        if alone and (not as_channels or all(Part(axis) in self.channels for axis in named)):
            return self
        batch, channels, depth, height, width = _with_whole(self._five(), named)
        frames, pixels = [*batch, *depth], [*height, *width]
        if as_channels and (wanted := [Part(axis) for axis in named])[0] not in channels:
            frames, pixels = ([p for p in parts if p not in wanted] for parts in (frames, pixels))
            channels, pixels, height, width = wanted, [*pixels, *channels], [], []
        channel_runs = _runs(channels, named)
        kept = next((i for i, run in enumerate(channel_runs) if run[0].axis in named), 0)
        frames += _joined(channel_runs[:kept])
        pixels = _joined(channel_runs[kept + 1 :]) + pixels
        plane = _pair(pixels, (height, width), named)
        frames += _joined(plane[:-2])
        stack = _pair(frames, (batch, depth), named)
        if len(stack) > 2:
            return None
        if len(stack) == 1 and stack[0][0].axis in named:
            stack.insert(0, [])  # no layer works along the batch
        (batch, depth), (height, width) = [*stack, [], []][:2], [*plane[-2:], [], []][:2]
        return _of([batch, _joined(channel_runs[kept : kept + 1]), depth, height, width])

    def _five(self) -> list[list[Part]]:
        slots = [list(slot) for slot in self.slots]
        slots = [[], *slots] if len(slots) == 1 else slots
        return slots[:2] + [[] for _ in range(5 - len(slots))] + slots[2:]

    def __str__(self) -> str:
        axes = sorted({part.axis for part in self.channels})
        named = " and ".join(map(str, axes))
        return (
            f"{'axes' if axes[1:] else 'axis'} {named} as the channels" if axes else "one channel"
        )


def _of(slots: _Slots, keeps_depth: bool = False) -> Arrangement:
    has_depth = keeps_depth or slots[DEPTH]
    return Arrangement(tuple(tuple(s) for i, s in enumerate(slots) if i != DEPTH or has_depth))


def _with_whole(slots: list[list[Part]], named: Iterable[int]) -> list[list[Part]]:
    """Each named axis in one piece, where its innermost part was."""
    for axis in named:
        parts = [part for slot in slots for part in slot if part.axis == axis]
        innermost = min(parts, key=lambda part: part.step, default=None)
        slots = [
            [Part(axis) if p == innermost else p for p in slot if p == innermost or p.axis != axis]
            for slot in slots
        ]
        if innermost is None:  # it has size 1 here, and may grow
            slots[BATCH if slots[CHANNELS] else CHANNELS].insert(0, Part(axis))
    return slots


def _runs(parts: Sequence[Part], named: Collection[int]) -> list[list[Part]]:
    """Named axes by themselves, and the parts between them together."""
    groups = groupby(parts, lambda part: part.axis if part.axis in named else None)
    return [list(run) for _, run in groups]


def _pair(parts: list[Part], before: _Slots, named: Collection[int]) -> list[list[Part]]:
    """Share `parts` among slots: as `before`, if that holds them and each named axis is alone.

    Otherwise each named axis gets a slot, and so does each run of parts between them.
    """
    if parts == _joined(before) and all(len(_runs(slot, named)) <= 1 for slot in before):
        return [list(slot) for slot in before]
    return _runs(parts, named)


def _joined(runs: _Slots) -> list[Part]:
    return [part for run in runs for part in run]
