"""recognize-norms: a norm that was exported in parts becomes one operator.

Left in parts, the norm's sums and squares would overflow float16 on ordinary activations.
"""

import math

import numpy as np

from irc import ops
from irc.index_map import IndexMap
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops.shapes import padded, with_dims
from irc.passes.recognize.find_norms import Norm, find_norms
from irc.passes.rewrite import Pass, Rewriter, rewriting, rule
from irc.tensor import Array, Format, Shape, TensorType


@rule()
def whole_norm(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Add the operator for a norm. If its x is a reshape into groups, prefer the tensor before."""
    if not (norm := rw.analysis(find_norms).get(node.name)):
        return None
    x = source = rw.rewritten(norm.x)
    rw.absorb_back_to(x)
    while isinstance(source.op, ops.Identity | ops.Reshape) and rw.input(source).type.is_static:
        source = rw.input(source)
    y = _by_channel(rw, norm, x.type, source) or _by_channel(rw, norm, x.type, x)
    return rw.reshape(y or _over_any_axes(rw, norm, x), node.type.shape, node.type.format)


def _by_channel(rw: Rewriter, norm: Norm, own: TensorType, x: AnyNode) -> AnyNode | None:
    """Add a LayerNorm of x's last axis or a GroupNorm of x, if the norm is one of those.

    x has the elements of the norm's own operand, in the same order. Two norms reduce the same
    elements if the same index map broadcasts their means.
    """
    shape, rank, (epsilon, centred, *parameters) = x.type.shape, x.type.rank, norm.form
    means = with_dims(own, ((axis, 1) for axis in norm.axes))
    spread = IndexMap.broadcasting(means.shape, own.shape)
    by_rows = IndexMap.broadcasting((*shape[:-1], 1), shape)
    if spread == by_rows and (vectors := _vectors(parameters, own.shape, shape, rank - 1)):
        op = ops.LayerNorm(epsilon=epsilon, centred=centred)
        return rw.add(op, x, *_constants(rw, vectors, x))
    batch, groups = shape[0], max(means.size // shape[0], 1)
    for axis in (1, rank - 1) if rank > 2 else ():
        before = math.prod(shape[1:axis])
        grouped = (batch, before, groups, x.type.size // (batch * before * groups))
        by_groups = IndexMap.broadcasting((batch, 1, groups, 1), grouped)
        fits = spread == by_groups and shape[axis] % groups == 0
        if fits and (vectors := _vectors(parameters, own.shape, shape, axis)):
            order = (0, axis, *(other for other in range(1, rank) if other != axis))
            maps = rw.transpose(x, order, Format.channels_first(rank))
            by_group = ops.GroupNorm(groups=groups, epsilon=epsilon, centred=centred)
            y = rw.add(by_group, maps, *_constants(rw, vectors, x))
            return rw.transpose(y, np.argsort(order).tolist())
    return None


def _vectors(parameters: list[Array], own: Shape, shape: Shape, axis: int) -> list[Array] | None:
    """Return parameters that broadcast to `own` as vectors along one axis of its reshape.

    Return None if they also vary along another axis.
    """
    vectors = []
    for numbers in parameters:
        axes = IndexMap.broadcasting(numbers.shape, own).by_axis(shape)
        if not axes or any(x.step for loops in axes[:axis] + axes[axis + 1 :] for x in loops):
            return None
        vectors.append(IndexMap.of(axes[axis]).view(numbers).ravel())
    return vectors


def _over_any_axes(rw: Rewriter, norm: Norm, x: AnyNode) -> AnyNode:
    rank, (epsilon, centred, *parameters) = x.type.rank, norm.form
    order = (*(axis for axis in range(rank) if axis not in norm.axes), *norm.axes)
    parameters = [p.reshape(padded(p.shape, rank)).transpose(order) for p in parameters]
    op = ops.LayerNorm(axis=-len(norm.axes), epsilon=epsilon, centred=centred)
    y = rw.add(op, rw.transpose(x, order), *_constants(rw, parameters, x))
    return rw.transpose(y, np.argsort(order).tolist())


def _constants(rw: Rewriter, parameters: list[Array], x: AnyNode) -> list[AnyNode | None]:
    """Add constants for gamma and beta. A gamma of all 1 or a beta of all 0 is omitted, as None."""
    given = zip(parameters, (1, 0), strict=True)
    return [None if (p == neutral).all() else rw.const(p, x.type.dtype) for p, neutral in given]


recognize_norms = Pass(
    "recognize-norms",
    "Fuse each decomposed layer, RMS, L2, group or instance norm into one operator.",
    rewriting(whole_norm),
    Accuracy.ROUNDING,
)
