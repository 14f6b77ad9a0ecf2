"""Rewrites a transposed convolution as one plain convolution for each phase of its outputs.

With factor 3 and 7 taps, phase 0 of the outputs uses taps 0, 3 and 6, phase 1 taps 2 and 5, and
phase 2 taps 1 and 4. A move then interleaves the phases. Only the width needs this, since a task
can write its rows with a stride.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from irc.index_map import IndexMap
from irc.ir.graph import AnyNode
from irc.npu.axes import Axis
from irc.ops import npu
from irc.ops.npu.geometry import geometry
from irc.ops.window import Sliding
from irc.passes.analysis.moves import moved, taken
from irc.passes.lower.long_strides import picked_taps
from irc.passes.lower.lower_shuffles import bordered
from irc.passes.lower.phases import space_to_depth
from irc.passes.rewrite import Rewriter
from irc.tensor import Array, TensorType, ceil_div, round_up


class _PhaseSet(NamedTuple):
    """Consecutive output phases with the same window, so that one convolution computes them."""

    first: int
    taps: Array  # for each phase, the indices of the taps that it uses
    sliding: Sliding


def _phase_sets(width: Axis, *, stacked: bool) -> Iterator[_PhaseSet]:
    def window(phase: int) -> tuple[int, int, int]:
        own = width.phase(phase)[0]
        return (0 if stacked else phase), own.kernel, own.before if own.kernel else 0

    outputs = ceil_div(width.outputs, width.upsampling)
    for (_, count, before), alike in groupby(range(min(width.upsampling, width.outputs)), window):
        phases = list(alike)
        taps = [width.phase(phase)[1] if count else [width.kernel] for phase in phases]
        dilation = width.phase(phases[0])[0].dilation
        yield _PhaseSet(phases[0], np.array(taps), Sliding(outputs, 1, dilation, before))


def _convolution_of(
    rw: Rewriter, node: AnyNode, alike: _PhaseSet, kernels: int, residual: AnyNode | None
) -> AnyNode:
    """Add the convolution for one set of phases. Each phase gets `kernels` output channels."""
    op, x, filter, bias = node.op, rw.input(node, 0), rw.input(node, 1), rw.inputs(node)[2]
    (phases, count), (real, channels, *taps) = alike.taps.shape, filter.type.shape
    axes = op.slidings(x.type.shape[2:], tuple(taps))
    # Padding channels repeat the last real kernel.
    each = np.tile(np.minimum(np.arange(kernels), real - 1), phases)

    def stacked(numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(numbers[kernel] for kernel in each) if numbers[1:] else numbers

    rank = filter.type.rank
    filter = picked_taps(rw, filter, rank - 1, alike.taps, op)
    filter = rw.transpose(filter, (rank - 1, *range(rank - 1), rank))
    if kernels > real:
        filter = rw.gather(filter, 1, each[:kernels])
    shape = (len(each), channels, *taps[:-1], count)
    filter = rw.reshape(filter, shape, x.type.format)
    if bias and len(each) > real:
        bias = rw.gather(bias, 0, each)
    if residual:
        residual = taken(
            rw, residual, 1, range(alike.first * kernels, (alike.first + phases) * kernels)
        )
    op = replace(
        op,
        **geometry(x.type.shape[2:], shape[2:], [*axes[:-1], alike.sliding]),
        multipliers=stacked(op.multipliers),
        filter_zero_points=stacked(op.filter_zero_points),
    )
    return rw.add(op, x, filter, bias, residual)


def width_by_phases(rw: Rewriter, node: AnyNode, *, stacked: bool, unit: int = 1) -> AnyNode:
    """Rewrite the upsampling of the width as a convolution per phase and an interleaving move.

    If `stacked`, the phases are concatenated as channels, each padded to a multiple of `unit`.
    Otherwise they are concatenated along the batch.
    """
    batch, real, *plane, outputs = node.type.shape
    width = width_axis(node.op, rw.input(node, 0).type, rw.input(node, 1).type)
    phases, columns = min(width.upsampling, outputs), ceil_div(outputs, width.upsampling)
    kernels, rows, last = round_up(real, unit), math.prod(plane), node.type.rank - 1
    # The residual is padded with ones, since an epilogue may divide by it.
    if residual := rw.inputs(node)[3]:
        residual = bordered(rw, residual, 1, (0, kernels - real), 1)
        residual = bordered(rw, residual, last, (0, columns * phases - outputs), 1)
        factors = (*[1] * len(plane), phases)
        residual = space_to_depth(rw, residual, factors, factors, (*plane, columns))
    sets = _phase_sets(width, stacked=stacked)
    parts = [_convolution_of(rw, node, alike, kernels, residual) for alike in sets]
    y = rw.concat(parts, axis=int(stacked))
    one = kernels * rows * columns  # the elements of one phase of one sample
    sample, phase = (phases * one, one) if stacked else (one, batch * one)
    interleaving = IndexMap.of([(batch, sample), (real * rows * columns, 1), (phases, phase)])
    y = moved(rw, y, interleaving, (batch, real, *plane, columns * phases), node.type.format)
    return taken(rw, y, last, range(outputs))


def width_axis(op: npu.Conv, x: TensorType, filter: TensorType) -> Axis:
    axis = op.slidings(x.shape[2:], filter.shape[2:])[-1]
    return Axis(x.shape[-1], kernel=filter.shape[-1], **vars(axis))
