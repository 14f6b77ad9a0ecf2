"""The interface of a stepped graph, and a numpy reference that runs it over many steps."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from irc.ir.evaluate import trace
from irc.ir.graph import AnyNode, Graph
from irc.ops import npu
from irc.ops.npu.host import CheckFinite
from irc.ops.npu.state import Memory
from irc.stepping.sequencer import Arrays, Sequencer, Turn
from irc.stepping.timing import Stepping
from irc.tensor import DType, Tensor, TensorType


def clock_of(graph: Graph) -> str | None:
    return next((node.operands[-1] for node in graph if isinstance(node.op, npu.Clocked)), None)


def stepping_of(graph: Graph) -> Stepping | None:
    """Return how the graph is stepped, or None if it is not a step.

    A step that was parsed from a dump has lost its tracks, so each push simply runs it once.
    """
    clock = clock_of(graph)
    return graph.stepping or (Stepping(clock=clock, states=_states(graph)) if clock else None)


def _states(graph: Graph) -> dict[str, TensorType]:
    """Return the type of each of the user's states, inferred from the operators that hold them."""
    states = {}
    for node in graph:
        if isinstance(op := node.op, npu.Stateful) and op.holds:
            shape, dtype = node.type.shape, node.type.dtype
            if isinstance(op, npu.Ring):
                shape = (*shape[: op.axis], op.keep, *shape[op.axis + 1 :])
                if sorted(op.order) == list(range(len(shape))):
                    shape = tuple(shape[op.order.index(axis)] for axis in range(len(shape)))
            is_real = dtype.is_float or op.scale != 1
            states[op.holds] = TensorType(DType.FLOAT32 if is_real else dtype, shape)
    return states


def interface(graph: Graph) -> tuple[dict[str, TensorType], dict[str, TensorType]]:
    """The inputs and the outputs that a user sees, which are not the clock, state or a check."""
    clock = (stepping_of(graph) or Stepping()).clock
    inputs = {name: type for name, type in graph.inputs.items() if name != clock}
    outputs = {
        n: type
        for n, type in graph.outputs.items()
        if not isinstance(graph[n].op, npu.Carry | CheckFinite)
    }
    return inputs, outputs


class Stepper:
    """Runs a stepped graph with numpy, as the reference for a feed.

    If the graph has tracks, each call takes a whole sequence and starts from fresh state. Otherwise
    each call runs the next step. A graph that is not stepped is simply evaluated.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self.stepping = graph, stepping_of(graph) or Stepping()
        self._start()
        self.inputs = self._sequencer.types

    def trace(self, inputs: Mapping[str, Any]) -> Iterator[tuple[AnyNode, Tensor]]:
        """Yield each node with its value, for one step after another."""
        return chain.from_iterable(self.steps(inputs))

    def steps(self, inputs: Mapping[str, Any]) -> Iterator[Iterator[tuple[AnyNode, Tensor]]]:
        return (trace(self._graph, turn.inputs, self._memory) for turn in self._turns(inputs))

    def evaluate(self, inputs: Mapping[str, Any]) -> Arrays:
        def run(turn: Turn) -> Arrays:
            values = trace(self._graph, turn.inputs, self._memory)
            return {node.name: x.array.copy() for node, x in values if node.name in outputs}

        turns, outputs = self._turns(inputs), interface(self._graph)[1]
        return self._sequencer.results(turns, run)

    def _start(self) -> None:
        self._sequencer, self._memory = Sequencer(self.stepping, *interface(self._graph)), Memory()

    def _turns(self, inputs: Mapping[str, Any]) -> Iterator[Turn]:
        if self.stepping.tracks:
            self._start()
        return chain(
            self._sequencer.push(self._sequencer.checked(inputs)), self._sequencer.finish()
        )
