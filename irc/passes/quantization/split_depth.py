"""split-depthwise-taps: splits an int8 depthwise 3-D convolution into one for each depth tap.

A depthwise task reads one frame, and cannot add an int32 partial sum. So the partial sums become
values of the graph, and calibration gives them ranges like any other value:

    y_tap = conv(frame t - 1)
    y_tap = conv(frame t + 1) + y_tap
    y     = conv(frame t) + bias + y_tap

The middle tap usually has the largest weights, so it goes last and is rounded only once.
"""

from dataclasses import replace

from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.ops.elementwise import Elementwise
from irc.options import Precision
from irc.passes.lower.lower_convolutions import lower_convolutions
from irc.passes.quantization import costs
from irc.passes.quantization.encoding import has_quantized_values
from irc.passes.quantization.forms import Linear, form_of
from irc.passes.rewrite import Pass, PassContext, Rewriter, lowering_rule, rewriting


@lowering_rule(on=npu.Conv3D)
def tap_by_tap(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    op, (x, filter, bias, residual) = node.op, rw.inputs(node)
    if not (x and filter and op.groups == x.type.shape[1] == node.type.shape[1] > 1):
        return None
    depth, whole = filter.type.shape[2], form_of(rw.graph, node)
    if depth == 1 or op.upsampling or op.links(bool(residual)) or not isinstance(whole, Linear):
        return None
    epilogue = (user for user in rw.source.users(node.name) if isinstance(user.op, Elementwise))
    if any(part.facts.kept_in for part in (node, *epilogue)) or not rw.computes_in_float16(
        op.dtype
    ):
        return None
    before, after, *plane = op.pads or (0,) * 6
    spacing, weights = whole.depth_spacing, rw.values(filter)
    total, time = None, 0.0
    for tap in sorted(range(depth), key=lambda tap: tap == depth // 2):
        pads = (before - tap * spacing, after - (depth - 1 - tap) * spacing, *plane)
        part = replace(op, pads=pads, dilations=op.dilations and (1, *op.dilations[1:]))
        own = rw.const(weights[:, :, tap : tap + 1], filter.type.dtype, filter.type.format)
        total = rw.add(part, x, own, bias if tap == depth // 2 else None, total)
        form = form_of(rw.graph, total)
        assert isinstance(form, Linear)
        time += costs.integer_routes(total, form, rw.target).on_npu
    unsplit = min(
        *costs.integer_routes(node, whole, rw.target), costs.as_float_island(node, whole, rw.target)
    )
    return total if time < unsplit else None


def _run(graph: Graph, context: PassContext) -> Graph:
    calibrates = context.options.precision is Precision.INT8 and not has_quantized_values(graph)
    return rewriting(tap_by_tap)(graph, context) if calibrates else graph


split_depthwise_taps = Pass(
    "split-depthwise-taps",
    "For int8, sum a depthwise 3-D convolution tap by tap along depth, where that is faster.",
    _run,
    Accuracy.ROUNDING,
    requires=(lower_convolutions,),
)
