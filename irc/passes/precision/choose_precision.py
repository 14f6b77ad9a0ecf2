"""choose-precision: gives each operator the dtypes that it computes in, and inserts the casts.

A node on the NPU becomes float16, unless it has a `float32` fact. The host's nodes stay in float32,
and the graph's inputs and outputs keep their declared dtypes.
"""

from dataclasses import replace

from irc import ops
from irc.ir.copier import Copier
from irc.ir.facts import NO_FACTS
from irc.ir.graph import AnyNode, Graph
from irc.ir.narrowing import narrowed as narrow
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.ops.base import Op
from irc.ops.logic import Comparison
from irc.ops.quantization import Quantization
from irc.ops.traits import Selecting, is_move
from irc.options import Place
from irc.passes.analysis.flow import downstream
from irc.passes.lower.fuse_epilogues import fuse_epilogues
from irc.passes.placement.place import place
from irc.passes.precision.meet_budget import meet_budget
from irc.passes.rewrite import Pass, PassContext
from irc.tensor import DType


def _run(source: Graph, context: PassContext) -> Graph:
    narrows = context.options.computes_in_float16(DType.FLOAT32)
    halved = _halved(source) if narrows else set()
    casts = _Casts(copier := Copier(source))
    for node in copier:
        types = source.types(source[node.name].inputs)
        declared = [type.dtype if type else None for type in types]
        if isinstance(node.op, npu.Conv) and not source.is_constant(node.name):
            casts.retype(node, *narrow(node.op, types, context.options, bool(node.facts.float32)))
        elif node.name in halved and isinstance(node.op, npu.Recall):
            casts.retype(
                node, replace(node.op, dtype=_half(node.op.dtype) or node.op.dtype), declared
            )
        elif node.name in halved:
            casts.retype(node, node.op, [_half(dtype) for dtype in declared])
        elif isinstance(node.op, ops.Cast):
            casts.retype_cast(node)
        elif isinstance(node.op, ops.Quantize) and not source.is_constant(node.name):
            casts.retype(node, node.op, [None])
        else:
            casts.retype(node, node.op, declared)
    retyped = copier.finish()
    return source if retyped == source else retyped


def _half(dtype: DType | None) -> DType | None:
    return DType.FLOAT16 if dtype is DType.FLOAT32 else dtype


def _halved(graph: Graph) -> set[str]:
    """Return the nodes that become float16: the NPU's, and moves that follow or only feed those."""
    nodes = [n for n in graph if not (graph.is_constant(n.name) or n.facts.float32)]
    moves = [node for node in nodes if is_move(node.op)]
    halved = {n.name for n in nodes if n.facts.side is Place.NPU or isinstance(n.op, npu.Conv)}
    # A Resize on the NPU becomes float16. Other moves take their neighbours' dtype, below.
    halved -= {node.name for node in moves if not isinstance(node.op, ops.Resize)}
    halved -= {node.name for node in nodes if isinstance(node.op, Quantization | ops.Cast)}
    # A Recall and its Carry need one dtype. carry-states has chosen it for a model's own states.
    ends = [node for node in graph if isinstance(node.op, npu.Recall | npu.Carry)]
    unchanged = {node.op.state for node in ends if node.op.holds or node.name not in halved}
    halved -= {node.name for node in ends if node.op.state in unchanged}
    halved.update(downstream(graph, halved, lambda x: is_move(x.op) and not x.facts.float32))
    for node in reversed(moves):
        users = graph.users(node.name)
        if not graph.is_output(node.name) and all(user.name in halved for user in users):
            halved.add(node.name)
    # A comparison with one rounded operand must round the other too, or 0.1 would not equal 0.1.
    rounded = downstream(graph, halved, _only_selects).keys()
    comparisons = (node for node in nodes if isinstance(node.op, Comparison))
    return halved | {node.name for node in comparisons if not rounded.isdisjoint(node.operands)}


def _only_selects(node: AnyNode) -> bool:
    return (isinstance(node.op, Selecting) or is_move(node.op)) and not node.facts.float32


class _Casts:
    """Copies nodes with new dtypes. Each value is cast at most once to each dtype."""

    def __init__(self, copier: Copier) -> None:
        self._copier, self._source, self._graph = copier, copier.source, copier.graph
        self._made: dict[tuple[str, DType], str] = {}

    def retype(self, node: AnyNode, op: Op, dtypes: list[DType | None]) -> None:
        """Copy `node` with the operator `op`, casting its inputs to `dtypes`.

        None means no cast.
        """
        wanted = zip(node.inputs, [*dtypes, *[None] * len(node.inputs)], strict=False)
        inputs = tuple(name and self._operand(name, dtype) for name, dtype in wanted)
        types = self._graph.types(inputs)
        if op is node.op and types == self._source.types(self._source[node.name].inputs):
            self._copier.keep(replace(node, inputs=inputs))
            return
        declared, actual = node.type.dtype, op.result_type(types).dtype
        # A result that is wider than declared is rounded now. A narrower one is cast only where a
        # user needs it.
        is_wider = actual.itemsize > declared.itemsize
        is_result = self._source.is_output(node.name) and not isinstance(op, npu.Carry)
        if actual is declared or not (is_wider or is_result):
            self._copier.define(node.name, op, *inputs)
            return
        computed = self._copier.add_named(f"{node.name}_{actual}", op, *inputs)
        self._cast(computed, declared, node.name)
        if not is_wider:
            self._copier.aliases[node.name] = computed.name

    def retype_cast(self, node: AnyNode) -> None:
        """Copy one of the graph's own casts, which may have become needless."""
        operand = self._graph[node.operands[0]]
        if isinstance(operand.op, ops.Dequantize) and node.type.dtype is DType.FLOAT16:
            self._cast(operand, DType.FLOAT16, node.name)
            return
        is_done = operand.type.dtype is node.type.dtype
        self.retype(node, ops.Identity() if is_done else node.op, [None])
        if (operand.type.dtype, node.type.dtype) == (DType.FLOAT16, DType.FLOAT32):
            self._copier.aliases[node.name] = operand.name
            self._made[operand.name, DType.FLOAT32] = node.name

    def _operand(self, name: str, dtype: DType | None) -> str:
        node = self._graph[name]
        if dtype is None or dtype is node.type.dtype:
            return name
        known = self._made.get((name, dtype))
        return known or self._cast(node, dtype, self._copier.names.take(f"{name}_{dtype}"))

    def _cast(self, node: AnyNode, dtype: DType, name: str) -> str:
        """Add a cast, with the origin of the value's producer and not that of its first reader."""
        self._made[node.name, dtype] = name
        op: Op = ops.Cast(dtype=dtype)
        inputs, facts = [node.name], NO_FACTS
        is_activation = not self._graph.is_constant(node.name)
        if isinstance(node.op, ops.Dequantize) and is_activation and dtype is DType.FLOAT16:
            op, inputs, facts = replace(node.op, dtype=dtype), node.operands, node.facts
        return self._graph.add(name, op, inputs, node.location, node.origin, facts).name


choose_precision = Pass(
    "choose-precision",
    "Give each operator the dtypes that it computes in.",
    _run,
    Accuracy.LOSSY,
    requires=(meet_budget, fuse_epilogues, place),
)
