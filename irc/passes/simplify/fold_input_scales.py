"""fold-input-scales: folds a batch norm or a normalization of an input into the first layer.

A sweep over three channels costs as much as one over 16 or 32. It also keeps fold-stems from
folding the layer's taps while the input is packed. Since a convolution is linear,

    conv(x * factors + offsets, w) = conv(x, w * factors) + conv(offsets, w)

and the last term is a bias. That adds the offsets to the padding too, so the host pads each channel
of x with the number that the arithmetic turns into 0. For an image, that is its mean colour.

An int8 layer then reads an image's own bytes, so packing needs no table and rounds nothing.
"""

from dataclasses import replace

import numpy as np

from irc import ops
from irc.index_map import IndexMap
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.ops.shapes import along
from irc.options import Precision
from irc.passes.analysis.edges import input_edge
from irc.passes.analysis.moves import moved, traced
from irc.passes.analysis.scaling import Scaling, scaling_of
from irc.passes.lower.lower_convolutions import lower_convolutions
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.passes.simplify.fold_scales import fits_float16, is_plain
from irc.tensor import DType

# A factor far below the others has a pad far outside x's range, which would waste int8's steps.
_MOST_SPREAD = 16


def _pixel_scaling(rw: Rewriter, x: AnyNode) -> Scaling | None:
    """Describe x as its pixels, a factor and an offset, if each of its channels is one colour."""
    source, map = traced(rw.graph, x)
    if not isinstance(source.op, npu.Normalize) or rw.options.precision is not Precision.INT8:
        return None
    axes, colours = map.by_axis(x.type.shape), source.type.shape[-1]
    if not axes or any(loop.step % colours for loop in sum(axes[2:], axes[0])):
        return None
    places = IndexMap(axes[1], map.offset).indices()
    mean, std = (np.take(each, places, mode="wrap") for each in (source.op.mean, source.op.std))
    pixels = rw.cast(rw.input(source), x.type.dtype)
    return Scaling(moved(rw, pixels, map, x.type.shape, x.type.format), 1 / std, -mean / std, ())


def _is_reversed(rw: Rewriter, x: AnyNode) -> bool:
    """Whether x reads adjacent channels backwards, as it does from a BGR frame."""
    axes = traced(rw.graph, x)[1].by_axis(x.type.shape)
    return bool(axes and [loop.step for loop in axes[1]] == [-1])


@lowering_rule(on=npu.Conv)
def into_first_layer(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    op, x, filter, bias = node.op, rw.input(node), rw.input(node, 1), rw.inputs(node)[2]
    factors, offsets = np.ones(x.type.shape[1]), np.zeros(x.type.shape[1])
    while rw.used_once(x) and (step := scaling_of(rw.graph, x)) and not step.rest:
        x, factors, offsets = step.x, factors * step.factors, offsets + factors * step.offsets
    is_stem = x.name in rw.analysis(input_edge) and op.dtype.is_float and op.groups == 1
    if not (is_stem and is_plain(rw, filter)) or op.links(bool(node.input_name(3))):
        return None
    packed, old, shape = x, rw.values(filter), x.type.shape
    if step := _pixel_scaling(rw, x):
        x, factors, offsets = step.x, factors * step.factors, offsets + factors * step.offsets
    if _is_reversed(rw, x):  # Packing is faster if it reads the channels in their own order.
        forwards = [range(dim)[:: -1 if axis == 1 else 1] for axis, dim in enumerate(shape)]
        x = moved(rw, x, IndexMap.slicing(shape, forwards), shape, x.type.format)
        old, factors, offsets = old[:, ::-1], factors[::-1], offsets[::-1]
    weights = old * factors.reshape(along(1, -1, x.type.rank))
    sums = old.reshape(*old.shape[:2], -1).sum(2, np.float64) @ offsets
    if x is rw.input(node) or not fits_float16(old, weights, sums):
        return None
    if offsets.any() and (max(op.pads, default=0) > 0 or op.upsampling):
        if op.upsampling or np.abs(factors).max() >= _MOST_SPREAD * np.abs(factors).min():
            return None
        pads = tuple((-offsets / factors).tolist())
        x = rw.add(npu.Unfold(pads=op.pads, taps=(1,) * (op.rank - 2), channel_pads=pads), x)
        op = replace(op, pads=())
    rw.absorb_back_to(packed)
    added = rw.const(sums, DType.FLOAT32)
    total = rw.add(ops.Add(), rw.cast(bias, DType.FLOAT32), added) if bias else added
    return rw.add(op, x, rw.const(weights, x.type.dtype, filter.type.format), total)


fold_input_scales = Pass(
    "fold-input-scales",
    "Fold per-channel arithmetic on an input into the first layer.",
    rewriting(into_first_layer),
    Accuracy.ROUNDING,
    requires=(lower_convolutions,),
    after=("lower-elementwise",),
)
