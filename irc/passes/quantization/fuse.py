"""fuse-integer-epilogues: fuse the nodes that one int8 task can compute, before calibration.

A value inside a task is never rounded to int8, so it needs no range and loses nothing.
"""

import math
from dataclasses import replace

from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.ops.norms import Standardization
from irc.passes.lower.estimates import eventual_us
from irc.passes.lower.fold_stems import fold_wide_stems
from irc.passes.lower.fusion import fusing
from irc.passes.quantization.costs import integer_routes
from irc.passes.quantization.forms import Linear, form_of
from irc.passes.rewrite import Pass, Rewriter, rewriting


def _int8_has_task(rw: Rewriter, producer: AnyNode, user: AnyNode, fused: AnyNode) -> bool:
    """Whether the fused node can and should be one int8 task.

    A clamp that would need a forbidden mode is not fused, since int8 saturation may remove it
    later. Nor is a residual sum that a norm reads, since that stream may need float16 where its
    layers do not.
    """
    form = form_of(rw.graph, fused)
    if form is None or eventual_us(rw, fused) == math.inf:
        return False
    if not isinstance(fused.op, npu.Conv):
        return True
    assert isinstance(form, Linear)
    readers = rw.source.users(user.name) if fused.input_name(3) else []
    is_stream = any(isinstance(reader.op, Standardization) for reader in readers)
    if is_stream and rw.options.error_budget < math.inf:
        return False
    if integer_routes(fused, form, rw.target).on_npu < math.inf:
        return True
    # A layer that has no int8 task even when unfused loses nothing by fusing a clamp.
    only_clamps = len(form.activations) == 1 and fused.op.is_plain
    bare = replace(form, op=form.op.with_links(()))
    return only_clamps and integer_routes(fused, bare, rw.target).on_npu == math.inf


fuse_integer_epilogues = Pass(
    "fuse-integer-epilogues",
    "For int8, fuse activations and residual adds into the operators before them.",
    rewriting(fusing(lambda producer: bool(producer.operands), _int8_has_task)),
    Accuracy.ROUNDING,
    requires=(fold_wide_stems,),
    after=("lower-pools", "fold-norms", "lower-elementwise", "split-depthwise-taps"),
)
