"""Equalizes the channels of a value, which all share one int8 scale.

If one channel reaches 100 and the others 1, the others keep little more than a bit. The layer or
the norm that makes the value can divide that channel by 10, and the layers that read it can
multiply their weights for it by 10. The results are the same, and weights have a scale for each
kernel. This is cross-layer equalization (Nagel et al., 2019), with the factors of SmoothQuant
(Xiao et al., 2023), which shares the unevenness between a value and the weights that read it.

A layer whose result is added to a residual stream has no weights after it. There a Mul restores
the channels, which costs nothing if the sum is in float16, as it joins that sum's sweep.
"""

from collections.abc import Mapping

import numpy as np

from irc import ops
from irc.ir.copier import Copier
from irc.ir.facts import Facts
from irc.ir.graph import AnyNode, Graph
from irc.ops import npu
from irc.ops.shapes import along
from irc.passes.analysis.flow import downstream, readers
from irc.passes.quantization.statistics import Statistics
from irc.passes.simplify.fold_scales import groups_of
from irc.tensor import Array, DType

_HOMOGENEOUS = (ops.Relu, ops.LeakyRelu, npu.Pool)  # A positive factor passes through these.
_UNEVEN = 2  # A value is left alone unless its largest channel is this many times the median.
# A channel is scaled by at most this ratio, as a quieter one may be quiet only by chance.
_WIDEST = 256
# A channel is divided by its relative peak to this power (SmoothQuant's alpha). It is higher before
# a depthwise layer, whose per-kernel scales absorb any factor.
_STRENGTH, _DEPTHWISE_STRENGTH = 0.5, 0.85


def _can_scale_its_result(graph: Graph, node: AnyNode) -> bool:
    if node.facts.float32 or not all(map(graph.is_constant, node.operands[1:])):
        return False
    if isinstance(node.op, npu.Conv):
        links = node.op.links(bool(node.input_name(3)))
        return all(isinstance(link.op, _HOMOGENEOUS) for link in links)
    return bool(groups_of(node)) and node.type.rank > 1


def _is_homogeneous(node: AnyNode) -> bool:
    return isinstance(node.op, _HOMOGENEOUS)


def _readers(graph: Graph, name: str) -> list[AnyNode]:
    """Return the convolutions that read the value, or [] if scaling it would affect more."""
    values = downstream(graph, [name], _is_homogeneous)
    found = readers(graph, name, _is_homogeneous)
    are_layers = all(
        isinstance(x.op, npu.Conv)
        and graph.has_constant_weights(x)
        and x.input_name(3) not in values
        for x in found
    )
    return found if are_layers and not any(map(graph.is_output, values)) else []


def _is_only_added(graph: Graph, name: str) -> bool:
    """Whether the value's one use, perhaps after a reshape, is in a sum."""
    if graph.use_count(name) != 1 or graph.is_output(name):
        return False
    [user] = graph.users(name)
    is_reshape = isinstance(user.op, ops.Reshape)
    return isinstance(user.op, ops.Add) or (is_reshape and _is_only_added(graph, user.name))


def _by_input_channel(graph: Graph, layer: AnyNode) -> Array:
    """The filter as [groups, kernels, channels, taps]."""
    filter = graph.constant(layer.operands[1]).values
    return filter.reshape(layer.op.groups, len(filter) // layer.op.groups, filter.shape[1], -1)


def _divisors(graph: Graph, layers: list[AnyNode], peaks: Array) -> Array:
    """Return a divisor for each channel that balances the value's peaks against the weights'."""
    columns = [np.zeros(len(peaks)) if layers else np.ones(len(peaks))]
    for layer in layers:
        sizes = np.abs(_by_input_channel(graph, layer)).max(3)
        columns.append((sizes / sizes.max(2, keepdims=True).clip(1e-30)).max(1).ravel())
    weights = np.max(columns, 0).clip(1 / _WIDEST)
    is_depthwise = all(layer.op.groups == len(peaks) for layer in layers)
    strength = _DEPTHWISE_STRENGTH if is_depthwise else _STRENGTH
    divisors = (peaks / peaks.max()).clip(1 / _WIDEST) ** strength / weights ** (1 - strength)
    return np.asarray(divisors / np.median(divisors), np.float32)


def equalized(graph: Graph, statistics: Mapping[str, Statistics]) -> tuple[Graph, list[str]]:
    """Equalize each value that has uneven channels. Return the graph and those values' names."""
    divided: dict[str, Array] = {}
    multiplied: dict[str, Array] = {}
    for node in graph:
        if not _can_scale_its_result(graph, node):
            continue
        layers = _readers(graph, node.name)
        is_restored = isinstance(node.op, npu.Conv) and _is_only_added(graph, node.name)
        if seen := statistics.get(layers[0].operands[0] if layers else node.name):
            peaks = seen.channel_peaks
            if (layers or is_restored) and np.inf > peaks.max() > _UNEVEN * np.median(peaks):
                divided[node.name] = _divisors(graph, layers, peaks)
                multiplied |= dict.fromkeys((x.name for x in layers), divided[node.name])
    for node in (copier := Copier(graph)):
        if node.name not in divided and node.name not in multiplied:
            copier.keep(node)
            continue
        gains, bias = (graph.constant(x) if x else None for x in map(node.input_name, (1, 2)))
        values = gains.values if gains else np.ones(node.type.shape[1], np.float32)
        if (factors := multiplied.get(node.name)) is not None:
            grouped = _by_input_channel(graph, node) * factors.reshape(node.op.groups, 1, -1, 1)
            values = grouped.reshape(values.shape)
        divisors = divided.get(node.name, np.ones(1, np.float32))
        values = values / divisors.reshape(along(0, -1, values.ndim))
        dtype = gains.type.dtype if gains else DType.FLOAT32
        scaled = copier.const(values, dtype, *([gains.type.format] if gains else []))
        added = copier.const(bias.values / divisors, bias.type.dtype).name if bias else None
        y = copier.define(node.name, node.op, node.inputs[0], scaled.name, added, *node.inputs[3:])
        if node.name in divided and not _readers(graph, node.name):
            restoring = copier.const(divisors.reshape(along(1, -1, y.type.rank)), y.type.dtype)
            copier.aliases[node.name] = copier.add(ops.Mul(), y, restoring).name
    return copier.finish().with_facts(dict.fromkeys(divided, Facts(equalized=True))), list(divided)
