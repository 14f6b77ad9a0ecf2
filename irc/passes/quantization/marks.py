"""gather-quantization: moves each Quantize up and each Dequantize down, past moves and maxima."""

from dataclasses import replace

from irc import ops
from irc.ir.graph import AnyNode
from irc.ops import npu
from irc.ops.base import Op
from irc.ops.traits import is_move
from irc.passes.analysis.flow import upstream
from irc.passes.quantization.encoding import Encoding, Quantized
from irc.passes.quantization.forms import Selection, form_of
from irc.passes.quantization.fuse import fuse_integer_epilogues
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import DType


def quantized(rw: Rewriter, *names: str) -> list[Quantized]:
    """Return the int8 sources of these dequantized values, or [] unless all are dequantized."""
    found = [
        Quantized(rw.input(node), encoding)
        for node in (rw.graph[name] for name in names)
        if isinstance(node.op, ops.Dequantize)
        and (encoding := Encoding.of(node.op, rw.input(node).type.dtype))
    ]
    return found if len(found) == len(names) else []


def _recentred(rw: Rewriter, x: AnyNode) -> AnyNode:
    return rw.input(x) if isinstance(x.op, npu.Recentre) else rw.add(npu.Recentre(), x)


@lowering_rule(on=(ops.Quantize, ops.Dequantize))
def signed_bytes(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x = rw.input(node)
    if DType.UINT8 not in (x.type.dtype, node.type.dtype):
        return None
    op = replace(node.op, zero_point=tuple(point - 128 for point in node.op.zero_point))
    if isinstance(op, ops.Quantize):
        return _recentred(rw, rw.add(replace(op, dtype=DType.INT8), x))
    return rw.add(op, _recentred(rw, x))


def _with_operands(rw: Rewriter, node: AnyNode, operands: list[AnyNode], y: Encoding) -> AnyNode:
    op = replace(node.op, pad_value=y.zero_point) if isinstance(node.op, npu.Unfold) else node.op
    if isinstance(op, npu.Ring):
        op = replace(op, value=y.zero_point, scale=y.scale)
    return rw.add(op, *operands, *rw.inputs(node)[len(operands) :])


def clips_a_state(rw: Rewriter, x: AnyNode) -> bool:
    """Whether x is a maximum, a clamp or a slice of a ring that holds one of the user's states.

    x's encoding covers only the values that x keeps, and `feed.state()` returns all of them.
    """

    def selects(node: AnyNode) -> bool:
        is_selection = isinstance(node.op, ops.Relu | ops.Clip | npu.Pool) or is_move(node.op)
        return (
            is_selection and not isinstance(node.op, npu.Ring) and (node is x or rw.used_once(node))
        )

    way = upstream(rw.graph, [x.name], selects)
    return any(isinstance(y.op, npu.Ring) and y.op.holds for y in way) and any(
        not is_move(y.op) or y.type.size < rw.input(y).type.size for y in way if selects(y)
    )


@lowering_rule(on=ops.Quantize)
def rise(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, y = rw.input(node), Encoding.of(node.op, node.type.dtype)
    if y is None:
        return None
    if (behind := quantized(rw, x.name)) and behind[0].encoding == y:
        return behind[0].node
    if clips_a_state(rw, x):
        return None
    bounds = (x.op.min, x.op.max) if isinstance(x.op, ops.Clip) else (0, None)
    if isinstance(x.op, ops.Relu | ops.Clip) and y.saturates_at(*bounds):
        return rw.add(node.op, rw.input(x))
    if not (isinstance(form := form_of(rw.graph, x), Selection) and rw.used_once(x)):
        return None
    sources = [rw.graph[name] for name in form.activations]
    is_shared = any(not (rw.used_once(s) or quantized(rw, s.name)) for s in sources)
    if is_shared or x.facts.kept_in:
        return None
    rw.credit(x)
    return _with_operands(rw, x, [rw.add(y.quantize(), source) for source in sources], y)


@lowering_rule(on=Op)
def sink(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    if not isinstance(form := form_of(rw.graph, node), Selection):
        return None
    sources = quantized(rw, *form.activations)
    if len({source.encoding for source in sources}) != 1:
        return None
    moved = _with_operands(rw, node, [source.node for source in sources], sources[0].encoding)
    return rw.add(sources[0].encoding.dequantize(node.type.dtype), moved)


gather_quantization = Pass(
    "gather-quantization",
    "Make quantized bytes signed, and let moves and maxima work on them.",
    rewriting(signed_bytes, rise, sink, repeat=True),
    requires=(fuse_integer_epilogues,),
)
