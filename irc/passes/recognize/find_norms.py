"""Finds decomposed norms, by following the arithmetic on a tensor and its moments (moments.py)."""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from irc import ops
from irc.index_map import IndexMap
from irc.ir.graph import AnyNode, Graph
from irc.ops.elementwise import Binary, Unary
from irc.ops.shapes import along, channel_axis, padded, spatial_axes, stretches_to, with_dims
from irc.passes.analysis.moves import index_map
from irc.passes.recognize import moments
from irc.passes.recognize.moments import Polynomial, Standardization, statistic
from irc.tensor import Array, Shape

_MOST_VALUES = 64  # The search from one tensor stops here. The longest norms have under 30 values.
_SUMS = (ops.ReduceMean, ops.ReduceSum)
_BY_CHANNEL = (ops.BatchNorm, ops.InstanceNorm)


class Norm(NamedTuple):
    """A standardization of the value named x, with its moments taken along `axes`."""

    x: str
    axes: Shape
    form: Standardization


def find_norms(graph: Graph) -> dict[str, Norm]:
    """Return a description of each value that is a norm of some other value, by name.

    Each scale or shift after a norm is a norm too. Only the last is returned, as it has the rest.
    """
    starts = dict.fromkeys(start for x in graph.computed_nodes() for start in _starts(graph, x))
    # A later start may be `x - mean(x)`. The norm of x itself absorbs more nodes, so earlier starts
    # are walked last and overwrite the later ones.
    walks = (_Walk(graph, graph[x], axes).norms() for x, axes in reversed(starts) if axes)
    with np.errstate(all="ignore"):
        norms = dict(found for walk in walks for found in walk)
    return {
        name: norm
        for name, norm in norms.items()
        if graph.is_output(name) or any(user.name not in norms for user in graph.users(name))
    }


def _starts(graph: Graph, node: AnyNode) -> Iterator[tuple[str, Shape]]:
    """Yield each tensor whose mean or mean square the node may compute, with the reduced axes."""
    x = graph[node.operands[0]]
    # Only an InstanceNorm after a Reshape is part of a larger norm: PyTorch's group norm.
    is_grouped = isinstance(node.op, ops.InstanceNorm) and isinstance(x.op, ops.Reshape)
    if (is_grouped or isinstance(node.op, _SUMS)) and x.type.dtype.is_float and x.type.is_static:
        axes = _summed_axes(graph, node) if x.type.size else ()
        if _is_square(graph, x):
            base = graph[x.operands[0]]
            yield base.operands[0] if isinstance(base.op, ops.Abs) else base.name, axes
        yield x.name, axes


def _is_square(graph: Graph, node: AnyNode) -> bool:
    if isinstance(node.op, ops.Pow) and graph.is_constant(node.operands[1]):
        exponent = graph.constant(node.operands[1]).values
        return exponent.size == 1 and exponent.item() == 2
    return isinstance(node.op, ops.Square | ops.Mul) and len(set(node.operands)) == 1


def _summed_axes(graph: Graph, node: AnyNode) -> Shape:
    x = graph[node.operands[0]].type
    axes = node.op.reduced_axes(x) if isinstance(node.op, _SUMS) else spatial_axes(x)
    return tuple(axis for axis in axes if x.shape[axis] > 1)


class _Walk:
    """Walks forward from x for as long as the values are polynomials in x."""

    def __init__(self, graph: Graph, x: AnyNode, axes: Shape) -> None:
        self._graph, self._x, self._axes = graph, x, axes
        self._statistic = with_dims(x.type, ((axis, 1) for axis in axes))  # the type of x's mean
        self._values = {x.name: moments.X}
        self._largest_constant = 1  # No coefficient may have more elements than this.

    def norms(self) -> Iterator[tuple[str, Norm]]:
        waiting = deque(self._graph.users(self._x.name))
        while waiting and len(self._values) < _MOST_VALUES:
            node = waiting.popleft()
            value = None if node.name in self._values else self._value_of(node)
            if not (value and value.degree <= 2 and value.size <= self._largest_constant):
                continue
            if norm := self._as_norm(node, value):
                yield node.name, norm
            # A norm with several users ends the walk, or each user would get its own copy of it.
            if not norm or self._graph.use_count(node.name) == 1:
                self._values[node.name] = value
                waiting += self._graph.users(node.name)

    def _as_norm(self, node: AnyNode, value: Polynomial) -> Norm | None:
        x = self._x.type
        if not (node.type.shape == x.shape and (form := value.as_standardization())):
            return None
        stored = (x.dtype.widen(x.dtype.narrow(p)) for p in (form.gamma, form.beta))
        fits = all(np.isfinite(p).all() for p in stored)
        return Norm(self._x.name, self._axes, form) if fits else None

    def _value_of(self, node: AnyNode) -> Polynomial | None:
        graph, x = self._graph, self._graph[node.operands[0]]
        known = (name in self._values or graph.is_constant(name) for name in node.operands)
        if not (all(known) and node.type.is_static and node.type.size):
            return None
        if isinstance(node.op, _SUMS):
            mean = self._reduces_as_x(node) and self._values[x.name].mean(self._axes, x.type.rank)
            count = x.type.size // node.type.size if isinstance(node.op, ops.ReduceSum) else 1
            total = mean * statistic(count) if mean else None
            return total and self._reshaped(total, self._statistic.shape, node.type.shape)
        if index_map(graph, node) == IndexMap.identity(x.type.size):
            return self._reshaped(self._values[x.name], x.type.shape, node.type.shape)
        if not isinstance(node.op, (Unary, Binary, ops.BroadcastTo, *_BY_CHANNEL)):
            return None
        operands = [self._operand(node, position) for position in range(len(node.operands))]
        return self._applied(node, list(filter(None, operands))) if all(operands) else None

    def _reduces_as_x(self, node: AnyNode) -> bool:
        is_whole = self._graph[node.operands[0]].type.shape == self._x.type.shape
        return is_whole and _summed_axes(self._graph, node) == self._axes

    def _reshaped(self, value: Polynomial, old: Shape, new: Shape) -> Polynomial | None:
        """A statistic that is one formula for all its elements can take any shape. No other can."""
        rank = self._x.type.rank
        is_uniform = value.size == 1 and math.prod(old) == self._statistic.size
        return value if is_uniform or padded(old, rank) == padded(new, rank) else None

    def _operand(self, node: AnyNode, position: int) -> Polynomial | None:
        """Return an operand's polynomial, or None if it does not line up with x in this node.

        The means of x[4, 4] along axis 1 line up with x in the shape [4, 1], but not as [4]. In
        that shape they can only be combined with numbers, and with statistics of the same shape.
        """
        name, x, result = node.operands[position], self._x.type, node.type
        shape = given = self._graph[name].type.shape
        if isinstance(node.op, _BY_CHANNEL) and position:
            shape = along(channel_axis(result), math.prod(given), result.rank)
        lines_up = self._lines_up(result.shape)
        if name in self._values:
            fits = self._lines_up(shape) if lines_up else shape == result.shape
            return self._reshaped(self._values[name], given, shape) if fits else None
        numbers = _compacted(self._graph.constant(name).values.reshape(padded(shape, x.rank)))
        self._largest_constant = max(self._largest_constant, numbers.size)
        return statistic(numbers[..., np.newaxis]) if lines_up or numbers.size == 1 else None

    def _lines_up(self, shape: Shape) -> bool:
        x = self._x.type
        is_stretched = stretches_to(self._statistic.shape, padded(shape, x.rank))
        return is_stretched and stretches_to(shape, x.shape)

    def _applied(self, node: AnyNode, operands: list[Polynomial]) -> Polynomial | None:
        """Apply the node's operator to polynomials. Return None if the result is not one."""
        match node.op, operands:
            case Unary() | Binary(), _ if not any(x.degree for x in operands):
                is_real = node.type.dtype.is_float
                return (
                    statistic(node.op.apply(*(x.terms[0] for x in operands))) if is_real else None
                )
            case ops.Add(), [a, b]:
                return a + b
            case ops.Sub(), [a, b]:
                return a - b
            case ops.Mul(), [a, b]:
                return a * b
            case ops.Div(), [a, b] if not b.degree:
                return a * statistic(1 / b.terms[0])
            case ops.Neg(), [a]:
                return a * statistic(-1)
            case _, [a, *_] if _is_square(self._graph, node):
                return a * a
            case ops.BroadcastTo(), [a]:
                return a
            case ops.Abs(), [a]:
                users = self._graph.users(node.name)
                return a if all(_is_square(self._graph, user) for user in users) else None
            case ops.BatchNorm(epsilon=epsilon), [x, scale, offset, mean, var] if not var.degree:
                return (x - mean) * statistic((var.terms[0] + epsilon) ** -0.5) * scale + offset
            case ops.InstanceNorm(), [x, *_] if x is moments.X and self._reduces_as_x(node):
                y = x - statistic(moments.MEANS * node.op.centred)
                variance = moments.VARIANCES if node.op.centred else moments.MEAN_SQUARES
                y *= statistic((variance + node.op.epsilon) ** -0.5)
                y = y * operands[1] if node.input_name(1) else y
                return y + operands[-1] if node.input_name(2) else y
        return None


def _compacted(numbers: Array) -> Array:
    """Shrink each axis along which the array is constant to size 1. A single number gets rank 0."""
    for axis in range(numbers.ndim):
        first = numbers.take([0], axis)
        numbers = first if (numbers == first).all() else numbers
    return numbers.reshape(()) if numbers.size == 1 else numbers
