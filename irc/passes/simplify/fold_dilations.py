"""fold-dilations: turns space-to-batch, convolution, batch-to-space into a dilated convolution.

After a space-to-batch, each batch item holds one phase of the image: the pixels that are a block
apart. With a block of 2, neighbouring columns of the convolution's input are 2 apart in the source,
and one loop of its batch axis runs over the 2 phases.
"""

import math
from dataclasses import replace

from irc.index_map import IndexMap, row_major_steps
from irc.ir.graph import AnyNode
from irc.ops import window
from irc.ops.conv import MAX_DILATIONS, Convolution
from irc.ops.traits import Move, View
from irc.passes.analysis.moves import index_map, moved, traced
from irc.passes.layout.canonicalize_formats import canonicalize_formats
from irc.passes.lower.lower_convolutions import ordinary
from irc.passes.lower.trials import stand_ins, trial_us
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import Format, Shape

_GREATEST_DILATION = min(MAX_DILATIONS.values())  # the limit that holds on every axis


@lowering_rule(on=Move)
def batch_to_space(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    users = rw.source.users(node.name)
    if not index_map(rw.graph, node) or any(isinstance(user.op, View) for user in users):
        # Match at the last move of the chain, which shows whether the phases are rejoined.
        return None
    conv, after = traced(rw.graph, node)
    if not _is_plain_convolution(rw, conv):
        return None
    x, filter = rw.input(conv, 0), rw.input(conv, 1)
    source, before = traced(rw.graph, x)
    if not (found := _phases(before, x.type.shape, source.type.shape)):
        return None
    blocks, batch = found
    to_phases = _phase_map(conv.type.shape, blocks, batch)
    read = after.through(to_phases)
    axes = read and read.by_axis(node.type.shape)
    if not (read and axes) or any(len(loops) > 1 for loops in axes):
        return None
    joining = _phase_map(x.type.shape, blocks, batch).inverse(x.type.size)
    windows = [
        replace(w, dilation=w.dilation * block, before=w.before * block, after=w.after * block)
        for w, block in zip(conv.op.windows(x.type, filter.type), blocks, strict=True)
    ]
    if not joining or max(w.dilation for w in windows) > _GREATEST_DILATION:
        return None
    format = conv.type.format
    dilations = window.arranged(format, (w.dilation for w in windows))
    op = replace(conv.op, dilations=dilations, pads=window.pads_of(windows), padding=None)
    rw.credit(conv)
    whole = moved(rw, x, joining, _joined_shape(x.type.shape, blocks), format)
    dilated = rw.add(op, whole, *rw.inputs(conv)[1:])
    # The longer pads may need a forbidden mode that the convolution of the phases does not.
    if trial_us(rw.target, ordinary.apply, op, *stand_ins(rw.graph, dilated)) == math.inf:
        return None
    return moved(rw, dilated, read, node.type.shape, node.type.format)


def _is_plain_convolution(rw: Rewriter, node: AnyNode) -> bool:
    if not (isinstance(node.op, Convolution) and rw.used_once(node)):
        return False
    channels_first = node.type.format is Format.channels_first(node.type.rank)
    is_static = all(rw.graph[name].type.is_static for name in node.operands)
    return channels_first and is_static and set(node.op.spatial_strides) == {1}


# The loops of the batch axis. Each has a size, and the spatial axis whose phases it runs over, or 0
# if it runs over real batch items.
_Batch = list[tuple[int, int]]


def _phases(map: IndexMap, shape: Shape, source: Shape) -> tuple[Shape, _Batch] | None:
    """If `map` is a space-to-batch, return each spatial axis's block size and the batch's loops."""
    axes = map.on_axes(shape, source)
    if axes is None:
        return None
    strided = {walks[0][1:]: axis for axis, walks in enumerate(axes[2:], 2) if len(walks) == 1}
    batch = [(size, strided.get((axis, size), 0) * (step == 1)) for size, axis, step in axes[0]]
    sizes = {axis: size for size, axis in batch}
    blocks = tuple(sizes.get(axis, 1) for axis in range(2, len(shape)))
    return (blocks, batch) if max(blocks) > 1 else None


def _joined_shape(phases: Shape, blocks: Shape) -> Shape:
    sizes = (dim * block for dim, block in zip(phases[2:], blocks, strict=True))
    return (phases[0] // math.prod(blocks), phases[1], *sizes)


def _phase_map(phases: Shape, blocks: Shape, batch: _Batch) -> IndexMap:
    """Return the index map that reads a tensor of shape `phases` from the rejoined image."""
    joined = _joined_shape(phases, blocks)
    steps, items, loops = row_major_steps(joined), joined[0], []
    for size, axis in batch:
        items //= 1 if axis else size
        loops.append((size, steps[axis] * (1 if axis else items)))
    pixels = (step * block for step, block in zip(steps[2:], blocks, strict=True))
    return IndexMap.of([*loops, (phases[1], steps[1]), *zip(phases[2:], pixels, strict=True)])


fold_dilations = Pass(
    "fold-dilations",
    "Turn a convolution between space-to-batch and batch-to-space into a dilated one.",
    rewriting(batch_to_space),
    requires=(canonicalize_formats,),
)
