"""Implements the `Target` that passes query, by trying the real lowering on each node."""

import math
from collections.abc import Hashable
from functools import cache

from irc.codegen import evidence
from irc.codegen.buffers import layout_of, scratch
from irc.codegen.context import Context
from irc.codegen.lowerings import lowered
from irc.codegen.routes import Declined, Lowered, best, choose
from irc.diagnostics import IrcError
from irc.ir.graph import AnyNode, Graph
from irc.ir.narrowing import narrowed as narrow
from irc.ir.target import Assessment, Target
from irc.npu.cost import TIMINGS, host_us
from irc.npu.tasks import Port
from irc.ops import npu
from irc.ops.base import Op
from irc.ops.sources import Const, Data
from irc.options import Driver, Options
from irc.program.kernels import kernel_us
from irc.tensor import DType, TensorType

# A node that exceeds a compiler limit gets this huge but finite time. It then stays on the NPU, and
# the code generator reports the error.
_PAST_LIMITS_US = 1e12


class Rk3588(Target):
    def __init__(self, options: Options) -> None:
        self._options = options
        self._answers: dict[Hashable, Assessment] = {}
        self.has_pooling_unit = options.target is Driver.RKNPU

    def assess(
        self, graph: Graph, node: AnyNode, *, narrowed: bool = False, finite: bool = True
    ) -> Assessment:
        narrowed = narrowed and not node.facts.float32
        if (types := _plain_inputs(graph, node)) is None:
            return self._by_excerpt(graph, node, narrowed, finite)
        # This cache key is quicker to build than an excerpt.
        question = node.op, types, narrowed, finite
        if (answer := self._answers.get(question)) is None:
            answer = self._answers[question] = self._by_excerpt(graph, node, narrowed, finite)
        return answer

    def _by_excerpt(self, graph: Graph, node: AnyNode, narrowed: bool, finite: bool) -> Assessment:
        excerpt = _Excerpt(graph, self._options if narrowed else None)
        name = excerpt.add(node)
        key = (finite, *((n.op, n.inputs) for n in excerpt.graph))
        if key not in self._answers:
            self._answers[key] = self._tried(excerpt.graph, excerpt.graph[name], finite)
        return self._answers[key]

    def _tried(self, graph: Graph, node: AnyNode, finite: bool) -> Assessment:
        try:
            found = self._lowered(graph, node, finite)
            time = 0 if found.routes is None else best(found.routes, self._options).microseconds
        except Declined as declined:
            return Assessment(math.inf, str(declined))
        except IrcError:
            return Assessment(_PAST_LIMITS_US)
        return Assessment(time, host_inputs=found.host_inputs)

    def _lowered(self, graph: Graph, node: AnyNode, finite: bool) -> Lowered:
        ctx = Context(graph, self._options, set() if finite else {n.name for n in graph})
        for x in graph:
            if x is not node and not graph.is_constant(x.name):
                ctx.run_on_npu(x, scratch(x.name, layout_of(x.type)), [])
        return lowered(ctx, node)

    def stores_partial_sums(self, graph: Graph, node: AnyNode) -> bool:
        if self.assess(graph, node).microseconds >= _PAST_LIMITS_US:
            return False
        excerpt = _Excerpt(graph, None)
        routes = self._lowered(excerpt.graph, excerpt.graph[excerpt.add(node)], True).routes
        chains = (chain for phase in choose(routes, self._options).phases for chain in phase)
        # Only the partial sums of a tile are kept in buffers that each core has a copy of.
        return any(task.refs[Port.OUTPUT].buffer.per_core for chain in chains for task in chain)

    def allows(self, mode: str) -> bool:
        return not evidence.forbids(mode, self._options)

    def host_us(self, graph: Graph, node: AnyNode) -> float:
        return kernel_us(node.op, graph.types(node.inputs), node.type)

    def transfer_us(self, type: TensorType) -> float:
        dtype = DType.FLOAT16 if self._options.computes_in_float16(type.dtype) else type.dtype
        nbytes = layout_of(type.with_dtype(dtype)).nbytes
        timing = TIMINGS[self._options.target]
        # A trip through the host is two transfers, which share the cost of stopping the NPU.
        return host_us(nbytes) + (timing.wake_us + timing.submit_us) / 2


def _plain_inputs(graph: Graph, node: AnyNode) -> Hashable | None:
    """Return a cheap cache key for the node's inputs, or None if their types are not enough.

    They are not enough if an input is a depth window or an integer constant.
    """
    found = []
    for name in node.operands:
        x, is_constant = graph[name], graph.is_constant(name)
        if isinstance(x.op, npu.DepthWindow) or (is_constant and not x.type.dtype.is_float):
            return None
        found.append((x.type, is_constant))
    return *found, *(name and node.inputs.index(name) for name in node.inputs)


class _Excerpt:
    """A graph of one node with generic names and weights, so that similar nodes compare equal."""

    def __init__(self, source: Graph, narrowing: Options | None) -> None:
        self.graph = Graph("excerpt")
        self._source, self._narrowing = source, narrowing

    def add(self, node: AnyNode) -> str:
        op, types = node.op, self._source.types(node.inputs)
        dtypes: list[DType | None] = [None] * len(types)
        if self._narrowing:
            op, dtypes = narrow(op, types, self._narrowing)
        stand_in = cache(self._stand_in)
        given = zip(node.inputs, dtypes, strict=True)
        return self._add(op, *(name and stand_in(name, dtype) for name, dtype in given))

    def _stand_in(self, name: str, dtype: DType | None) -> str:
        node = self._source[name]
        type = node.type.with_dtype(dtype or node.type.dtype)
        if not self._source.is_constant(name):
            # A convolution reads its depth window in place, so the two are assessed together.
            in_place = isinstance(node.op, npu.DepthWindow) and type == node.type
            return self.add(node) if in_place else self._add(Data(type=type))
        # The values of indices and integer biases affect the lowering, so they are kept.
        if type.dtype in (DType.INT32, DType.INT64):
            return self._add(Const.of(self._source.constant(name).array, type.format))
        return self._add(Const.filled(type, 1))

    def _add(self, op: Op, *inputs: str | None) -> str:
        return self.graph.add(f"value {len(self.graph)}", op, inputs).name
