"""Where a quantized graph loses accuracy, layer by layer."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from irc import ops
from irc.data.arrays import relative_error
from irc.ir.copier import Copier
from irc.ir.evaluate import trace
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import PassRecord
from irc.ops.sources import Data
from irc.passes.quantization import calibrate
from irc.passes.quantization.forms import Selection, form_of
from irc.tensor import Array, Tensor


@dataclass(frozen=True)
class LayerError:
    """The errors are relative L2 against float."""

    name: str
    operator: str
    alone: float  # when the layers before it give their float results, rounded once
    accumulated: float
    clipped: float  # the share of its values that lie beyond its range


def layer_errors(records: Iterable[PassRecord], inputs: Mapping[str, Any]) -> list[LayerError]:
    """A row for each value that is rounded and each output, from a compilation's passes.

    The worst alone come first. A model that came quantized has no float original, so it is
    compared with itself with values that are clipped but not rounded.
    """
    record = next((record for record in records if record.name == calibrate.NAME), None)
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
    rows = []
    for name, error, clipped in _measured(graph, inputs, expected):
        node = graph[name]
        layer = (
            graph[node.operands[0]]
            if isinstance(node.op, ops.Quantize)
            else _behind_moves(graph, name)
        )
        operator = "input" if isinstance(layer.op, Data) else layer.op.name
        rows.append(LayerError(layer.origin, operator, alone[name], error, clipped))
    return sorted(rows, key=lambda row: -row.alone)


def _marks(graph: Graph) -> list[AnyNode]:
    marks = (node for node in graph if isinstance(node.op, ops.Quantize))
    return [node for node in marks if node.type.size and not graph.is_constant(node.name)]


def _behind_moves(graph: Graph, name: str) -> AnyNode:
    node = graph[name]
    while isinstance(form := form_of(graph, node), Selection):
        node = graph[form.activations[0]]
    return node


def _twin(graph: Graph, mark: AnyNode, original: Graph) -> str:
    """The value of the float graph that `mark` stands for."""
    names = (mark.name, mark.operands[0], *(user.name for user in graph.users(mark.name)))
    return next(name for name in names if name in original)


def _bounds(mark: AnyNode) -> tuple[Array, Array]:
    scale, zero_point = mark.op.parameters(mark.type.rank)
    low, high = mark.type.dtype.bounds
    return (low - zero_point) * scale, (high - zero_point) * scale


def _unrounded(source: Graph) -> Graph:
    """Clipping stays, since quantizers drop a Relu that saturation makes needless."""
    copier, marks = Copier(source), {mark.name for mark in _marks(source)}
    for node in copier:
        if node.name in marks:
            low, high = _bounds(node)
            clip = ops.Clip(min=low.min().item(), max=high.max().item())
            copier.define(node.name, clip, *node.inputs)
        elif isinstance(node.op, ops.Dequantize) and node.operands[0] in marks:
            copier.define(node.name, ops.Cast(dtype=node.type.dtype), *node.inputs)
        else:  # any other reader of a mark needs its integers
            inputs = (
                copier.add_named(n, source[n].op, n).name if n in marks else n for n in node.inputs
            )
            copier.define(node.name, node.op, *inputs)
    return copier.graph


def _isolated(source: Graph, floats: Mapping[str, Tensor]) -> tuple[Graph, dict[str, Array]]:
    """The graph in which what reads a mark reads the rounded float value instead, as an input."""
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
            if isinstance(node.op, ops.Quantize):
                scale, zero_point = node.op.parameters(node.type.rank)
                values = (values - zero_point) * scale
            yield node.name, relative_error(values, truth), clipped.get(node.name, 0.0)


def _share_clipped(mark: AnyNode, values: Array) -> float:
    """A range that starts at zero is taken for a Relu, whose work is no clipping."""
    (low, high), margin = _bounds(mark), mark.op.parameters(mark.type.rank)[0] / 2
    return float(((values > high + margin) | ((values < low - margin) & (low < 0))).mean())
