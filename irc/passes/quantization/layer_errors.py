"""The table that shows where a quantized graph loses accuracy, layer by layer."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from irc import ops
from irc.data.arrays import conform, relative_error
from irc.ir.copier import Copier
from irc.ir.evaluate import trace
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import PassRecord
from irc.options import Precision
from irc.passes.precision.baseline import Baseline
from irc.passes.precision.evaluator import Evaluator, Trial
from irc.passes.precision.rounding import Loss, Operands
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
    which values are not rounded. So is a graph with equalized channels, whose values differ from
    the original's by design.
    """
    record = next((record for record in records if record.name == quantize.name), None)
    if record is None or not (marks := _marks(record.after)):
        return []
    graph, given = record.after, conform(inputs, record.after.inputs)
    trial, unrounded = Trial("the input", [given]), _unrounded(graph, not record.changed)
    has_original = record.changed and not any(node.facts.equalized for node in graph)
    original = record.before if has_original else unrounded
    twins = {mark.name: _twin(graph, mark, original) for mark in marks}
    for name, type in graph.outputs.items():
        if type.dtype.is_float and not isinstance(_behind_moves(graph, name).op, ops.Dequantize):
            twins[name] = name
    wanted = set(twins.values())
    floats = {n.name: tensor for n, tensor in trace(original, inputs) if n.name in wanted}
    expected = {name: floats[twin] for name, twin in twins.items()}
    alone, whole = (_measured(graph, trial, expected, isolates) for isolates in (True, False))
    model = {x.name: Loss(Precision.INT8, {}, partial(_round_trip, x)) for x in marks}
    effects = Baseline(Evaluator(unrounded, trial), trial, {}).effects(model, _SECONDS)
    rows = []
    for name, (error, clipped) in whole.items():
        layer = graph[graph[name].operands[0]] if name in model else _behind_moves(graph, name)
        operator = layer.op.name if layer.operands else "input"
        effect = effects.get(name, 0.0)
        rows.append(LayerError(layer.origin, operator, effect, alone[name][0], error, clipped))
    return sorted(rows, key=lambda row: (-row.effect, -row.alone))


def _measured(
    graph: Graph, trial: Trial, expected: Mapping[str, Tensor], isolates: bool
) -> dict[str, tuple[float, float]]:
    """Return the error and the share of clipped elements, for each value in `expected`.

    If it `isolates` the layers, each Quantize passes on the expected value in place of its own.
    """
    found = {}

    def compute(step: int, node: AnyNode, operands: Operands) -> Tensor:
        y: Tensor = node.op.evaluate(operands)
        if (truth := expected.get(node.name)) and (x := operands[0]):
            if not isinstance(node.op, ops.Quantize):
                found[node.name] = relative_error(y.values, truth.values), 0.0
                return y
            error = relative_error(_real(node, y.values), truth.values)
            found[node.name] = error, _share_clipped(node, x.values)
            return node.op.evaluate([truth]) if isolates else y
        return y

    deque(Evaluator(graph, trial).run(trial, compute), maxlen=0)
    return found


def _round_trip(mark: AnyNode, operands: Operands) -> Tensor:
    """Round a value as the Quantize `mark` does, but leave it a float."""
    [x] = filter(None, operands)
    return Tensor(x.type, x.type.dtype.narrow(_real(mark, mark.op.evaluate([x]).values)))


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


def _unrounded(source: Graph, keeps_clipping: bool) -> Graph:
    """Return the graph with each Quantize replaced by a Clip, or by nothing.

    A model that came quantized keeps its clipping, since other quantizers rely on it for a Relu.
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


def _share_clipped(mark: AnyNode, values: Array) -> float:
    """Return the share of values that the Quantize clips.

    If its range starts at zero, negative values do not count, as a Relu would drop them anyway.
    """
    (low, high), margin = _bounds(mark), mark.op.parameters(mark.type.rank)[0] / 2
    return float(((values > high + margin) | ((values < low - margin) & (low < 0))).mean())
