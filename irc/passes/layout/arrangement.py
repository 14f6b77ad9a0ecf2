"""An arrangement says which parts of a tensor's axes are stored as frames, channels and pixels.

The NPU reads any tensor as N, C, D, H, W. Take tokens `[1, 196, 384]` that came from a 14 x 14
feature map. The channels are axis 2, the rows are 14 indices of axis 1 with a step of 14, and the
columns are 14 indices with a step of 1. An operator that takes the tokens in that arrangement reads
the feature map in place.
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

_WHOLE = 0  # As a part's size, this means the whole axis, whatever its length.


class Part(NamedTuple):
    """A part of one axis: `size` indices that are `step` apart."""

    axis: int
    size: int = _WHOLE
    step: int = 1


_Slots = Sequence[Sequence[Part]]


class Stored(NamedTuple):
    """The shape in which the NPU stores a tensor, and the move that produces that shape."""

    shape: Shape
    map: IndexMap  # reads the stored elements from the logical tensor

    @property
    def back(self) -> IndexMap:
        """The move back to the logical tensor. Each element must be stored exactly once."""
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
        """Return the arrangement with `axis` as the channels, and the other axes in their order.

        If only one other axis is longer than 1, it becomes the rows of a single frame.
        """
        others = [Part(other) for other, dim in enumerate(shape) if other != axis and dim > 1]
        batch = [others.pop(0)] if len(others) > 1 and others[0].axis == 0 else []
        depth = [others.pop(0)] if len(others) > 2 else []
        columns = [others.pop()] if len(others) > 1 else []
        return _of([batch, [Part(axis)], depth, others, columns])

    @staticmethod
    @lru_cache(maxsize=1024)
    def of_view(shape: Shape, map: IndexMap, source: Shape) -> Arrangement | None:
        """Return the arrangement in which a view of `source` is stored already, so needs no copy.

        The view has `shape`, and `map` reads it from a stored tensor of shape `source`. Return None
        if one part of an axis of the view spans several axes of the source.
        """
        axes = map.on_axes(shape, Layout(DType.FLOAT16, source).volume)
        if axes is None:
            return None
        found: list[list[tuple[float, Part]]] = [[] for _ in range(5)]
        for axis, (walks, step) in enumerate(zip(axes, shape, strict=True)):
            slot, order = HEIGHT, -math.inf  # A repeat goes next to the preceding part.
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
        """Return how a tensor of `shape` is stored in this arrangement.

        The tensor may be one that broadcasts to `whole`. A stored axis along which it only
        broadcasts then has size 1.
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
        """Return the index of the stored axis that consists of just the logical `axis`."""
        return self.slots.index((Part(axis),))

    def isolating(self, named: Collection[int], as_channels: bool) -> Arrangement | None:
        """Return the closest arrangement in which each `named` axis is a stored axis by itself.

        With `as_channels`, the named axes must be the channels. Return None if five axes are too
        few.
        """
        alone = all((Part(axis),) in self.slots for axis in named)
        if alone and (not as_channels or all(Part(axis) in self.channels for axis in named)):
            return self
        batch, channels, depth, height, width = _with_axes_merged(self._five(), named)
        frames, pixels = [*batch, *depth], [*height, *width]
        if as_channels and (wanted := [Part(axis) for axis in named])[0] not in channels:
            frames, pixels = ([p for p in parts if p not in wanted] for parts in (frames, pixels))
            channels, pixels, height, width = wanted, [*pixels, *channels], [], []
        channel_runs = _runs(channels, named)
        kept = next((i for i, run in enumerate(channel_runs) if run[0].axis in named), 0)
        frames += _joined(channel_runs[:kept])
        pixels = _joined(channel_runs[kept + 1 :]) + pixels
        plane = _divided(pixels, (height, width), named)
        frames += _joined(plane[:-2])
        stack = _divided(frames, (batch, depth), named)
        if len(stack) > 2:
            return None
        if len(stack) == 1 and stack[0][0].axis in named:
            stack.insert(0, [])  # No layer works along the batch, so use the depth.
        (batch, depth), (height, width) = [*stack, [], []][:2], [*plane[-2:], [], []][:2]
        return _of([batch, _joined(channel_runs[kept : kept + 1]), depth, height, width])

    def _five(self) -> list[list[Part]]:
        """Return the parts of N, C, D, H and W, with an empty list for each absent axis."""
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


def _with_axes_merged(slots: list[list[Part]], named: Iterable[int]) -> list[list[Part]]:
    """Merge the parts of each named axis into one, at the position of its innermost part."""
    for axis in named:
        parts = [part for slot in slots for part in slot if part.axis == axis]
        innermost = min(parts, key=lambda part: part.step, default=None)
        slots = [
            [Part(axis) if p == innermost else p for p in slot if p == innermost or p.axis != axis]
            for slot in slots
        ]
        if innermost is None:  # The axis has size 1 here, but the operator may grow it.
            slots[BATCH if slots[CHANNELS] else CHANNELS].insert(0, Part(axis))
    return slots


def _runs(parts: Sequence[Part], named: Collection[int]) -> list[list[Part]]:
    """Split `parts` into runs: one for each named axis, and one for the parts in between."""
    groups = groupby(parts, lambda part: part.axis if part.axis in named else None)
    return [list(run) for _, run in groups]


def _divided(parts: list[Part], before: _Slots, named: Collection[int]) -> list[list[Part]]:
    """Divide `parts` among stored axes, so that each named axis has one to itself.

    The division `before` is kept if it has the same parts and already does so. Otherwise each named
    axis gets a stored axis, and so does each run of parts between them.
    """
    if parts == _joined(before) and all(len(_runs(slot, named)) <= 1 for slot in before):
        return [list(slot) for slot in before]
    return _runs(parts, named)


def _joined(runs: _Slots) -> list[Part]:
    return [part for run in runs for part in run]
