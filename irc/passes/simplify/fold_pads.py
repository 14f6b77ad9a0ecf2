"""fold-pads: folds a constant Pad into the pads of the convolution or pool that reads it."""

from collections.abc import Sequence
from dataclasses import replace

from irc.ir.graph import AnyNode
from irc.ops import Pad, window
from irc.ops.conv import Convolution
from irc.ops.npu.epilogue import clamp_of
from irc.ops.pools import AveragePooling, MaxPooling
from irc.ops.shapes import spatial_axes
from irc.ops.window import Window
from irc.passes.rewrite import Pass, Rewriter, rewriting, rule


@rule(on=Pad)
def merge_borders(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x = rw.input(node)
    if not any(node.op.pads):
        return x
    alike = isinstance(x.op, Pad) and replace(x.op, pads=node.op.pads) == node.op
    if not alike or node.op.mode != "constant":
        return None
    pads = tuple(inner + outer for inner, outer in zip(x.op.pads, node.op.pads, strict=True))
    return rw.add(replace(node.op, pads=pads), rw.input(x))


@rule(on=Convolution)
def into_convolution(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    pad = rw.input(node)
    windows = _with_pad(rw, pad, node.op.windows(pad.type, rw.input(node, 1).type))
    if not windows or pad.op.value != 0:
        return None
    op = replace(node.op, pads=window.pads_of(windows), padding=None)
    return rw.add(op, rw.input(pad), *rw.inputs(node)[1:])


@rule(on=AveragePooling)
def into_average_pool(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    pad = rw.input(node)
    own = node.op.windows(pad.type)
    windows = _with_pad(rw, pad, own)
    if not windows or pad.op.value != 0 or node.op.overhangs(pad.type):
        return None
    if any(window.pads_of(own)) and not node.op.count_include_pad:
        return None  # The Pad's zeros count toward the mean, but the pool's own pads do not.
    op = replace(node.op, pads=window.pads_of(windows), padding=None, count_include_pad=True)
    return rw.add(op, rw.input(pad))


@rule(on=MaxPooling)
def into_max_pool(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Fold a Pad into a max pool, if its value never wins and no window covers only padding."""
    pad = rw.input(node)
    windows = _with_pad(rw, pad, node.op.windows(pad.type))
    if not windows or node.op.overhangs(pad.type):
        return None
    x = rw.input(pad)
    least = 0 if clamp_of(x.op) else x.type.dtype.bounds[0]
    harmless = pad.op.value <= least if x.type.dtype.is_float else pad.op.value == least
    if not harmless or any(w.dilation > 1 or max(w.before, w.after) >= w.taps for w in windows):
        return None
    return rw.add(replace(node.op, pads=window.pads_of(windows), padding=None), x)


def _with_pad(rw: Rewriter, pad: AnyNode, windows: Sequence[Window]) -> list[Window] | None:
    """Return `windows` with the Pad added to their pads, if it is constant and only spatial."""
    if not (isinstance(pad.op, Pad) and pad.op.mode == "constant" and pad.type.has_rank):
        return None
    borders = [pad.op.pairs[axis] for axis in spatial_axes(pad.type)]
    unresolved = min(window.pads_of(windows)) < 0
    if unresolved or sum(map(sum, borders)) != sum(pad.op.pads) or 0 in rw.input(pad).type.shape:
        return None
    return [
        replace(w, before=w.before + before, after=w.after + after)
        for w, (before, after) in zip(windows, borders, strict=True)
    ]


fold_pads = Pass(
    "fold-pads",
    "Move constant borders into the pads of convolutions and pools.",
    rewriting(merge_borders, into_convolution, into_average_pool, into_max_pool),
)
