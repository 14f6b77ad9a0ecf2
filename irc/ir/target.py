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
    """What the NPU makes of a node, given dense operands in its own memory."""

    microseconds: float = math.inf
    refusal: str | None = None  # why it cannot run the node
    host_inputs: tuple[int, ...] = ()  # the positions of the inputs that only the host can pack


class Target(ABC):
    """The chip under one driver, in the modes that the user and the board's profile allow."""

    has_pooling_unit: bool

    @abstractmethod
    def assess(
        self, graph: Graph, node: AnyNode, *, narrowed: bool = False, finite: bool = True
    ) -> Assessment:
        """With `narrowed`, float32 counts as what the precision will make of it.

        Unless `finite`, the operands may hold infinities, which some routes would spread.
        """

    @abstractmethod
    def allows(self, mode: str) -> bool:
        """Whether tasks may use the hardware mode of this name."""

    @abstractmethod
    def host_us(self, graph: Graph, node: AnyNode) -> float:
        """The estimated time of the node on the host."""

    @abstractmethod
    def transfer_us(self, type: TensorType) -> float:
        """The estimated time to take a value from the host to the NPU, or back."""

    def supports(self, graph: Graph, node: AnyNode) -> bool:
        return self.assess(graph, node, narrowed=True).refusal is None

    def estimate(self, op: Op, *operands: TensorType | Const | None) -> float:
        """The time of a node that is in no graph yet; infinite if the NPU cannot run it."""
        graph = question(op, *operands)
        return self.assess(graph, graph["result"], narrowed=True).microseconds


def question(op: Op, *operands: TensorType | Const | None) -> Graph:
    """A graph of one operator, whose output is named "result"."""
    graph = Graph("question")
    sources = (Data(type=x) if isinstance(x, TensorType) else x for x in operands)
    names = [graph.add(str(i), x).name if x else None for i, x in enumerate(sources)]
    graph.set_outputs([graph.add("result", op, names).name])
    return graph
