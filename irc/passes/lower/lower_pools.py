"""lower-pools: turns pools and spatial reductions into chains of windows that fit the chip."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops import Mul, ReduceMax, ReduceMean, npu
from irc.ops.npu.geometry import geometry
from irc.ops.pools import AveragePooling, WindowPool
from irc.ops.reductions import GlobalPool
from irc.ops.window import Sliding
from irc.passes.layout.canonicalize_formats import canonicalize_formats
from irc.passes.lower.lower_convolutions import convolve
from irc.passes.lower.phases import LONGEST_STRIDE, subsampled
from irc.passes.lower.trials import fastest
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import DType, Format, ceil_div

# This is the PPU's longest window. Without the PPU, the limit is a convolution's longest stride.
_PPU_WINDOW = 8
LONGEST_MEAN = 1 << 14  # the most channels n for which 1 / n is a normal float16
_LONGEST_DEPTH_SUM = 64
_PPU_OUTPUTS = 64  # the most outputs in one row of a PPU task


@dataclass(frozen=True)
class _Stage:
    """One pooling window along one axis.

    It is an average if it has a divisor, and otherwise a max.
    """

    taps: int
    sliding: Sliding
    divisor: float | None

    @property
    def suits_ppu(self) -> bool:
        axis = self.sliding
        return axis.dilation == 1 and (axis.outputs == 1 or axis.stride <= self.taps)

    @staticmethod
    def keeping(size: int, averages: bool) -> "_Stage":
        return _Stage(1, Sliding(size), 1.0 if averages else None)


def _in_blocks(size: int, stage: _Stage, longest: int) -> list[_Stage]:
    """Split a long window: pool non-overlapping blocks first, and then pool the blocks' results.

    This repeats while the taps, the stride and the pad have a common factor to use as the block
    size.
    """
    taps, axis = stage.taps, stage.sliding
    covers_all = axis.outputs == 1 and axis.before == 0 and taps >= size
    common = math.gcd(taps, axis.before, 0 if axis.outputs == 1 else axis.stride)
    block = max(n for n in range(1, longest + 1) if common % n == 0)
    block = longest if covers_all and block == 1 else block
    if taps <= longest or axis.dilation > 1 or block == 1:
        return [stage]
    first = _Stage(block, Sliding(ceil_div(size, block), block), stage.divisor and block)
    sliding = Sliding(axis.outputs, ceil_div(axis.stride, block), 1, axis.before // block)
    rest = _Stage(ceil_div(taps, block), sliding, stage.divisor and stage.divisor / block)
    return [first, *_in_blocks(first.sliding.outputs, rest, longest)]


def _links(stage: _Stage, longest: int) -> Iterator[tuple[int, int]]:
    """Yield short windows, as (taps, spacing), that together cover the stage's long window.

    Windows of a maximum may overlap, so 21 taps become (8, 1), (2, 8) and (6, 1). Windows of a sum
    may not, so the length is factorized: 21 taps become (7, 1) and (3, 7).
    """
    covered, is_dense = 1, stage.sliding.dilation == 1
    while left := stage.taps - covered:
        if stage.divisor:
            rest = stage.taps // covered
            link = max((n for n in range(2, longest + 1) if rest % n == 0), default=rest), covered
        elif is_dense and (covered == 1 or left < longest):
            link = min(left + 1, longest), 1
        else:
            link = 2, min(covered, left)
        yield link
        covered += (link[0] - 1) * link[1]


def _cascaded(size: int, stage: _Stage, longest: int) -> Iterator[_Stage]:
    """Split a long window into a chain of short ones. Only the last applies the stride."""
    axis, divisor = stage.sliding, stage.divisor
    if stage.taps <= longest or size < axis.dilation:
        yield stage
        return
    *links, (last_taps, last_spacing) = _links(stage, longest)
    # [start, stop) are the positions that a later window reads, except those that are all padding.
    start, stop = 0, (axis.outputs - 1) * axis.stride + (stage.taps - 1) * axis.dilation + 1
    stop -= axis.before
    for taps, spacing in links:
        reach = (taps - 1) * spacing * axis.dilation
        before = min(axis.before + start, reach)
        start, stop = start - before, stop - reach
        sliding = Sliding(min(stop, size) - start, 1, spacing * axis.dilation, before)
        yield _Stage(taps, sliding, divisor and taps)
        divisor = divisor and divisor / taps
    sliding = replace(axis, dilation=last_spacing * axis.dilation, before=axis.before + start)
    yield _Stage(last_taps, sliding, divisor)


def _decimated(stage: _Stage, longest: int) -> list[_Stage]:
    """Split a stride above `longest` into a shorter one and a second stage that drops outputs."""
    axis = stage.sliding
    if stage.taps == 1 or axis.outputs == 1 or axis.stride <= longest:
        return [stage]
    stride = max(n for n in range(1, longest + 1) if axis.stride % n == 0)
    skip = axis.stride // stride
    dense = replace(axis, outputs=(axis.outputs - 1) * skip + 1, stride=stride)
    return [
        replace(stage, sliding=dense),
        _Stage(1, Sliding(axis.outputs, skip), stage.divisor and 1),
    ]


def _chain(size: int, stage: _Stage, in_plane: bool, has_ppu: bool, dense: bool) -> list[_Stage]:
    """Return the stages that pool one axis.

    With `dense`, unused outputs are computed to save tasks.
    """
    longest = (_PPU_WINDOW if has_ppu else LONGEST_STRIDE) if in_plane else _LONGEST_DEPTH_SUM
    *chain, last = _in_blocks(size, stage, longest)
    if last.divisor is None or dense:
        size = chain[-1].sliding.outputs if chain else size
        *chain, last = *chain, *_cascaded(size, last, longest)
    # The PPU's stride cannot exceed its window.
    if in_plane and has_ppu and last.sliding.dilation == 1:
        *chain, last = *chain, *_decimated(last, last.taps)
    on_ppu = has_ppu and last.suits_ppu and last.taps <= _PPU_WINDOW
    return chain + (
        _decimated(last, LONGEST_STRIDE) if dense and in_plane and not on_ppu else [last]
    )


def _steps(chains: list[list[_Stage]], has_ppu: bool, dense: bool) -> Iterator[dict[int, _Stage]]:
    """Yield the stages that run in one pool, by axis: height and width first, then depth."""
    *depth, height, width = range(len(chains))
    for axes in ([height, width], depth):
        while step := {axis: chains[axis][0] for axis in axes if chains[axis]}:
            # Without the PPU, a maximum takes a task for each tap, so rows and columns run
            # separately. Dense stages do too, since their next stage shrinks what the other axis
            # must read.
            off_ppu = [a for a, s in step.items() if not (has_ppu and s.suits_ppu)]
            alone = [a for a in off_ppu if dense or step[a].divisor is None]
            yield {axis: chains[axis].pop(0) for axis in alone[:1] or step}


def _pool(rw: Rewriter, x: AnyNode, stages: list[_Stage], dense: bool = False) -> AnyNode:
    averages = stages[0].divisor is not None
    # No board is known to average along a single axis on the PPU, so a convolution does that.
    along_one_axis = averages and min(stage.taps for stage in stages[-2:]) == 1
    has_ppu = rw.target.has_pooling_unit and not along_one_axis
    x, slidings = subsampled(rw, x, tuple(s.taps for s in stages), [s.sliding for s in stages])
    axes = enumerate(zip(x.type.shape[2:], stages, slidings, strict=True), -len(stages))
    chains = [
        _chain(size, replace(stage, sliding=sliding), axis >= -2, has_ppu, dense)
        for axis, (size, stage, sliding) in axes
    ]
    for moving in _steps(chains, has_ppu, dense):
        sizes = enumerate(x.type.shape[2:])
        step = [moving.get(axis, _Stage.keeping(size, averages)) for axis, size in sizes]
        taps = tuple(stage.taps for stage in step)
        x, slidings = subsampled(rw, x, taps, [stage.sliding for stage in step])
        window = geometry(x.type.shape[2:], taps, slidings)
        divisors = tuple(float(stage.divisor) for stage in step if stage.divisor)
        if max(taps) > 1 or any(window.values()) or math.prod(divisors) != 1:
            x = rw.add(npu.Pool(**window, taps=taps, divisors=divisors), x)
    return x


def _runs_on_npu(rw: Rewriter, x: AnyNode, averages: bool) -> bool:
    return rw.computes_in_float16(x.type.dtype) or (x.type.dtype is DType.INT8 and not averages)


@lowering_rule(on=WindowPool)
def window_pool(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, averages = rw.input(node), isinstance(node.op, AveragePooling)
    if not _runs_on_npu(rw, x, averages):
        return None
    windows = [window.trimmed() for window in node.op.windows(x.type)]
    if not (averages or all(w.live_taps().all() for w in windows)):
        return None  # A dilated window may cover only padding, and the chip cannot return -inf.
    if max(max(w.taps, w.stride) for w in windows) <= LONGEST_STRIDE:
        return _windows(rw, node, dense=False)
    return fastest(rw, node, [partial(_windows, dense=dense) for dense in (False, True)])


def _windows(rw: Rewriter, node: AnyNode, dense: bool) -> AnyNode:
    x = rw.input(node)
    windows = [window.trimmed() for window in node.op.windows(x.type)]
    if not isinstance(node.op, AveragePooling):
        return _pool(rw, x, [_Stage(w.taps, w.sliding, None) for w in windows], dense)
    counts = node.op.divisors(x.type)
    stages = [_Stage(w.taps, w.sliding, n.max()) for w, n in zip(windows, counts, strict=True)]
    y = _pool(rw, x, stages, dense)
    # The chip has one divisor for all windows, so those with fewer taps are rescaled.
    correction = reduce(np.multiply.outer, (n.max() / n for n in counts))
    return y if (correction == 1).all() else rw.add(Mul(), y, rw.const(correction, y.type.dtype))


def pooled(rw: Rewriter, x: AnyNode, averages: bool, axes: Collection[int] = (2, 3, 4)) -> AnyNode:
    """Add pools that take the mean or the maximum along spatial `axes`, which keep size 1."""
    if all(axis in axes or x.type.shape[axis] == 1 for axis in range(x.type.rank)[-2:]):
        x, axes = with_square_planes(rw, x), {*axes, *range(x.type.rank)[-2:]}
    stages = [
        _Stage(size, Sliding(1), size if averages else None)
        if axis in axes
        else _Stage.keeping(size, averages)
        for axis, size in enumerate(x.type.shape[2:], 2)
    ]
    return _pool(rw, x, stages)


def with_square_planes(rw: Rewriter, x: AnyNode) -> AnyNode:
    """Reshape each plane for a global pool: nearly square, with sides that whole windows tile."""
    *outer, height, width = x.type.shape
    area = height * width

    def fitness(side: int) -> tuple[int, int, bool]:
        window = math.gcd(side, _PPU_WINDOW) * math.gcd(area // side, _PPU_WINDOW)
        return window, -(side + area // side), side == width

    sides = (n for n in range(1, _PPU_WINDOW * _PPU_OUTPUTS + 1) if area % n == 0)
    side = max(sides, key=fitness)
    return rw.reshape(x, (*outer, area // side, side), x.type.format)


def block_means(rw: Rewriter, x: AnyNode, longest: int = _PPU_WINDOW) -> AnyNode:
    """Average the largest blocks that tile each plane, with power-of-2 sides up to `longest`."""
    longest = longest if rw.target.has_pooling_unit else min(longest, _PPU_WINDOW // 2)
    *depth, height, width = x.type.shape[2:]
    stages = [_Stage.keeping(size, averages=True) for size in depth]
    for size in (height, width):
        side = math.gcd(size, longest)
        stages.append(_Stage(side, Sliding(size // side, side), side))
    return _pool(rw, x, stages)


@lowering_rule(on=(ReduceMean, ReduceMax, GlobalPool))
def reduction(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x = rw.input(node)
    op = node.op.as_reduction(x.type) if isinstance(node.op, GlobalPool) else node.op
    axes, averages, shape = op.reduced_axes(x.type), isinstance(op, ReduceMean), x.type.shape
    if x.type.size == node.type.size:
        return rw.reshape(x, node.type.shape, node.type.format)
    axes = tuple(axis for axis in axes if shape[axis] > 1)
    supported = 3 <= len(shape) <= 5 and min(axes) >= (
        1 if averages and shape[1] <= LONGEST_MEAN else 2
    )
    if not (supported and _runs_on_npu(rw, x, averages)):
        return None
    if len(shape) == 3:
        x = rw.reshape(x, (*shape[:2], 1, shape[2]), Format.NCHW)
    y = pooled(rw, x, averages, [axis + x.type.rank - len(shape) for axis in axes if axis > 1])
    if 1 in axes:
        filter = np.full((1, shape[1], *[1] * (y.type.rank - 2)), 1 / shape[1])
        y = convolve(rw, y, rw.const(filter, y.type.dtype))
    return rw.reshape(y, node.type.shape, node.type.format)


lower_pools = Pass(
    "lower-pools",
    "Turn pools and spatial reductions into chains of npu.Pool.",
    rewriting(window_pool, reduction),
    Accuracy.ROUNDING,
    requires=(canonicalize_formats,),
    after=("recognize-norms", "fold-pads"),
)
