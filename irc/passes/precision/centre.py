"""Remedies that subtract an offset which a later operator cancels anyway.

float16 has 11 significant bits. Attention keys of 100 +- 1 use seven of them for the offset, and
only four for what tells them apart. A softmax ignores an offset that all keys share, so it can be
subtracted, and the keys then keep all eleven bits.

Each rewrite returns an equivalent graph, and the names of the layers that it changed.
"""

import math
from collections.abc import Iterator

import numpy as np

from irc import ops
from irc.ir.copier import Copier
from irc.ir.facts import Facts, Float32
from irc.ir.graph import AnyNode, Graph
from irc.ops.conv import Convolution
from irc.ops.norms import ChannelNorm, Standardization
from irc.ops.shapes import along, channel_axis, spatial_axes
from irc.ops.traits import Product, is_move
from irc.passes.precision.baseline import Baseline
from irc.passes.precision.producers import folded_into_layers, unrounded, variable_operand
from irc.tensor import Array, DType, Tensor

_FAR_FROM_ZERO = 2  # A mean within this many deviations of zero costs only about one bit.


def _far_means(baseline: Baseline, axes: dict[str, int]) -> dict[str, Array]:
    """Return the per-channel means of each value in `axes` that has a channel far from zero.

    `axes` maps a value's name to its channel axis.
    """
    means = {}
    for _, node, value in baseline.evaluator.run(baseline.trial) if axes else ():
        if node.name in axes and node.type.size:
            x = np.moveaxis(value.values, axes[node.name], 0)
            rows = x.reshape(len(x), -1)
            if (np.abs(rows.mean(1)) > _FAR_FROM_ZERO * rows.std(1)).any():
                means[node.name] = rows.mean(1)
    return means


def _layer_of(graph: Graph, name: str, folded: set[str]) -> AnyNode:
    while name in folded:
        name = variable_operand(graph, graph[name]) or ""
    return graph[name]


def _scales_evenly(graph: Graph, node: AnyNode) -> bool:
    """Whether the node multiplies or divides a value by one number."""
    name = variable_operand(graph, node) if isinstance(node.op, ops.Mul | ops.Div) else None
    return bool(name) and all(graph[x].type.size == 1 for x in node.operands if x != name)


def _keys_of(graph: Graph, softmax: AnyNode, masks: set[str]) -> AnyNode | None:
    scores = graph[softmax.operands[0]]
    while isinstance(scores.op, ops.Add | ops.Select) or _scales_evenly(graph, scores):
        if graph.is_constant(scores.name):
            return None
        scores = graph[min(scores.operands, key=masks.__contains__)]
    return graph[scores.operands[1]] if isinstance(scores.op, ops.MatMul) else None


def _offset_layers(graph: Graph) -> Iterator[tuple[str, int, Array]]:
    """Yield (name, channel axis, channels) for each layer that feeds a softmax's keys or a norm.

    `channels` is a matrix of the channel indices from which an offset may be subtracted. All the
    channels in one row must get the same offset.
    """
    folded, masks = folded_into_layers(graph), unrounded(graph)
    for reader in graph:
        is_norm = isinstance(reader.op, Standardization) and reader.op.centred
        x = graph[reader.operands[0]] if is_norm else None
        x, moves = _keys_of(graph, reader, masks) if isinstance(reader.op, ops.Softmax) else x, []
        while x and x.name not in folded and (name := variable_operand(graph, x)):
            if is_move(x.op) and name == x.operands[0] and not x.op.fills:
                moves.append(x)
            elif not _scales_evenly(graph, x):
                break
            x = graph[name]
        layer = _layer_of(graph, x.name, folded) if x and not graph.is_constant(x.name) else None
        if not (x and layer and isinstance(layer.op, Product) and x.type.rank and x.type.size):
            continue
        axis = x.type.rank - 1 if isinstance(layer.op, ops.MatMul) else channel_axis(x.type)
        numbers = np.arange(x.type.shape[axis]).reshape(along(axis, -1, x.type.rank))
        channels = Tensor(x.type.with_dtype(DType.INT64), np.broadcast_to(numbers, x.type.shape))
        for move in reversed(moves):
            channels = move.op.evaluate([channels, *map(graph.constant, move.operands[1:])])
        read = np.unique(channels.array)
        rows = reader.op.group_count(reader.type) if isinstance(reader.op, ChannelNorm) else 1
        yield x.name, axis, read.reshape(math.gcd(rows, len(read)) if is_norm else len(read), -1)


def centre_in_biases(graph: Graph, baseline: Baseline) -> tuple[Graph, list[str]]:
    """Subtract a layer's measured mean from its result. That folds into its bias, so it is free.

    Candidates are found from the graph's structure alone. The caller checks that the results agree.
    """
    found = {name: (axis, channels) for name, axis, channels in _offset_layers(graph)}
    means = _far_means(baseline, {name: axis for name, (axis, _) in found.items()})
    for node in (copier := Copier(graph)):
        copier.keep(node)
        if node.name in means:
            axis, channels = found[node.name]
            offset = np.zeros_like(means[node.name])
            offset[channels] = means[node.name][channels].mean(1, keepdims=True)
            mean = copier.const(offset.reshape(along(axis, -1, node.type.rank)), node.type.dtype)
            copier.aliases[node.name] = copier.add(ops.Sub(), node, mean).name
    return copier.finish(), list(means)


def centre_before_norms(graph: Graph, baseline: Baseline) -> tuple[Graph, list[str]]:
    """Subtract each channel's mean at run time, before a convolution that an instance norm reads.

    Without zero padding, that changes the convolution's result only by an offset, which the norm
    cancels.
    """
    folded, readers = folded_into_layers(graph), {}
    for norm in graph:
        if isinstance(norm.op, ops.InstanceNorm) and norm.op.centred:
            first = _layer_of(graph, norm.operands[0], folded)
            if isinstance(first.op, Convolution) and not any(first.op.pads or ()):
                while isinstance((pad := graph[first.operands[0]]).op, ops.Pad):
                    first = pad
                readers[norm.operands[0]] = first.name
    far = _far_means(baseline, {name: channel_axis(graph[name].type) for name in readers})
    chosen, differences = {readers[name] for name in far}, []
    for node in (copier := Copier(graph)):
        if node.name in chosen:
            x = copier.graph[node.operands[0]]
            mean = copier.add(ops.ReduceMean(axes=spatial_axes(x.type), keep_dims=True), x)
            differences.append(copier.add(ops.Sub(), x, mean).name)
            copier.define(node.name, node.op, differences[-1], *node.inputs[1:])
        else:
            copier.keep(node)
    centred = copier.finish()
    exact = centred.ancestry(unrounded(centred).intersection(differences))
    computed = (x for x in exact if centred[x].operands and not centred.is_constant(x))
    facts = Facts(float32=Float32("it subtracts an input's mean before that input is rounded"))
    return centred.with_facts(dict.fromkeys(computed, facts)), sorted(chosen)
