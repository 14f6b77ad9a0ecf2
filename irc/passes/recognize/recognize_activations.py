"""recognize-activations: an activation that was exported in parts becomes one operator.

Exporters order and group the arithmetic in many ways, so the parts are not matched but evaluated.
`0.5 * x * (1 + erf(x / 1.414))` is arithmetic with numbers around one gate, and depends on x alone.
Its values at some 150 points are those of Gelu, so it becomes `Gelu(x)`.
"""

import math

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops.npu.epilogue import ceiling_of
from irc.passes.rewrite import Pass, Rewriter, rewriting, rule
from irc.tensor import Array, DType

_ACTIVATIONS = (
    ops.SiLU(),
    ops.HardSwish(),
    ops.HardSigmoid(),
    ops.Gelu(),
    ops.Gelu(approximate="tanh"),
)
_GATES = (ops.Sigmoid, ops.HardSigmoid, ops.Relu6, ops.Erf, ops.Tanh)
_PARTS = (*_GATES, ops.Add, ops.Mul, ops.Div, ops.Pow, ops.Square)
_DEPTH = 12  # The longest path through any activation's parts has fewer operators than this.
_MAGNITUDES = np.concatenate([np.linspace(0.01, 7, 64), np.geomspace(10, 1e12, 12)])
_POINTS = np.concatenate([-_MAGNITUDES, _MAGNITUDES])
_ALLOWANCE = np.exp(-abs(_POINTS).clip(max=20))  # It fades, so that a tail of 0 must stay 0.


@rule(on=ops.Clip)
def rectifier(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    op = {6: ops.Relu6(), math.inf: ops.Relu()}.get(ceiling_of(node.op) or 0)
    return rw.add(op, rw.input(node)) if op else None


@rule(on=(ops.Mul, ops.Div))
def gated(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Replace the arithmetic around a gate with the activation that has the same values."""
    # The tolerance allows for the rounding of the parts' constants to their dtype.
    tolerance = 1e-4 if node.type.dtype in (DType.FLOAT32, DType.FLOAT64) else 2e-3
    for x in _arguments(rw, node) if node.type.dtype.is_float else ():
        with np.errstate(all="ignore"):
            values = _sampled(rw, node, {x.name: _POINTS}, _DEPTH)
            errors = {op: _error(values, op.apply(_POINTS)) for op in _ACTIVATIONS}
        closest = min(errors, key=errors.__getitem__)
        if errors[closest] <= tolerance and x.type.shape == node.type.shape:
            rw.absorb_back_to(x)
            return rw.add(closest, x)
    return None


def _arguments(rw: Rewriter, node: AnyNode) -> list[AnyNode]:
    """Return the values that the node may be an activation of: a path back from its gate."""
    level = set(node.operands)
    for _ in range(_DEPTH // 2):
        parts = [x for name in sorted(level) if isinstance((x := rw.graph[name]).op, _PARTS)]
        if gate := next((x for x in parts if isinstance(x.op, _GATES)), None):
            path = [rw.input(gate)]
            while isinstance(path[-1].op, _PARTS) and len(path) < _DEPTH // 2:
                path.append(min(filter(None, rw.inputs(path[-1])), key=rw.is_constant))
            return path
        level = {name for x in parts for name in x.operands}
    return []


def _sampled(rw: Rewriter, node: AnyNode, known: dict[str, Array], depth: int) -> Array:
    """Evaluate the node from the `known` values and from numbers. Any other operand gives NaN."""
    if node.name not in known:
        if rw.is_constant(node) and node.type.is_static and node.type.size == 1:
            known[node.name] = rw.values(node).ravel().astype(np.float64)
        elif depth and isinstance(node.op, _PARTS):
            operands = (_sampled(rw, rw.graph[name], known, depth - 1) for name in node.operands)
            known[node.name] = node.op.apply(*operands)
    return known.get(node.name, np.array(np.nan))


def _error(values: Array, expected: Array) -> float:
    """The greatest relative difference, with an allowance for where an activation crosses 0."""
    return float(np.max(abs(values - expected) / (abs(expected) + _ALLOWANCE)))


recognize_activations = Pass(
    "recognize-activations",
    "Fuse each decomposed SiLU, HardSwish, HardSigmoid, Gelu or Relu6 into one operator.",
    rewriting(rectifier, gated),
    Accuracy.ROUNDING,
)
