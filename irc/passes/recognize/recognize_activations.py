"""recognize-activations: an activation that was exported in parts becomes one operator.

Exporters order and group the arithmetic in many ways, so it is compared as polynomials.
"""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass

import numpy as np
from numpy.polynomial import polynomial

from irc import ops
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops.base import Floats, Op
from irc.ops.npu.epilogue import ceiling_of
from irc.passes.rewrite import Pass, Rewriter, rewriting, rule
from irc.tensor import Array, DType

_DEPTH = 6  # how many operators deep the matching looks around a gate
_ROOT_2_OVER_PI = math.sqrt(2 / math.pi)


@dataclass(frozen=True)
class _Gated:
    """A pattern: `activation(x) = x * factor * (offset + gate(p(x)))`, for a polynomial p."""

    activation: Op
    gate: Op
    coefficients: Floats = (0, 1)
    offset: float = 0
    factor: float = 1


_GATED = (
    _Gated(ops.SiLU(), ops.Sigmoid()),
    _Gated(ops.HardSwish(), ops.HardSigmoid()),
    _Gated(ops.HardSwish(), ops.Relu6(), (3, 1), factor=1 / 6),
    _Gated(ops.Gelu(), ops.Erf(), (0, math.sqrt(0.5)), offset=1, factor=0.5),
    _Gated(
        ops.Gelu(approximate="tanh"),
        ops.Tanh(),
        (0, _ROOT_2_OVER_PI, 0, 0.044715 * _ROOT_2_OVER_PI),
        offset=1,
        factor=0.5,
    ),
)


@rule(on=ops.Clip)
def rectifier(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    op = {6: ops.Relu6(), math.inf: ops.Relu()}.get(ceiling_of(node.op) or 0)
    return rw.add(op, rw.input(node)) if op else None


@rule(on=(ops.Mul, ops.Div))
def gated(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Replace `x * gate(...)` with the activation in `_GATED` whose constants it matches."""
    *_, (outer, product) = _scalings(rw, node)
    if not (node.type.dtype.is_float and isinstance(product.op, ops.Mul)):
        return None
    for position in (0, 1):
        *_, (inner, term) = _scalings(rw, rw.input(product, position))
        offset, gate = _with_number(rw, term, ops.Add) or (0, term)
        for form in (form for form in _GATED if _same_function(gate.op, form.gate)):
            for own, x in _scalings(rw, rw.input(product, 1 - position)):
                found = [outer * inner * own, offset, *_polynomial(rw, rw.input(gate), x)]
                if _agree(node, x, found, [form.factor, form.offset, *form.coefficients]):
                    rw.absorb_back_to(x)
                    return rw.add(form.activation, x)
    return None


@rule(on=(ops.Mul, ops.Div))
def hard_sigmoid(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Replace `relu6(x + 3) / 6` with HardSigmoid."""
    *_, (factor, gate) = _scalings(rw, node)
    if not (node.type.dtype.is_float and isinstance(gate.op, ops.Relu6)):
        return None
    offset, x = _with_number(rw, rw.input(gate), ops.Add) or (0, gate)
    if not _agree(node, x, [factor, offset], [1 / 6, 3]):
        return None
    rw.absorb_back_to(x)
    return rw.add(ops.HardSigmoid(), x)


def _same_function(op: Op, other: Op) -> bool:
    """Whether two operators are equal, allowing for the rounding of their attributes to float32."""
    return type(op) is type(other) and np.allclose(astuple(op), astuple(other))


def _agree(node: AnyNode, x: AnyNode, found: list[float], wanted: list[float]) -> bool:
    """Whether x has the node's shape, and the constants `found` match `wanted` within rounding."""
    exact = node.type.dtype in (DType.FLOAT32, DType.FLOAT64)
    comparable = len(found) == len(wanted) and x.type.shape == node.type.shape
    return comparable and np.allclose(found, wanted, rtol=1e-4 if exact else 2e-3, atol=0)


def _number(rw: Rewriter, node: AnyNode) -> float | None:
    if not (rw.is_constant(node) and node.type.is_static and node.type.size == 1):
        return None
    stored = (
        node.op.stored if isinstance(node.op, ops.Const) else rw.graph.constant(node.name).array
    )
    return float(node.type.dtype.widen(stored).item())


def _with_number(rw: Rewriter, node: AnyNode, kind: type[Op]) -> tuple[float, AnyNode] | None:
    """If the node is a `kind` operator with a non-zero scalar, return it and the other operand."""
    if isinstance(node.op, kind):
        for position in (1,) if kind is ops.Div else (1, 0):
            if number := _number(rw, rw.input(node, position)):
                return number, rw.input(node, 1 - position)
    return None


def _scalings(rw: Rewriter, node: AnyNode) -> Iterator[tuple[float, AnyNode]]:
    """Yield each (factor, value) whose product is the node, starting with (1, node)."""
    factor = 1.0
    for _ in range(_DEPTH):
        yield factor, node
        if step := _with_number(rw, node, ops.Mul):
            factor, node = factor * step[0], step[1]
        elif step := _with_number(rw, node, ops.Div):
            factor, node = factor / step[0], step[1]
        else:
            return


def _polynomial(rw: Rewriter, node: AnyNode, x: AnyNode, depth: int = _DEPTH) -> Array:
    """Return the node's coefficients as a polynomial in x, lowest first, or else NaN."""
    if node.name == x.name:
        return np.array([0.0, 1.0])
    if (number := _number(rw, node)) is not None:
        return np.array([number])
    if depth and isinstance(node.op, ops.Add | ops.Mul | ops.Div | ops.Pow | ops.Square):
        a, b = (_polynomial(rw, rw.input(node, position), x, depth - 1) for position in (0, -1))
        if isinstance(node.op, ops.Add):
            return np.asarray(polynomial.polyadd(a, b))
        if isinstance(node.op, ops.Mul | ops.Square):
            return np.convolve(a, b)
        if isinstance(node.op, ops.Div) and len(b) == 1 and b[0]:
            return np.asarray(a / b[0])
        if isinstance(node.op, ops.Pow) and b.tolist() in ([2], [3]):
            return np.asarray(polynomial.polypow(a, int(b[0])))
    return np.array([np.nan])


recognize_activations = Pass(
    "recognize-activations",
    "Fuse each decomposed SiLU, HardSwish, HardSigmoid, Gelu or Relu6 into one operator.",
    rewriting(rectifier, gated, hard_sigmoid),
    Accuracy.ROUNDING,
)
