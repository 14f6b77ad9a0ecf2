"""Copies whole atoms, with the DPU or with a convolution, which covers one more loop in a task."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations

import numpy as np

from irc.codegen.buffers import zeros
from irc.codegen.evidence import forbids_any
from irc.codegen.routes import (
    Declined,
    Phase,
    Route,
    alongside,
    best,
    built_route,
    followed_by,
)
from irc.codegen.sweeps import Loop, Nest, Sweep, dpu_walk
from irc.codegen.tiles import Filter, Operands
from irc.codegen.windows import constant_filter, pointwise_layer, window_routes
from irc.index_map import MapLoop, row_major_steps
from irc.npu.cost import TIMINGS
from irc.npu.cubes import Buffer, Cube, Grid, Ref, Volume
from irc.npu.layout import ATOM, lanes
from irc.npu.tasks import MAX_NOTCH
from irc.options import Options
from irc.tensor import DType

_MOST_TASKS = 1 << 15  # the most tasks that one copy may take
_TOO_MANY_PIECES = "it would be copied in too many small pieces"
# If the loops outside a task have more iterations than this, two copies through a buffer may be
# faster than one.
_FEW_TURNS = 8
_MOST_ZEROS = 4096  # the most atoms of zeros that are stored as the source of a fill
_LONG_LOOP = 128  # A single long loop is split into rows of this many iterations for a convolution.
# A copying convolution has at most this many channels, because the tiler's search grows with them.
_MOST_CHANNELS = 1 << 16


@dataclass(frozen=True)
class AtomCopier:
    """Finds the fastest route for each copy that the node `name` needs."""

    name: str
    dtype: DType
    options: Options
    finite: bool = True  # If the data may hold infinities, no route may multiply it by zero.

    def copy(self, nest: Nest, may_stage: bool = True) -> Route:
        """Return the fastest route that copies the nest's first operand to its second."""
        # Whole atoms of any other dtype can be copied as int8.
        if self.dtype not in (DType.FLOAT16, DType.INT8):
            return replace(self, dtype=DType.INT8, finite=True).copy(nest, may_stage)
        chains, outer = dpu_walk(nest, self.dtype, Sweep())
        routes = list(self._by_dpu(chains, outer))
        if forbids_any(self.options):
            routes += self._by_dpu(*dpu_walk(nest, self.dtype, Sweep(), gaps=False))
        if outer.turns * len(chains) > 2:
            routes += (*self._by_doubling(nest), *self._by_convolution(nest))
        if may_stage and outer.turns > _FEW_TURNS:
            routes += self._in_two_steps(nest)
        if not routes:
            raise Declined(_TOO_MANY_PIECES)
        return best(routes, self.options)

    def fill(self, target: Ref, map_loops: Sequence[MapLoop]) -> Route:
        """Return a route that writes zeros, by repeatedly copying a stored run of zeros."""
        nest = Nest.of([target], [Loop(size, (step,)) for size, step in map_loops])
        if nest.loops and (inner := nest.loops[-1]).size > _MOST_ZEROS:
            whole = inner.size - inner.size % _MOST_ZEROS
            head = (*nest.loops[:-1], *Loop(whole, inner.steps).cut(_MOST_ZEROS))
            parts = [nest._replace(loops=head), nest.part(inner, whole, inner.size - whole)]
        else:
            parts = [nest]
        return alongside(self.copy(_reading_zeros(part)) for part in parts if part.turns)

    def _by_dpu(self, chains: Phase, outer: Nest) -> Iterator[Route]:
        if outer.turns * len(chains) <= _MOST_TASKS:
            once = built_route("copied by the DPU", [chains], TIMINGS[self.options.target])
            yield _repeated(once, outer)

    def _by_doubling(self, nest: Nest) -> Iterator[Route]:
        """Yield a route for a broadcast that writes one copy, and then repeatedly doubles the
        output.
        """
        loop = max(nest.loops, key=lambda loop: loop.size * (loop.steps[0] == 0))
        if loop.steps[0] or loop.size <= 4:
            return
        target, step, done = nest.refs[1], loop.steps[1], 1
        within = [Loop(size, (steps[1],) * 2) for size, steps in nest.without(loop).loops]
        routes = [self.copy(Nest.of(nest.refs, nest.without(loop).loops))]
        while (count := min(done, loop.size - done)) > 0:
            refs = (target, target.plus(done * step * ATOM))
            routes.append(self.copy(Nest.of(refs, [*within, Loop(count, (step, step))])))
            done += count
        yield followed_by(*routes, name="copied, then doubled")

    def _in_two_steps(self, nest: Nest) -> Iterator[Route]:
        """Yield routes that copy through a staging buffer, so that each step's loops can merge.

        The buffer has the source's outer loops, and the remaining loops in the target's order.

        For example, a partition into windows goes from [c][wy][y][wx][x] through [c][wy][wx][y][x]
        to [wy][wx][c][y][x].
        """
        by_source = sorted(nest.loops, key=lambda loop: -abs(loop.steps[0]))
        stage = Ref(Buffer(f"{self.name} staged", nest.turns * ATOM))
        for count in range(2, len(by_source) - 1):
            order = [*by_source[:count], *nest.without(*by_source[:count]).loops]
            staged = list(zip(order, row_major_steps([loop.size for loop in order]), strict=True))
            into = [Loop(loop.size, (loop.steps[0], step)) for loop, step in staged]
            out = [Loop(loop.size, (step, loop.steps[1])) for loop, step in staged]
            with suppress(Declined):
                first = self.copy(Nest.of((nest.refs[0], stage), into), may_stage=False)
                second = self.copy(Nest.of((stage, nest.refs[1]), out), may_stage=False)
                yield followed_by(first, second, name="copied in two steps")

    def _by_convolution(self, nest: Nest) -> Iterator[Route]:
        """Yield a route that copies with a depthwise 1x1 convolution whose weights are 1.

        Its surfaces cover one more loop than a DPU task could, but their number must be even.
        """
        loops = [loop for loop in nest.without(nest.run).loops if loop.steps[0] >= nest.run.size]
        if not self.finite or not loops:
            return
        if len(loops) == 1:
            surfaces, unit = loops[0], 2 * _LONG_LOOP
        else:
            pairs = (p for p in permutations(loops, 2) if _can_be_rows(p[1], nest.run))
            pair = max(pairs, key=lambda p: (p[0].size * p[1].size, p[0].size), default=None)
            if pair is None:
                return
            surfaces, unit = pair[0], 2
        if not (whole := surfaces.size - surfaces.size % unit):
            return
        outer, inner = Loop(whole, surfaces.steps).cut(unit // 2)
        pixels = Nest.of(nest.refs, [*nest.without(surfaces).loops, inner])
        channels = outer.size * lanes(self.dtype)
        if channels > _MOST_CHANNELS:
            return
        ones = constant_filter(self.name, partial(np.ones, channels, self.dtype.numpy))
        blocks = (MapLoop(outer.size, step) for step in outer.steps)
        rest = nest.part(surfaces, whole, surfaces.size - whole)
        with suppress(Declined):
            routes = [self.convolved(pixels, *blocks, filter=ones, groups=channels)]
            routes += [self.copy(Nest.of(*rest))] if rest.turns else []
            yield alongside(routes, "copied by a convolution")

    def convolved(
        self, pixels: Nest, source: MapLoop, target: MapLoop, *, filter: Filter, groups: int = 1
    ) -> Route:
        """Return a route that applies a 1x1 convolution at each iteration of `pixels`.

        `source` and `target` give the count and pitch of the input and output surfaces.
        """
        run = pixels.run
        others = (loop for loop in pixels.without(run).loops if _can_be_rows(loop, run))
        rows = max(others, key=lambda loop: loop.size, default=Loop(1, (run.size, run.size)))
        if (outer := pixels.without(run, rows)).turns > _MOST_TASKS:
            raise Declined(_TOO_MANY_PIECES)
        x, y = (
            Volume(Cube(Grid(self.dtype, size, rows.size, run.size, pitch, step), ref), 1, 0)
            for (size, pitch), step, ref in zip(
                (source, target), rows.steps, pixels.refs, strict=True
            )
        )
        layer = pointwise_layer(x, y, self.options, groups=groups)
        once = best(window_routes(self.name, layer, Operands(x, filter, y)), self.options)
        return _repeated(once, outer)


def _reading_zeros(nest: Nest) -> Nest:
    loops, atoms = [], 1
    for size, (step,) in sorted(nest.loops, key=lambda loop: loop.steps):
        fits = atoms * size <= _MOST_ZEROS
        loops.append(Loop(size, (atoms * fits, step)))
        atoms *= size if fits else 1
    return Nest.of((zeros(atoms * ATOM), *nest.refs), loops)


def _can_be_rows(loop: Loop, run: Loop) -> bool:
    return loop.steps[0] >= run.size and loop.steps[1] - run.size <= MAX_NOTCH


def _repeated(once: Route, outer: Nest) -> Route:
    time = once.microseconds * outer.turns
    return Route(once.name, time, lambda: list(map(outer.repeat, once.build())))
