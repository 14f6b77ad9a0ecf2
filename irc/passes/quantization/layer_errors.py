"""The table that shows where a quantized graph loses accuracy, layer by layer."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from irc import ops
from irc.data.arrays import conform, relative_error
from irc.ir.copier import Copier
from irc.ir.evaluate import trace
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import PassRecord
from irc.ops.sources import Data
from irc.options import Options
from irc.passes.precision.baseline import Baseline
from irc.passes.precision.evaluator import Evaluator, Trial
from irc.passes.quantization.forms import Selection, form_of
from irc.passes.quantization.quantize import quantize
from irc.tensor import Array, Tensor

_SECONDS = 60  # Past about this much work, neighbouring layers share one measurement.


@dataclass(frozen=True)
class LayerError:
    """The errors of one quantized value. Each is a relative L2 error against the float graph."""

    name: str
    operator: str
    effect: float  # the outputs' error if only this value is rounded
    alone: float  # this value's error if the layers before it give their float results
    accumulated: float  # this value's error in the whole quantized graph
    clipped: float  # the share of its elements that lie outside its range


def layer_errors(records: Iterable[PassRecord], inputs: Mapping[str, Any]) -> list[LayerError]:
    """A row for each value that is rounded and for each output, with the largest effect first.

    A model that came quantized has no float original, so it is compared with a copy of itself in
    which values are clipped but not rounded.
    """
    record = next((record for record in records if record.name == quantize.name), None)
    if record is None or not (marks := _marks(record.after)):
        return []
    graph = record.after
    original = record.before if record.changed else _unrounded(graph)
    twins = {mark.name: _twin(graph, mark, original) for mark in marks}
    for name, type in graph.outputs.items():
        if type.dtype.is_float and not isinstance(_behind_moves(graph, name).op, ops.Dequantize):
            twins[name] = name
    wanted = set(twins.values())
    floats = {n.name: tensor for n, tensor in trace(original, inputs) if n.name in wanted}
    expected = {name: floats[twin] for name, twin in twins.items()}
    isolated, fed = _isolated(graph, {mark.name: expected[mark.name] for mark in marks})
    alone = {name: error for name, error, _ in _measured(isolated, {**inputs, **fed}, expected)}
    rows, effects = [], _effects(graph, inputs, keeps_clipping=not record.changed)
    for name, error, clipped in _measured(graph, inputs, expected):
        node = graph[name]
        layer = (
            graph[node.operands[0]]
            if isinstance(node.op, ops.Quantize)
            else _behind_moves(graph, name)
        )
        operator = "input" if isinstance(layer.op, Data) else layer.op.name
        effect = effects.get(name, 0.0)
        rows.append(LayerError(layer.origin, operator, effect, alone[name], error, clipped))
    return sorted(rows, key=lambda row: (-row.effect, -row.alone))


@dataclass(frozen=True)
class _MarkRounding:
    """A model of rounding for the unrounded graph, in which each mark acts as its Quantize did."""

    lossy: Mapping[str, AnyNode]

    def evaluate(
        self, node: AnyNode, operands: Sequence[Tensor | None], active: Container[str]
    ) -> Tensor:
        mark = self.lossy[node.name]
        values = _real(mark, mark.op.evaluate(operands).values)
        return Tensor(node.type, node.type.dtype.narrow(values))


def _effects(graph: Graph, inputs: Mapping[str, Any], keeps_clipping: bool) -> dict[str, float]:
    model = _MarkRounding({mark.name: mark for mark in _marks(graph)})
    trial = Trial("the input", [conform(inputs, graph.inputs)])
    baseline = Baseline(Evaluator(_unrounded(graph, keeps_clipping)), trial, {}, Options())
    return baseline.effects(model, list(model.lossy), _SECONDS)


def _real(mark: AnyNode, integers: Array) -> Array:
    scale, zero_point = mark.op.parameters(mark.type.rank)
    return np.asarray((integers - zero_point) * scale)


def _marks(graph: Graph) -> list[AnyNode]:
    marks = (node for node in graph if isinstance(node.op, ops.Quantize))
    return [node for node in marks if node.type.size and not graph.is_constant(node.name)]


def _behind_moves(graph: Graph, name: str) -> AnyNode:
    node = graph[name]
    while isinstance(form := form_of(graph, node), Selection):
        node = graph[form.activations[0]]
    return node


def _twin(graph: Graph, mark: AnyNode, original: Graph) -> str:
    """Return the name of the float graph's value that corresponds to the Quantize `mark`."""
    names = (mark.name, mark.operands[0], *(user.name for user in graph.users(mark.name)))
    return next(name for name in names if name in original)


def _bounds(mark: AnyNode) -> tuple[Array, Array]:
    low, high = (_real(mark, np.array(end)) for end in mark.type.dtype.bounds)
    return low, high


def _unrounded(source: Graph, keeps_clipping: bool = True) -> Graph:
    """Return the graph with each Quantize replaced by a Clip, or by nothing.

    Clipping is kept by default, because other quantizers drop a Relu and rely on it instead.
    """
    copier, marks = Copier(source), {mark.name for mark in _marks(source)}
    for node in copier:
        if node.name in marks:
            low, high = _bounds(node)
            clip = ops.Clip(min=low.min().item(), max=high.max().item())
            copier.define(node.name, clip if keeps_clipping else ops.Identity(), *node.inputs)
        elif isinstance(node.op, ops.Dequantize) and node.operands[0] in marks:
            copier.define(node.name, ops.Cast(dtype=node.type.dtype), *node.inputs)
        else:  # Any other reader of a mark needs its integers.
            inputs = (
                copier.add_named(n, source[n].op, n).name if n in marks else n for n in node.inputs
            )
            copier.define(node.name, node.op, *inputs)
    return copier.finish(pruned=False)


def _isolated(source: Graph, floats: Mapping[str, Tensor]) -> tuple[Graph, dict[str, Array]]:
    """Replace each Quantize by a new input.

    Return the graph, and the quantized `floats` to feed.
    """
    copier, fed = Copier(source), {}
    for node in copier:
        copier.keep(node)
        if node.name in floats:
            name = copier.aliases[node.name] = copier.add_named(
                node.name, Data(type=node.type)
            ).name
            fed[name] = node.op.evaluate([floats[node.name]]).array
    return copier.graph, fed


def _measured(
    graph: Graph, inputs: Mapping[str, Any], expected: Mapping[str, Tensor]
) -> Iterator[tuple[str, float, float]]:
    """The name, the error and the share of clipped values, for each value in `expected`."""
    clipped: dict[str, float] = {}
    for node, tensor in trace(graph, inputs):
        for user in graph.users(node.name):
            if isinstance(user.op, ops.Quantize) and user.name in expected:
                clipped[user.name] = _share_clipped(user, tensor.values)
        if node.name in expected:
            values, truth = tensor.values, expected[node.name].values.astype(np.float64)
            values = _real(node, values) if isinstance(node.op, ops.Quantize) else values
            yield node.name, relative_error(values, truth), clipped.get(node.name, 0.0)


def _share_clipped(mark: AnyNode, values: Array) -> float:
    """Return the share of values that the Quantize clips.

    If its range starts at zero, negative values do not count, as a Relu would drop them anyway.
    """
    (low, high), margin = _bounds(mark), mark.op.parameters(mark.type.rank)[0] / 2
    return float(((values > high + margin) | ((values < low - margin) & (low < 0))).mean())
