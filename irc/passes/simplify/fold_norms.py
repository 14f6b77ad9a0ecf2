"""fold-norms: moves offsets between a norm and its neighbours, to where they cost nothing.

A norm cancels any offset that is common to a group. That offset is removed from the preceding
layer's bias, which leaves float16 more precision for the rest. The norm's beta is folded into the
biases of the layers that read it, if it has no other users.
"""

from dataclasses import replace

import numpy as np

from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.passes.lower.lower_convolutions import lower_convolutions
from irc.passes.rewrite import Pass, Rewriter, in_float16, lowering_rule, rewriting
from irc.passes.simplify.fold_scales import NORMS, groups_of, is_plain
from irc.tensor import Array, DType


def _has_plain_constants(rw: Rewriter, node: AnyNode) -> bool:
    """Whether the node has no residual, and only finite, unquantized constants as weights."""
    given = rw.operands(node)[1:]
    plain = not node.input_name(3) and all(is_plain(rw, x) for x in given)
    return plain and all(np.isfinite(rw.values(x)).all() for x in given)


def _bias(rw: Rewriter, layer: AnyNode) -> Array:
    given = rw.inputs(layer)[2]
    return rw.values(given).astype(np.float64) if given else np.zeros(layer.type.shape[1])


def _minus_mean(values: Array, groups: int) -> Array:
    grouped = values.reshape(groups, len(values) // groups, -1)
    return np.asarray(grouped - grouped.mean(1, keepdims=True)).reshape(values.shape)


@lowering_rule(on=NORMS, when=in_float16)
def centre_in_weights(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Subtract the mean from the bias of the layer before a norm, and from its filter if possible.

    If the kernels sum to zero, the layer's channels have a mean of zero, so the norm need not
    compute it.
    """
    (layer, *parameters), groups = rw.inputs(node), groups_of(node)
    if not (groups and node.op.centred and layer and isinstance(layer.op, npu.Conv)):
        return None
    if layer.op.links(has_residual=False) or not (
        rw.used_once(layer) and _has_plain_constants(rw, layer)
    ):
        return None
    op, filter, dtype = node.op, rw.input(layer, 1), layer.type.dtype
    bias = _minus_mean(_bias(rw, layer), groups)
    if isinstance(op, npu.AxisNorm) and layer.op.groups == 1 and dtype is DType.FLOAT32:
        filter = rw.const(_minus_mean(rw.values(filter), 1), dtype, filter.type.format)
        op = replace(op, centred=False)
    elif not layer.input_name(2):
        return None
    rw.credit(layer)
    added = rw.const(bias, DType.FLOAT32) if bias.any() else None
    layer = rw.add(layer.op, rw.input(layer), filter, added)
    rw.credit(node)
    return rw.add(op, layer, *parameters)


def _takes_a_bias(rw: Rewriter, layer: AnyNode, x: str) -> bool:
    """Whether `layer` is an unpadded convolution of x, so an offset of x folds into its bias."""
    if not (isinstance(layer.op, npu.Conv) and layer.operands[0] == x):
        return False
    constants = [rw.source[name] for name in layer.operands[1:]]
    are_plain = all(rw.source.is_constant(c.name) for c in constants) and not layer.input_name(3)
    return are_plain and max(layer.op.pads, default=0) <= 0 and not layer.op.upsampling


@lowering_rule(on=npu.Conv)
def bias_into_layer(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Fold a norm's beta into the bias of a convolution that reads the norm.

    Each reader gets its own copy of the norm without beta, and merge-duplicates merges the copies.
    """
    norm = rw.input(node)
    if not (groups_of(norm) and norm.input_name(2) and norm.name in rw.source):
        return None
    if node.facts.float32 or norm.facts.float32:
        return None
    readers = rw.source.users(norm.name)
    if rw.source.is_output(norm.name) or not all(_takes_a_bias(rw, r, norm.name) for r in readers):
        return None
    if not (_has_plain_constants(rw, norm) and _has_plain_constants(rw, node)):
        return None
    filter, groups = rw.input(node, 1), node.op.groups
    kernels, channels = filter.type.shape[:2]
    sums = rw.values(filter).reshape(groups, kernels // groups, channels, -1).sum(-1, np.float64)
    bias = _bias(rw, node) + (sums @ _bias(rw, norm).reshape(groups, -1, 1)).ravel()
    rw.credit(norm)
    unbiased = rw.add(norm.op, *rw.inputs(norm)[:2])
    rw.credit(node)
    return rw.add(node.op, unbiased, filter, rw.const(bias, DType.FLOAT32))


fold_norms = Pass(
    "fold-norms",
    "Move offsets between norms and the layers beside them.",
    rewriting(centre_in_weights, bias_into_layer),
    Accuracy.ROUNDING,
    requires=(lower_convolutions,),
    after=("fold-scales",),
)
