"""A model of the chip's rounding, for a graph that has not been lowered yet.

A node in float16 rounds its operands and its result. A convolution or a matrix product sums in
float32, and arithmetic that will be folded into its weights is not rounded separately. Nodes that
will be fused, or will run on the host, are rounded too.
"""

from collections.abc import Container, Sequence

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode, Graph
from irc.ops.norms import Normalization, Standardization
from irc.ops.npu.state import Stateful
from irc.ops.quantization import Quantization
from irc.ops.traits import Averaging, Product, is_move
from irc.options import Precision
from irc.passes.analysis.ranges import Ranges
from irc.passes.precision.masks import saturating_readers
from irc.passes.precision.producers import can_be_promoted, folded_into_layers
from irc.tensor import FLOAT16_LEAST_NORMAL, Array, DType, Tensor

_MANTISSA_BITS = {Precision.FLOAT16: 10, Precision.TF32: 10, Precision.BFLOAT16: 7}
_EXPONENT_MASK = np.uint32(0x7F80_0000)
_MASKED = -16_000
_CHUNK = 1 << 16  # This many elements stay in the processor's cache through five numpy calls.
# The DPU's table has fixed steps. Each entry is (power, step): the operator's result is the table's
# value raised to that power.
_TABLES = {ops.Sigmoid: (1, 2.0**-15), ops.Softmax: (2, 2.0**-15), ops.Exp: (4, 2.0**-11)}
# These operators round in each of several sweeps, and lose this many more bits on the simulator.
_LOST_BITS = {Standardization: 1, Averaging: 1, ops.Exp: 3}
_GATED = (ops.SiLU, ops.Gelu, ops.Mish)  # Each of these is x times the table's value.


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


class Rounding:
    """Models how each node rounds under a floating-point precision, given its `float32` fact."""

    def __init__(self, graph: Graph, precision: Precision) -> None:
        self.graph, self._precision = graph, precision
        self._folded = folded_into_layers(graph)
        self._unstored = {x for name in self._folded for x in graph[name].operands}
        self._saturated = saturating_readers(Ranges(graph))
        # For each node that loses anything, this is the precision that it computes in.
        self.lossy = {node.name: found for node in graph if (found := self._precision_of(node))}

    def _precision_of(self, node: AnyNode) -> Precision | None:
        if not can_be_promoted(self.graph, node) or isinstance(node.op, Quantization | Stateful):
            return None
        if isinstance(node.op, Product) and node.facts.float32:
            return None if node.facts.float32.exact else Precision.TF32
        if isinstance(node.op, Product):
            return self._precision
        is_half = self._precision is Precision.FLOAT16 and not node.facts.float32
        return Precision.FLOAT16 if is_half else None

    def narrowed_operands(self, node: AnyNode) -> list[str]:
        """Return the operands that a lossy node rounds.

        A bias is not among them, since it is added in float32. Nor is the constant bound of a
        maximum or a minimum, which may safely overflow to infinity.
        """
        if node.name in self._folded:
            return []
        if isinstance(node.op, Product | Normalization):
            return node.operands[: 1 if isinstance(node.op, ops.BatchNorm) else 2]
        if isinstance(node.op, ops.Maximum | ops.Minimum):
            return [name for name in node.operands if not self.graph.is_constant(name)]
        return node.operands

    def evaluate(
        self, node: AnyNode, operands: Sequence[Tensor | None], active: Container[str]
    ) -> Tensor:
        """Compute a lossy node as the chip would. Only the nodes in `active` round in this run."""
        precision, narrowed = self.lossy[node.name], self.narrowed_operands(node)
        keeps_masks = node.name in self._saturated or isinstance(node.op, ops.Softmax)
        given = [
            _rounded(x, precision, keeps_masks)
            if x and name in narrowed and not (name in active and self._stores_float16(name))
            else x
            for name, x in zip(node.inputs, operands, strict=True)
        ]
        result: Tensor = node.op.evaluate(given)
        if not self._stores_float16(node.name) or is_move(node.op) or isinstance(node.op, ops.Relu):
            return result
        lost = next((bits for kind, bits in _LOST_BITS.items() if isinstance(node.op, kind)), 0)
        return _rounded(_through_table(node, given[0], result), precision, keeps_masks, lost)

    def _stores_float16(self, name: str) -> bool:
        return self.lossy.get(name) is Precision.FLOAT16 and name not in self._unstored


def _rounded(x: Tensor, precision: Precision, keeps_masks: bool, lost_bits: int = 0) -> Tensor:
    """Round a float32 tensor. With `keeps_masks`, masked scores are left unrounded.

    The scores vanish in a clamped mask in float16, but they did so in the original mask in float32
    too, so that must not count as an error.
    """
    if x.type.dtype is not DType.FLOAT32:
        return x
    values = rounded(x.array, precision, lost_bits)
    return Tensor(x.type, np.where(x.array < _MASKED, x.array, values) if keeps_masks else values)


def _through_table(node: AnyNode, x: Tensor | None, y: Tensor) -> Tensor:
    """Round the result y to the steps of the DPU's table. `Sigmoid(-9)` is only four steps."""
    if y.type.dtype is not DType.FLOAT32:
        return y
    if isinstance(node.op, _GATED) and x:
        step = np.maximum(np.abs(x.array), FLOAT16_LEAST_NORMAL) * _TABLES[ops.Sigmoid][1]
        return Tensor(y.type, np.asarray(np.rint(y.array / step) * step))
    if type(node.op) not in _TABLES:
        return y
    power, unit = _TABLES[type(node.op)]
    return Tensor(y.type, np.asarray((np.rint(y.array ** (1 / power) / unit) * unit) ** power))
