"""Which axis of an image input holds its channels.

The input is followed through moves and element-wise work to the first layers that have a channel
axis. On the way, each axis of a value is labelled with the axes of the input that run along it:

    x: [1, 3, 3, 8, 10]              {0}  {1}  {2}  {3}  {4}
    Reshape to [3, 3, 8, 10]              {1}  {2}  {3}  {4}
    Conv2D, which takes NCHW                    ^ the channels are axis 2 of x
"""

import math
from collections.abc import Iterator
from typing import TypeAlias

from irc.diagnostics import error, listing
from irc.ir.graph import AnyNode, Graph
from irc.ops import (
    BatchNorm,
    BroadcastTo,
    Concat,
    Gather,
    Identity,
    Reshape,
    Slice,
    Tile,
    Transpose,
)
from irc.ops.elementwise import Elementwise
from irc.ops.moves import BlockMove
from irc.ops.reductions import Reduction
from irc.ops.shapes import channel_axis
from irc.ops.traits import ChannelsFirst, Conversion, Permutable
from irc.options import ImageInput
from irc.tensor import Format, Shape, TensorType

Labels: TypeAlias = tuple[frozenset[int], ...]

_HAS_CHANNELS = ChannelsFirst | BatchNorm | BlockMove
_KEEPS_AXES = Elementwise | Conversion | Permutable | Identity | Slice | Tile | BroadcastTo
_MOST_COLOURS = 4  # RGBA
_NO_AXES = frozenset[int]()


def image_channel_axis(graph: Graph, name: str, image: ImageInput) -> int:
    """Return the channel axis of an image input: the one that `image` gives, or else inferred."""
    x = graph[name].type
    if image.channel_axis is not None:
        if not -x.rank <= image.channel_axis < x.rank:
            raise error("image-input", f"{name} is {x}, which has no axis {image.channel_axis}")
        return image.channel_axis % x.rank
    found = set()
    for layer, labels in _first_layers(graph, name):
        axes = _taken_for_channels(x, labels, channel_axis(graph[layer.operands[0]].type))
        found.update(axes if len(axes) == 1 else _likely(x, axes, image) or axes)
    if not found:
        declared = x.format is not Format.ND
        found = {channel_axis(x)} if declared else set(_likely(x, _past_the_batch(x), image))
    if len(found) != 1:
        detail = f"they could be axis {listing(sorted(found))}" if found else "no layer shows them"
        raise error(
            "image-channel-axis",
            f"{name} is {x}, and it is unclear where its channels are: {detail}; give "
            f"--channel-axis {name}=AXIS, or channel_axis to irc.ImageInput",
            graph[name].location,
        )
    return found.pop()


def _past_the_batch(x: TensorType) -> list[int]:
    has_batch = x.rank > 3 or x.shape[0] == 1
    return list(range(has_batch, x.rank))


def _likely(x: TensorType, axes: list[int], image: ImageInput) -> list[int]:
    """Return the `axes` that could be channels: as long as the mean and std lists, or at most 4."""
    count = max(len(image.mean), len(image.std))
    sizes = [count] if count > 1 else range(1, _MOST_COLOURS + 1)
    likely = [axis for axis in axes if x.shape[axis] in sizes]
    # If all the candidates have size 1, any of them gives the same order of pixels.
    return likely[:1] if all(x.shape[axis] == 1 for axis in likely) else likely


def _taken_for_channels(x: TensorType, labels: Labels, channel: int) -> list[int]:
    """Return the axes of the input x that end up in a layer's channel axis and in no other.

    Channels that were split and concatenated again have lost their label. In that case, return the
    axes of x that appear in none of the layer's other axes.
    """
    elsewhere = _NO_AXES.union(*labels[:channel], *labels[channel + 1 :])
    unseen = [axis for axis in _past_the_batch(x) if axis not in elsewhere]
    return sorted(labels[channel] - elsewhere) or unseen


def _first_layers(graph: Graph, name: str) -> Iterator[tuple[AnyNode, Labels]]:
    """Yield each first layer with a channel axis that the input reaches, and the labels there."""
    labelled = {name: tuple(frozenset([axis]) for axis in range(graph[name].type.rank))}
    for node in graph:
        operands = node.operands if isinstance(node.op, Elementwise | Concat) else node.operands[:1]
        reached = [operand for operand in operands if operand in labelled]
        if not (reached and node.type.has_rank):
            continue
        if isinstance(node.op, _HAS_CHANNELS):
            yield node, labelled[reached[0]]
            continue
        moved = (_moved(node, graph[operand].type, labelled[operand]) for operand in reached)
        if known := [labels for labels in moved if labels is not None]:
            labelled[node.name] = tuple(_NO_AXES.union(*axis) for axis in zip(*known, strict=True))


def _moved(node: AnyNode, x: TensorType, labels: Labels) -> Labels | None:
    """Propagate the labels of the operand x to the node's result.

    Return None if that is impossible.
    """
    op, added = node.op, node.type.rank - x.rank
    if isinstance(op, Transpose):
        return tuple(labels[axis] for axis in op.perm)
    if isinstance(op, Reshape) and x.is_static:
        old = list(zip(labels, _stride_ranges(x.shape), strict=True))
        return tuple(
            _NO_AXES.union(*(label for label, (a, b) in old if max(a, low) < min(b, high)))
            for low, high in _stride_ranges(node.type.shape)
        )
    if isinstance(op, Gather):
        axis = op.axis % x.rank
        return labels[:axis] + (labels[axis],) * (added + 1) + labels[axis + 1 :]
    if isinstance(op, Reduction):
        dropped = () if op.keep_dims else op.reduced_axes(x)
        return tuple(label for axis, label in enumerate(labels) if axis not in dropped)
    return (_NO_AXES,) * added + labels if isinstance(op, _KEEPS_AXES) else None


def _stride_ranges(shape: Shape) -> list[tuple[int, int]]:
    """Return each axis's stride and its stride times its size.

    A reshape mixes an old axis into a new one if these ranges overlap.
    """
    return [(math.prod(shape[axis + 1 :]), math.prod(shape[axis:])) for axis in range(len(shape))]
