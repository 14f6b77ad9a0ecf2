"""fold-crops: removes a Slice after a convolution by reducing the convolution's pads."""

from dataclasses import replace

from irc.ir.graph import AnyNode
from irc.ops import Slice, window
from irc.ops.conv import Convolution
from irc.ops.shapes import spatial_axes
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting


@lowering_rule(on=Slice)
def out_of_pads(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    conv = rw.input(node)
    if not (isinstance(conv.op, Convolution) and rw.used_once(conv)):
        return None
    x, filter = rw.input(conv, 0).type, rw.input(conv, 1).type
    taken, axes = node.op.places(conv.type), spatial_axes(conv.type)
    cut = {axis for axis, dim in enumerate(conv.type.shape) if taken[axis] != range(dim)}
    if not (x.is_static and filter.is_static) or cut - set(axes):
        return None
    windows = []
    for axis, own in zip(axes, conv.op.windows(x, filter), strict=True):
        kept = taken[axis]
        before = own.before - kept[0] * own.stride
        after = own.after - (own.outputs - 1 - kept[-1]) * own.stride
        if kept.step != 1 or min(before, after) < 0:
            return None
        windows.append(replace(own, before=before, after=after))
    rw.credit(conv)
    return rw.add(replace(conv.op, pads=window.pads_of(windows), padding=None), *rw.inputs(conv))


fold_crops = Pass(
    "fold-crops", "Fold a crop into the pads of the preceding convolution.", rewriting(out_of_pads)
)
