"""The one interface through which passes ask about the chip. The code generator implements it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from irc.ir.graph import AnyNode, Graph
from irc.ops.base import Op
from irc.ops.sources import Const, Data
from irc.tensor import TensorType


@dataclass(frozen=True)
class Assessment:
    """The target's verdict on one node, assuming that its operands are dense and in NPU memory."""

    microseconds: float = math.inf
    refusal: str | None = None  # the reason, if the NPU cannot run the node
    host_inputs: tuple[int, ...] = ()  # the positions of the inputs that only the host can pack


class Target(ABC):
    """The chip under one driver, limited to the modes that the options and board profile allow."""

    has_pooling_unit: bool

    @abstractmethod
    def assess(
        self, graph: Graph, node: AnyNode, *, narrowed: bool = False, finite: bool = True
    ) -> Assessment:
        """Return whether the NPU can run `node`, and its estimated time.

        With `narrowed`, float32 values are assumed to get the dtypes that choose-precision would
        give them. Without `finite`, the operands may hold infinities, which rules out routes that
        would spread them to other elements.
        """

    @abstractmethod
    def stores_partial_sums(self, graph: Graph, node: AnyNode) -> bool:
        """Whether a product is summed by several tasks, each of which stores the sums so far."""

    @abstractmethod
    def allows(self, mode: str) -> bool:
        """Whether tasks may use the hardware mode of this name."""

    @abstractmethod
    def host_us(self, graph: Graph, node: AnyNode) -> float:
        """The estimated time of the node on the host."""

    @abstractmethod
    def transfer_us(self, type: TensorType) -> float:
        """The estimated time to transfer a value from the host to the NPU, or back."""

    def supports(self, graph: Graph, node: AnyNode) -> bool:
        return self.assess(graph, node, narrowed=True).refusal is None

    def estimate(self, op: Op, *operands: TensorType | Const | None) -> float:
        """Estimate the NPU's time for `op` on these operands. It is infinite if `op` cannot run."""
        graph = question(op, *operands)
        return self.assess(graph, graph["result"], narrowed=True).microseconds


def question(op: Op, *operands: TensorType | Const | None) -> Graph:
    """Build a graph that applies just `op` to these operands. Its output is named "result"."""
    graph = Graph("question")
    sources = (Data(type=x) if isinstance(x, TensorType) else x for x in operands)
    names = [graph.add(str(i), x).name if x else None for i, x in enumerate(sources)]
    graph.set_outputs([graph.add("result", op, names).name])
    return graph
