"""split-phases: long strides and transposed convolutions become plain convolutions and moves.

This is the polyphase decomposition, which `long_strides.py` and `transposed_convolutions.py`
carry out. This pass picks the form that the target estimates to be fastest.
"""

import math
from functools import partial

from irc.ir.graph import AnyNode
from irc.ops import npu
from irc.passes.lower.long_strides import strides_as_channels
from irc.passes.lower.lower_convolutions import lower_convolutions
from irc.passes.lower.phases import LONGEST_STRIDE
from irc.passes.lower.transposed_convolutions import width_axis, width_by_phases
from irc.passes.lower.trials import atom_channels, fastest, unchanged
from irc.passes.rewrite import Pass, Rewriter, RuleFunction, lowering_rule, rewriting
from irc.tensor import TensorType

_MOST_PHASES = 4096
# The gaps between dilated taps are filled with zero weights, up to this spacing.
_WIDEST_SPACING = 32
# Unsplit, a long stride takes a task per output. That is tried only up to this many in a frame.
_FEW_TASKS = 32


def has_phases(op: npu.Conv) -> bool:
    """Whether the convolution is transposed, or has a stride that is too long for the chip."""
    return bool(op.upsampling) or max(op.strides, default=1) > LONGEST_STRIDE


def rewrites(op: npu.Conv, x: TensorType, filter: TensorType) -> list[RuleFunction]:
    """Return the candidate rewrites of a convolution, whose times are then compared."""
    width, atom = width_axis(op, x, filter), atom_channels(x)
    if max((width.upsampling, *op.strides[-2:])) > _MOST_PHASES:
        return [unchanged]
    if width.upsampling == 1:
        plane = op.slidings(x.shape[2:], filter.shape[2:])[-2:]
        far = [axis for axis in plane if axis.stride > LONGEST_STRIDE]
        spacings = (axis.dilation // math.gcd(axis.dilation, axis.stride) for axis in far)
        if not far or max(spacings) > _WIDEST_SPACING:
            return [unchanged]
        few = math.prod(axis.outputs for axis in far) <= _FEW_TASKS
        return [unchanged, strides_as_channels] if few else [strides_as_channels]
    # The chip's deconvolution is only known to insert zeros, so it cannot handle a zero point.
    ways: list[RuleFunction] = [unchanged] if width.can_deconvolve and not op.x_zero_point else []
    if op.groups > 1:  # Stacking the phases as channels would split up the groups.
        return [*ways, partial(width_by_phases, stacked=False)]
    units = (atom, 1) if filter.shape[0] < atom else (atom,)
    return ways + [partial(width_by_phases, stacked=True, unit=unit) for unit in units]


@lowering_rule(on=npu.Conv)
def by_phases(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    if not has_phases(node.op):
        return None
    ways = rewrites(node.op, rw.input(node, 0).type, rw.input(node, 1).type)
    return fastest(rw, node, ways) if ways[1:] else ways[0](rw, node)


split_phases = Pass(
    "split-phases",
    "Turn long strides and transposed convolutions into plain convolutions and moves.",
    rewriting(by_phases),
    requires=(lower_convolutions,),
    after=("lower-shuffles", "lower-quantized", "fuse-epilogues"),
)
