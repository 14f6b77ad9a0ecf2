"""A model of the chip's rounding, for a graph that has not been lowered yet.

The model gives a `Loss` for each node that rounds anything. In floating point those come from
`float_losses`, and in int8 from `Choice.losses`.

A node in float16 rounds its operands and its result. A convolution or a matrix product sums in
float32, and arithmetic that will be folded into its weights is not rounded separately. Nodes that
will be fused, or will run on the host, are rounded too.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode, Graph
from irc.ops.base import Op
from irc.ops.norms import Normalization, Standardization
from irc.ops.npu.state import Stateful
from irc.ops.quantization import Quantization
from irc.ops.traits import Averaging, Product, is_move
from irc.options import Precision
from irc.passes.precision.masks import saturating_readers
from irc.passes.precision.producers import can_be_promoted, folded_into_layers
from irc.tensor import FLOAT16_LEAST_NORMAL, Array, DType, Tensor

Grid: TypeAlias = Callable[[Tensor], Tensor]  # It rounds to the numbers that a format can hold.
Operands: TypeAlias = list[Tensor | None]

_MANTISSA_BITS = {Precision.FLOAT16: 10, Precision.TF32: 10, Precision.BFLOAT16: 7}
_EXPONENT_MASK = np.uint32(0x7F80_0000)
_MASKED = -16_000
_CHUNK = 1 << 16  # This many elements stay in the processor's cache through five numpy calls.
# The DPU's table has fixed steps. Each entry is (power, step): the operator's result is the table's
# value raised to that power.
_TABLES = {ops.Sigmoid: (1, 2.0**-15), ops.Softmax: (2, 2.0**-15), ops.Exp: (4, 2.0**-11)}
# These operators round in each of several sweeps, and lose this many more bits on the simulator.
_LOST_BITS = {Standardization: 1, Averaging: 1, ops.Exp: 3}
# A norm resolves no smaller variance. Its root, 0.00009, is near the least normal float16.
LEAST_VARIANCE = 2.0**-27
_LEAST_RADICAND = 2.0**-15  # Below this, the NPU's square root is a straight line to 0.
_GATED = (ops.SiLU, ops.Gelu, ops.Mish)  # Each of these is x times the table's value.


class Loss(NamedTuple):
    """How the chip computes one node."""

    precision: Precision
    reads: Mapping[str, Grid]  # These operands are rounded first.
    compute: Callable[[Operands], Tensor]
    writes: Grid | None = None  # The result of `compute` is on this grid.

    def evaluate(self, node: AnyNode, operands: Operands, model: "Model") -> Tensor:
        """Compute the node. An operand that its producer in `model` has rounded needs no more."""
        grids = {x: y for x, y in self.reads.items() if x not in model or model[x].writes != y}
        named = zip(node.inputs, operands, strict=True)
        return self.compute([grids[name](x) if x and name in grids else x for name, x in named])


Model: TypeAlias = dict[str, Loss]  # A node that is absent is computed exactly.


def rounded(x: Array, precision: Precision, lost_bits: int = 0) -> Array:
    """Round float32 values to the mantissa of `precision`, and for float16 to its subnormals too.

    Adding a large number pushes the unwanted bits out, and subtracting it again leaves the rest.
    Overflow is not modelled, because the callers detect it from the values' ranges.
    """
    least = FLOAT16_LEAST_NORMAL if precision is Precision.FLOAT16 else 0
    result = np.array(x, order="K")
    flat = result.ravel("K")
    for start in range(0, flat.size, _CHUNK):
        part = flat[start : start + _CHUNK]
        large = (part.view(np.uint32) & _EXPONENT_MASK).view(np.float32).clip(least, 2.0**100)
        large *= 1.5 * 2 ** (23 - _MANTISSA_BITS[precision] + lost_bits)
        part += large
        part -= large
    return result


@dataclass(frozen=True)
class _FloatGrid:
    """Rounds a float32 tensor. With `keeps_masks`, masked scores are left unrounded.

    The scores vanish in a clamped mask in float16, but they did so in the original mask in float32
    too, so that must not count as an error.
    """

    precision: Precision
    keeps_masks: bool

    def __call__(self, x: Tensor, lost_bits: int = 0) -> Tensor:
        if x.type.dtype is not DType.FLOAT32:
            return x
        y = rounded(x.array, self.precision, lost_bits)
        return Tensor(x.type, np.where(x.array < _MASKED, x.array, y) if self.keeps_masks else y)


def float_losses(graph: Graph, precision: Precision) -> Model:
    """Model each node under a precision, given its `float32` fact. int8 stands for float16."""
    precision = Precision.FLOAT16 if precision is Precision.INT8 else precision
    folded, saturated = folded_into_layers(graph), saturating_readers(graph)
    unstored, model = {x for name in folded for x in graph[name].operands}, {}
    for node in graph:
        if own := _precision_of(graph, node, precision):
            grid = _FloatGrid(own, node.name in saturated or isinstance(node.op, ops.Softmax))
            reads = dict.fromkeys([] if node.name in folded else _narrowed(graph, node), grid)
            is_stored = own is Precision.FLOAT16 and node.name not in unstored
            compute = partial(_in_float16, node.op, grid) if is_stored else node.op.evaluate
            model[node.name] = Loss(own, reads, compute, grid if is_stored else None)
    return model


def _precision_of(graph: Graph, node: AnyNode, precision: Precision) -> Precision | None:
    """Return the precision that the node computes in, or None if it loses nothing."""
    if not can_be_promoted(graph, node) or isinstance(node.op, Quantization | Stateful):
        return None
    if node.facts.float32:
        is_tf32 = isinstance(node.op, Product) and not node.facts.float32.exact
        return Precision.TF32 if is_tf32 else None
    return precision if isinstance(node.op, Product) or precision is Precision.FLOAT16 else None


def _narrowed(graph: Graph, node: AnyNode) -> list[str]:
    """Return the operands that a node rounds.

    A bias is not among them, since it is added in float32. Nor is the constant bound of a maximum
    or a minimum, which may safely overflow to infinity.
    """
    if isinstance(node.op, Product | Normalization):
        return node.operands[: 1 if isinstance(node.op, ops.BatchNorm) else 2]
    is_bound = isinstance(node.op, ops.Maximum | ops.Minimum)
    return [name for name in node.operands if not (is_bound and graph.is_constant(name))]


def _in_float16(op: Op, grid: _FloatGrid, operands: Operands) -> Tensor:
    """Compute a result as the DPU stores it. Its table gives `Sigmoid(-9)` as only four steps."""
    if isinstance(op, Standardization):
        op = replace(op, epsilon=max(op.epsilon, LEAST_VARIANCE))
    x, y = operands[0], op.evaluate(operands)
    if is_move(op) or isinstance(op, ops.Relu) or y.type.dtype is not DType.FLOAT32:
        return y
    if isinstance(op, _GATED) and x:
        step = np.maximum(np.abs(x.array), FLOAT16_LEAST_NORMAL) * _TABLES[ops.Sigmoid][1]
        y = Tensor(y.type, np.asarray(np.rint(y.array / step) * step))
    elif x and _is_square_root(op, operands):
        y = Tensor(y.type, np.asarray(y.array * np.sqrt(np.clip(x.array / _LEAST_RADICAND, 0, 1))))
    elif type(op) in _TABLES:
        power, unit = _TABLES[type(op)]
        y = Tensor(y.type, np.asarray((np.rint(y.array ** (1 / power) / unit) * unit) ** power))
    return grid(y, next((bits for kind, bits in _LOST_BITS.items() if isinstance(op, kind)), 0))


def _is_square_root(op: Op, operands: Operands) -> bool:
    exponent = operands[1] if isinstance(op, ops.Pow) else None
    return isinstance(op, ops.Sqrt) or bool(exponent and (exponent.values == 0.5).all())
