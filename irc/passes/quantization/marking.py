"""Inserts Quantize and Dequantize around the nodes that were chosen for int8.

A value `y` that is computed in int8 becomes `y_real`, `y_int8` and, dequantized, `y` again.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from networkx.utils import UnionFind

from irc import ops
from irc.ir.copier import Copier
from irc.ir.graph import AnyNode, Graph
from irc.ir.target import Target
from irc.passes.quantization.encoding import Encoding
from irc.passes.quantization.forms import Form, Linear, Selection, keeps_sums
from irc.passes.quantization.statistics import Statistics
from irc.passes.quantization.weights import RoundedLayer
from irc.tensor import Format


class Encodings(NamedTuple):
    by_value: dict[str, Encoding]
    inherited: set[str]  # These moves keep their operands' encoding, and so round nothing.


def encodings_of(
    graph: Graph, forms: Mapping[str, Form], statistics: Mapping[str, Statistics], target: Target
) -> Encodings:
    """An encoding for each value that the nodes in `forms` read or write.

    A move shares the encoding of its operands. But a Concat requantizes an operand that has other
    readers and less than half its range.
    """
    shared: UnionFind[str] = UnionFind()
    values: set[str] = set()
    inherited, symmetric = set(), set()
    for name, form in forms.items():
        values.update(form.activations, [] if keeps_sums(graph, graph[name], target) else [name])
        if isinstance(form, Selection):
            half = statistics[name].span / 2
            alike = [
                x for x in form.activations if graph.use_count(x) < 2 or statistics[x].span >= half
            ]
            shared.union(name, *alike)
            if len(alike) == len(form.activations):
                inherited.add(name)
        elif isinstance(form, Linear) and form.op.upsampling:
            symmetric.add(form.activations[0])  # The chip's deconvolution inserts only zeros.
    ranges = defaultdict(list)
    for name in values - inherited:
        ranges[shared[name]].append(statistics[name].range())
    symmetric = {shared[name] for name in symmetric}
    by_group = {
        group: Encoding.covering(
            min(x[0] for x in ends), max(x[1] for x in ends), group in symmetric
        )
        for group, ends in ranges.items()
    }
    return Encodings({name: by_group[shared[name]] for name in values}, inherited)


def marked(
    source: Graph,
    forms: Mapping[str, Form],
    encodings: Encodings,
    layers: Mapping[str, RoundedLayer],
) -> Graph:
    """A copy of the graph that rounds what the nodes in `forms` read and write."""
    copier, rounds = Copier(source), encodings.by_value.keys() - encodings.inherited
    copies: dict[str | None, str] = {}  # Integer nodes read these in place of float values.

    def round_to(name: str, real: str, node: AnyNode) -> str:
        encoding = encodings.by_value[node.name]
        integers = copier.add_named(f"{node.name}_int8", encoding.quantize(), real)
        return copier.define(name, encoding.dequantize(node.type.dtype), integers.name).name

    for node in copier:
        if (form := forms.get(node.name)) is None:
            copier.keep(node)
            if node.name in rounds:
                name = copier.names.take(f"{node.name}_rounded")
                copies[node.name] = round_to(name, node.name, node)
            continue
        inputs = [copies.get(n, n) if n in form.activations else n for n in node.inputs]
        if node.name in layers:
            inputs[1:3] = _constants(copier, node, layers[node.name])
        if node.name in rounds:
            round_to(node.name, copier.add_named(f"{node.name}_real", node.op, *inputs).name, node)
        else:
            copier.define(node.name, node.op, *inputs)
    return copier.finish()


def _constants(copier: Copier, node: AnyNode, layer: RoundedLayer) -> list[str]:
    """Add the layer's dequantized filter and its bias, and return their names."""
    values, scales, _ = layer.weights
    stored = ops.Const.of(values, Format.channels_first(values.ndim))
    integers = copier.add_named(f"{node.name}_weights_int8", stored)
    dtype = copier.source[node.operands[1]].type.dtype
    op = ops.Dequantize(scale=tuple(scales.tolist()), axis=0, dtype=dtype)
    return [
        copier.add_named(f"{node.name}_weights", op, integers.name).name,
        copier.add_named(f"{node.name}_bias", ops.Const.of(layer.bias)).name,
    ]
