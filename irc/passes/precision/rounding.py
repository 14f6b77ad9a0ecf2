"""A graph run twice side by side: in float32, and rounded as the NPU would round it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from irc.data.arrays import relative_error
from irc.diagnostics import IrcError
from irc.ir.facts import Float32
from irc.ir.graph import AnyNode, Graph
from irc.ir.steps import Stepper
from irc.ops import BatchNorm
from irc.ops.npu.state import Memory, Stateful
from irc.ops.traits import Product
from irc.options import Precision
from irc.passes.precision.producers import joins_a_layer, unrounded
from irc.tensor import Array, DType, Tensor

_TF32_DROPS = 13  # bits


@dataclass(frozen=True)
class Rounding:
    """Nodes round to `precision`, but for the `wide` ones. Those that the host will run or the
    NPU fuse are rounded too, so the errors lean to the high side."""

    graph: Graph
    wide: Mapping[str, Float32]
    precision: Precision

    def errors(self, samples: Iterable[Mapping[str, Array]]) -> dict[str, float]:
        """Each value's worst relative error.

        That of integers is the share that differ, since a few near ties always will; but before
        any layer, none may.
        """
        errors: dict[str, float] = {}
        exact = unrounded(self.graph)
        for inputs in samples:
            for node, got, expected in self._side_by_side(inputs):
                if node.type.dtype.is_float:
                    error = relative_error(got, expected)
                else:
                    error = float(np.mean(got != expected)) if got.size else 0.0
                    error = float(error > 0) if exact.issuperset(node.operands) else error
                errors[node.name] = max(error, errors.get(node.name, 0.0))
        return errors

    def _side_by_side(self, inputs: Mapping[str, Array]) -> Iterator[tuple[AnyNode, Array, Array]]:
        memory = Memory()
        for values in Stepper(self.graph).steps(inputs):
            yield from self._one_step(values, memory)
            memory.end_step()

    def _one_step(
        self, values: Iterable[tuple[AnyNode, Tensor]], memory: Memory
    ) -> Iterator[tuple[AnyNode, Array, Array]]:
        live: dict[str | None, Tensor] = {}
        uses_left = Counter(name for node in self.graph for name in node.operands)
        for node, expected in values:
            got = expected
            if isinstance(node.op, Stateful):
                got = memory.evaluate(node.op, [live.get(name) for name in node.inputs])
                yield node, got.values, expected.values
            elif node.operands and not self.graph.is_constant(node.name):
                try:
                    got = self._rounded(node, [live.get(name) for name in node.inputs])
                except IrcError:  # a rounded index left its table, which its own error shows
                    got = expected
                yield node, got.values, expected.values
            live[node.name] = got
            for name in node.operands:
                uses_left[name] -= 1
                if not uses_left[name]:
                    del live[name]

    def _rounded(self, node: AnyNode, operands: list[Tensor | None]) -> Tensor:
        facts = self.wide.get(node.name)
        precision = Precision.TF32 if facts else self.precision
        is_half = precision is Precision.FLOAT16
        if isinstance(node.op, Product):  # a bias is float32
            count = 0 if facts and facts.exact else 2
        elif is_half and not joins_a_layer(self.graph, node):
            count = 1 if isinstance(node.op, BatchNorm) else len(operands)
        else:
            count = 0
        operands[:count] = [x and _narrowed(x, precision) for x in operands[:count]]
        result: Tensor = node.op.evaluate(operands)
        is_fused = any(joins_a_layer(self.graph, user) for user in self.graph.users(node.name))
        return _narrowed(result, precision) if is_half and not is_fused else result


def _narrowed(x: Tensor, precision: Precision) -> Tensor:
    if x.type.dtype is not DType.FLOAT32:
        return x
    if precision is not Precision.TF32:
        return Tensor(x.type, DType(str(precision)).narrow(x.array).astype(np.float32))
    bits = np.array(x.array).view(np.uint32) + np.uint32(1 << _TF32_DROPS - 1)
    return Tensor(x.type, np.asarray(bits >> _TF32_DROPS << _TF32_DROPS).view(np.float32))
