"""Finds decomposed norms, by evaluating the arithmetic on a tensor's moments symbolically."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from irc import ops
from irc.index_map import IndexMap
from irc.ir.graph import AnyNode, Graph
from irc.ops.base import Op
from irc.ops.shapes import along, channel_axis, padded, spatial_axes, stretches_to, with_dims
from irc.passes.analysis.moves import index_map
from irc.passes.recognize.norm_polynomials import Polynomial, standardized
from irc.tensor import Array, Shape

_MOST_VALUES = 64  # The search from one tensor stops here. The longest norms have under 30 values.
_MOST_TERMS = 8
_SUMS = (ops.ReduceMean, ops.ReduceSum)
_EXPONENTS: dict[type[Op], float] = {
    ops.Square: 2,
    ops.Sqrt: 0.5,
    ops.Rsqrt: -0.5,
    ops.Reciprocal: -1,
}
_ARITHMETIC = (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Neg, ops.Pow, ops.Abs, ops.BroadcastTo)
_BY_CHANNEL = (ops.BatchNorm, ops.InstanceNorm)
_FLOORS = (ops.Maximum, ops.Relu, ops.Clip)
# Some norms avoid dividing by 0 by clamping the deviation or adding a constant to it. A constant up
# to this size is treated as an epsilon. The results differ only for tensors of about that
# magnitude, which float16 could not hold.
_LARGEST_GUARD = 1.001e-6


@dataclass(frozen=True)
class Norm:
    """Describes `gamma * standardized(x) + beta`, where x is standardized along `axes`.

    `gamma` and `beta` broadcast against x. If the norm is not `centred`, no mean is subtracted.
    """

    x: str
    axes: Shape
    epsilon: float
    centred: bool
    gamma: Array
    beta: Array


def find_norms(graph: Graph) -> dict[str, Norm]:
    """Return a description of each value that is a norm of some other value, by name."""
    starts: dict[tuple[str, Shape], None] = {}
    for node in graph:
        for x, axes in () if graph.is_constant(node.name) else _starts(graph, node):
            if axes and x.type.dtype.is_float and x.type.is_static:
                starts[x.name, axes] = None
    # A later start may be `x - mean(x)`. The norm of x itself absorbs more nodes, so earlier starts
    # are walked last and overwrite the later ones.
    walks = (_Walk(graph, graph[x], axes).norms() for x, axes in reversed(starts))
    return dict(found for walk in walks for found in walk)


def _starts(graph: Graph, node: AnyNode) -> Iterator[tuple[AnyNode, Shape]]:
    """Yield each tensor whose mean or mean square the node may compute, with the reduced axes."""
    if not isinstance(node.op, (*_SUMS, ops.InstanceNorm)):
        return
    x = graph[node.operands[0]]
    if isinstance(node.op, ops.InstanceNorm) and not isinstance(x.op, ops.Reshape):
        # Only an InstanceNorm after a Reshape is part of a larger norm: PyTorch's group norm.
        return
    axes = _summed_axes(graph, node)
    if _is_square(graph, x):
        base = graph[x.operands[0]]
        yield graph[base.operands[0]] if isinstance(base.op, ops.Abs) else base, axes
    yield x, axes


def _is_square(graph: Graph, node: AnyNode) -> bool:
    if isinstance(node.op, ops.Pow) and graph.is_constant(node.operands[1]):
        return bool((graph.constant(node.operands[1]).values == 2).all())
    return isinstance(node.op, ops.Square | ops.Mul) and len(set(node.operands)) == 1


def _summed_axes(graph: Graph, node: AnyNode) -> Shape:
    x = graph[node.operands[0]].type
    if not (x.is_static and x.size):
        return ()
    axes = node.op.reduced_axes(x) if isinstance(node.op, _SUMS) else spatial_axes(x)
    return tuple(axis for axis in axes if x.shape[axis] > 1)


def _keeps_order(graph: Graph, node: AnyNode) -> bool:
    return index_map(graph, node) == IndexMap.identity(graph[node.operands[0]].type.size)


@dataclass(frozen=True)
class _Value:
    """A value as a polynomial in x and its moments.

    `aligned` is False for a statistic that was reshaped and no longer broadcasts correctly against
    x.
    """

    polynomial: Polynomial
    aligned: bool = True


class _Walk:
    """Walks forward from x for as long as the values are polynomials in x and its moments."""

    def __init__(self, graph: Graph, x: AnyNode, axes: Shape) -> None:
        self._graph, self._x, self._axes = graph, x, axes
        self._statistic = with_dims(x.type, ((axis, 1) for axis in axes))
        self._values = {x.name: _Value(Polynomial.term(x=1))}
        # The epsilon of the deviation, and whether it is centred, once the walk has met one.
        self._deviation: tuple[float, bool] | None = None
        self._guard = 0.0  # extra epsilon, from a guard against division by 0
        self._largest_constant = 1  # No coefficient may have more elements than this.

    def norms(self) -> Iterator[tuple[str, Norm]]:
        waiting = deque(self._graph.users(self._x.name))
        while waiting and len(self._values) < _MOST_VALUES:
            node = waiting.popleft()
            value = None if node.name in self._values else self._value_of(node)
            if not (value and self._is_small(value.polynomial)):
                continue
            if norm := self._norm(node, value.polynomial):
                yield node.name, norm
                if self._graph.use_count(node.name) > 1:
                    continue  # Stop here, or each user would get its own copy of the norm.
            self._values[node.name] = value
            waiting += self._graph.users(node.name)

    def _is_small(self, polynomial: Polynomial) -> bool:
        sizes = [coefficient.size for coefficient in polynomial.terms.values()]
        return len(sizes) <= _MOST_TERMS and max(sizes, default=0) <= self._largest_constant

    def _norm(self, node: AnyNode, polynomial: Polynomial) -> Norm | None:
        x, (epsilon, centred) = self._x.type, self._deviation or (0, True)
        if node.type.shape != x.shape or not (affine := polynomial.as_norm(centred)):
            return None
        if not all(np.isfinite(x.dtype.widen(x.dtype.narrow(p))).all() for p in affine):
            return None
        return Norm(self._x.name, self._axes, epsilon + self._guard, centred, *affine)

    def _value_of(self, node: AnyNode) -> _Value | None:
        known = (name in self._values or self._graph.is_constant(name) for name in node.operands)
        if not all(known) or not node.type.is_static:
            return None
        with np.errstate(all="ignore"):
            if isinstance(node.op, _SUMS):
                value = self._sum(node)
            elif _keeps_order(self._graph, node):
                value = self._reshaped(
                    self._values[node.operands[0]], self._shape(node), node.type.shape
                )
            elif isinstance(node.op, (*_ARITHMETIC, *_FLOORS, *_EXPONENTS, *_BY_CHANNEL)):
                value = self._arithmetic(node)
            else:
                return None
        finite = value and all(np.isfinite(c).all() for c in value.polynomial.terms.values())
        return value if finite else None

    def _shape(self, node: AnyNode, position: int = 0) -> Shape:
        return self._graph[node.operands[position]].type.shape

    def _sum(self, node: AnyNode) -> _Value | None:
        operand, x = self._values[node.operands[0]], self._x.type
        alike = self._shape(node) == x.shape and _summed_axes(self._graph, node) == self._axes
        if not (alike and operand.aligned and (mean := operand.polynomial.mean(self._axes))):
            return None
        count = x.size // self._statistic.size if isinstance(node.op, ops.ReduceSum) else 1
        return self._reshaped(
            _Value(mean * Polynomial.term(count)), self._statistic.shape, node.type.shape
        )

    def _reshaped(self, value: _Value, old: Shape, shape: Shape) -> _Value | None:
        rank = self._x.type.rank
        if padded(old, rank) == padded(shape, rank):
            return value
        is_statistic = padded(old, rank) == self._statistic.shape or not value.aligned
        if not (is_statistic and value.polynomial.is_uniform):
            return None
        return _Value(value.polynomial, padded(shape, rank) == self._statistic.shape)

    def _arithmetic(self, node: AnyNode) -> _Value | None:
        operands = [self._operand(node, position) for position in range(len(node.operands))]
        values = list(filter(None, operands))
        if len(values) < len(operands):
            return None
        shape = node.type.shape
        varying = [p for p, name in enumerate(node.operands) if name in self._values]
        if aligned := all(value.aligned for value in values):
            fits = stretches_to(shape, self._x.type.shape)
        else:  # The operands must be scalars, or statistics that were all reshaped the same way.
            fits = all(self._shape(node, p) == shape and not values[p].aligned for p in varying)
            fits = fits and all(value.polynomial.is_uniform for value in values)
        result = self._applied(node, [value.polynomial for value in values]) if fits else None
        return _Value(result, aligned) if result else None

    def _operand(self, node: AnyNode, position: int) -> _Value | None:
        name = node.operands[position]
        shape = given = self._shape(node, position)
        if isinstance(node.op, _BY_CHANNEL) and position:
            shape = along(channel_axis(node.type), math.prod(given), node.type.rank)
        if name in self._values:
            return self._reshaped(self._values[name], given, shape)
        if not math.prod(shape):
            return None
        numbers = self._graph.constant(name).values.reshape(padded(shape, self._x.type.rank))
        numbers = _compacted(numbers)
        self._largest_constant = max(self._largest_constant, numbers.size)
        return _Value(Polynomial.term(numbers))

    def _applied(self, node: AnyNode, operands: list[Polynomial]) -> Polynomial | None:
        """Apply the node's operator to polynomials. Return None if the result is not one."""
        match node.op, operands:
            case ops.Add(), [a, b]:
                return self._guarded(a, b) or self._guarded(b, a) or a + b
            case ops.BroadcastTo(), [a]:
                return a
            case ops.Abs(), [a]:
                users = self._graph.users(node.name)
                return a if all(_is_square(self._graph, user) for user in users) else None
            case ops.Sub(), [a, b]:
                return a - b
            case ops.Mul(), [a, b]:
                return a * b
            case ops.Div(), [a, b]:
                return a * inverse if (inverse := b.reciprocal()) else None
            case ops.Neg(), [a]:
                return -a
            case ops.Pow(), [a, b]:
                return None if b.number is None else self._power(a, b.number)
            case ops.Relu(), [a]:
                return self._floored(a, Polynomial.term(0))
            case ops.Clip(min=low, max=high), [a] if low is not None and (
                high is None or high > 1e38
            ):
                return self._floored(a, Polynomial.term(low))
            case ops.Maximum(), [a, b]:
                return self._floored(a, b) or self._floored(b, a)
            case ops.InstanceNorm(), _:
                return self._instance_norm(node, operands)
            case ops.BatchNorm(epsilon=epsilon), [x, scale, offset, mean, variance]:
                inverse = self._power(variance + Polynomial.term(epsilon), -0.5)
                return (x - mean) * inverse * scale + offset if inverse else None
        return self._power(operands[0], _EXPONENTS.get(type(node.op), math.nan))

    def _instance_norm(self, node: AnyNode, operands: list[Polynomial]) -> Polynomial | None:
        is_ours = node.operands[0] == self._x.name and _summed_axes(self._graph, node) == self._axes
        if not (is_ours and self._accepts_deviation(node.op.epsilon, node.op.centred)):
            return None
        y = standardized(node.op.centred)
        y = y * operands[1] if node.input_name(1) else y
        return y + operands[-1] if node.input_name(2) else y

    def _floored(self, value: Polynomial, floor: Polynomial) -> Polynomial | None:
        """Return `max(value, floor)` as a polynomial, if the floor is as tiny as an epsilon."""
        if not value.as_variance():
            return self._guarded(value, floor)
        is_guard = floor.number is not None and 0 <= floor.number <= _LARGEST_GUARD**2
        return value + floor if is_guard else None

    def _guarded(self, value: Polynomial, guard: Polynomial) -> Polynomial | None:
        """Return `value` if it is a deviation and `guard` is tiny, and count that as epsilon."""
        factor, length = value.as_deviation(), guard.number
        if not (factor and length is not None and 0 <= length <= _LARGEST_GUARD):
            return None
        self._guard = (length / factor) ** 2
        return value

    def _accepts_deviation(self, epsilon: float, centred: bool) -> bool:
        """Record the first deviation that the walk meets, and return whether this one equals it."""
        self._deviation = self._deviation or (epsilon, centred)
        return self._deviation == (epsilon, centred)

    def _power(self, base: Polynomial, exponent: float) -> Polynomial | None:
        if exponent in (2, -1):
            return base * base if exponent == 2 else base.reciprocal()
        variance = base.as_variance() if abs(exponent) == 0.5 else None
        if not (variance and self._accepts_deviation(variance.epsilon, variance.centred)):
            return None
        return Polynomial.term(variance.factor**exponent, deviation=round(2 * exponent))


def _compacted(numbers: Array) -> Array:
    """Shrink each axis along which the array is constant to size 1. A single number gets rank 0."""
    for axis in range(numbers.ndim):
        first = numbers.take([0], axis)
        numbers = first if (numbers == first).all() else numbers
    return numbers.reshape(()) if numbers.size == 1 else numbers
