"""recognize-norms: a norm that was exported in parts becomes one operator.

Left in parts, the norm's sums and squares would overflow float16 on ordinary activations.
"""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ops.shapes import padded
from irc.passes.recognize.find_norms import Norm, find_norms
from irc.passes.rewrite import Pass, PassContext, Rewriter, rewriting, rule
from irc.tensor import Array, Format, Shape

_Runs = list[tuple[int, bool]]


def _run(graph: Graph, context: PassContext) -> Graph:
    norms = find_norms(graph)
    # Each scale or shift after a norm is a norm too. Only the last is replaced, as it includes the
    # rest.
    last = {
        name: norm
        for name, norm in norms.items()
        if graph.is_output(name) or any(user.name not in norms for user in graph.users(name))
    }

    @rule()
    def whole(rw: Rewriter, node: AnyNode) -> AnyNode | None:
        norm = last.get(node.name)
        return rw.reshape(_add_norm(rw, norm), node.type.shape, node.type.format) if norm else None

    return rewriting(whole)(graph, context)


def _add_norm(rw: Rewriter, norm: Norm) -> AnyNode:
    """Add the operator for `norm`. If x is a reshape into groups, prefer the tensor before that."""
    x = source = rw.rewritten(norm.x)
    rw.absorb_back_to(x)
    while isinstance(source.op, ops.Identity | ops.Reshape):
        source = rw.input(source)
    for seen in (source, x) if source.type.is_static else (x,):
        view = _View(norm, x.type.shape, seen.type.shape)
        if y := _over_last_axis(rw, view, seen) or _over_groups(rw, view, seen):
            return y
    return _over_any_axes(rw, norm, x)


class _View:
    """Views a norm of a tensor of shape `own` as a norm of the same elements in `shape`."""

    def __init__(self, norm: Norm, own: Shape, shape: Shape) -> None:
        self.norm, self._own, self._shape = norm, own, shape
        self.count = math.prod(own[axis] for axis in norm.axes)

    def sums_as(self, *runs: tuple[int, bool]) -> bool:
        """Whether the norm reduces the same elements as `runs`, given as (size, is reduced)."""
        own = ((dim, axis in self.norm.axes) for axis, dim in enumerate(self._own))
        return _merged(own) == _merged(runs)

    def parameters(self, axis: int) -> list[Array] | None:
        """Return gamma and beta as vectors along `axis`, or None if they vary along another."""
        step = math.prod(self._shape[axis:][1:])
        period = step * self._shape[axis]
        places = np.unravel_index(np.arange(0, period, step), self._own)
        vectors = []
        for numbers in (self.norm.gamma, self.norm.beta):
            for own, dim in enumerate(padded(numbers.shape, len(self._own))):
                stride = math.prod(self._own[own + 1 :])
                if dim > 1 and (stride % step or period % (stride * dim)):
                    return None
            vectors.append(np.broadcast_to(numbers, self._own)[places])
        return vectors


def _merged(runs: Iterable[tuple[int, bool]]) -> _Runs:
    """Merge adjacent (size, is reduced) axes of the same kind, and drop those of size 1."""
    long = (run for run in runs if run[0] > 1)
    groups = itertools.groupby(long, key=lambda run: run[1])
    return [(math.prod(dim for dim, _ in group), summed) for summed, group in groups]


def _over_last_axis(rw: Rewriter, view: _View, x: AnyNode) -> AnyNode | None:
    *rows, length = x.type.shape
    if not view.sums_as((math.prod(rows), False), (length, True)):
        return None
    if (parameters := view.parameters(-1)) is None:
        return None
    op = ops.LayerNorm(epsilon=view.norm.epsilon, centred=view.norm.centred)
    return rw.add(op, x, *_constants(rw, parameters, x))


def _over_groups(rw: Rewriter, view: _View, x: AnyNode) -> AnyNode | None:
    shape, rank = x.type.shape, x.type.rank
    for axis in (1, rank - 1) if rank > 2 else ():
        groups, remainder = divmod(x.type.size, view.count * shape[0])
        if remainder or shape[axis] % groups:
            continue
        before, after = math.prod(shape[1:axis]), math.prod(shape[axis + 1 :])
        runs = (
            (shape[0], False),
            (before, True),
            (groups, False),
            (shape[axis] // groups * after, True),
        )
        if view.sums_as(*runs) and (parameters := view.parameters(axis)):
            order = (0, axis, *(other for other in range(1, rank) if other != axis))
            maps = rw.transpose(x, order, Format.channels_first(rank))
            op = ops.GroupNorm(groups=groups, epsilon=view.norm.epsilon, centred=view.norm.centred)
            return rw.transpose(
                rw.add(op, maps, *_constants(rw, parameters, x)), np.argsort(order).tolist()
            )
    return None


def _over_any_axes(rw: Rewriter, norm: Norm, x: AnyNode) -> AnyNode:
    rank = x.type.rank
    order = (*(axis for axis in range(rank) if axis not in norm.axes), *norm.axes)
    parameters = [
        p.reshape(padded(p.shape, rank)).transpose(order) for p in (norm.gamma, norm.beta)
    ]
    op = ops.LayerNorm(axis=-len(norm.axes), epsilon=norm.epsilon, centred=norm.centred)
    y = rw.add(op, rw.transpose(x, order), *_constants(rw, parameters, x))
    return rw.transpose(y, np.argsort(order).tolist())


def _constants(rw: Rewriter, parameters: list[Array], x: AnyNode) -> list[AnyNode | None]:
    """Add constants for gamma and beta. A gamma of all 1 or a beta of all 0 is omitted, as None."""
    given = zip(parameters, (1, 0), strict=True)
    return [None if (p == neutral).all() else rw.const(p, x.type.dtype) for p, neutral in given]


recognize_norms = Pass(
    "recognize-norms",
    "Fuse each decomposed layer, RMS, L2, group or instance norm into one operator.",
    _run,
    Accuracy.ROUNDING,
)
