"""Fuses an element-wise node into the node that computes its operand.

Both are viewed as chains of links (`irc/ops/npu/links.py`), and the chains are concatenated:

    a = Sub(x, mean)
    b = Mul(a, gain)    ->    y = npu.Fused(x, mean, gain, then="Sub(y, x1); Mul(y, x2); Relu(y)")
    y = Relu(b)

A convolution's epilogue is a chain of links too. This module does not know what the DPU can do:
each pass asks the target whether a fused node is worth keeping.
"""

from collections.abc import Callable
from typing import TypeAlias

from irc import ops
from irc.ir.chains import LinkChain, chains_of
from irc.ir.graph import AnyNode
from irc.npu.layout import channel_count
from irc.ops import npu
from irc.ops.elementwise import Elementwise
from irc.ops.npu.epilogue import clamp_of
from irc.ops.npu.links import Chain, Link
from irc.ops.shapes import padded
from irc.passes.lower.estimates import eventual_us
from irc.passes.rewrite import Rewriter, Rule, lowering_rule
from irc.tensor import DType

_ROUNDING = 2.0**-11  # the largest relative rounding error of a normal float16
_MOST_LINKS = 32  # Each new link has the whole chain costed again, so a chain must end.
_TIE = 1e-9  # Times this close are equal sums that were added in different orders.

# Decides whether to fuse, given the producer, its user, and the node that would replace both.
Verdict: TypeAlias = Callable[[Rewriter, AnyNode, AnyNode, AnyNode], bool]


def fusing(may_absorb: Callable[[AnyNode], bool], is_better: Verdict) -> Rule:
    """Build a rule that fuses a node into a producer that `may_absorb` it, if that `is_better`."""

    @lowering_rule(on=Elementwise)
    def into_producer(rw: Rewriter, node: AnyNode) -> AnyNode | None:
        for chain in chains_of(rw.graph, node):
            if not (node.type.dtype.is_float or _rectifies_sums(chain)):
                continue
            if may_absorb(chain.x) and rw.used_once(chain.x):
                fused = _joined(rw, chain)
                if fused and is_better(rw, chain.x, node, fused):
                    return fused
        return None

    return into_producer


def saves_time(rw: Rewriter, producer: AnyNode, user: AnyNode, fused: AnyNode) -> bool:
    """Whether the fused node is faster than the two apart.

    An unsupported node takes infinite time.
    """
    apart = eventual_us(rw, producer) + eventual_us(rw, user)
    # A clamp or a residual is fused even in a tie, since the code generator can still apply it in a
    # separate sweep.
    joins_in_a_tie = isinstance(fused.op, npu.Epilogue) and fused.op.is_plain
    return eventual_us(rw, fused) < apart * (1 + (_TIE if joins_in_a_tie else -_TIE))


def _rectifies_sums(chain: LinkChain) -> bool:
    """Whether the chain is a Relu of a convolution's int32 sums.

    No other integer operator is fused, because integer arithmetic wraps around and the DPU
    saturates.
    """
    is_sum = isinstance(chain.x.op, npu.Conv) and chain.x.type.dtype is DType.INT32
    is_plain = is_sum and not (chain.x.op.then or chain.x.input_name(3))
    return is_plain and clamp_of(chain.links[0].op) == ops.Relu()


def _joined(rw: Rewriter, second: LinkChain) -> AnyNode | None:
    producer = second.x
    if isinstance(producer.op, npu.Fused | npu.Epilogue) and len(producer.op.then) >= _MOST_LINKS:
        return None
    if isinstance(producer.op, npu.Epilogue):
        *multiplied, residual = rw.inputs(producer)
        taken = (residual,) if residual else ()
        first = LinkChain(producer, producer.op.links(bool(residual)), taken)
        links, operands = _in_sequence(rw, first, second)
        if len(operands) > 1 or not all(_can_be_residual(rw, each, producer) for each in operands):
            return None
        rw.credit(producer)
        whole = [_stretched(rw, each, producer) for each in operands]
        return rw.add(producer.op.with_links(links), *multiplied, *whole)
    for first in chains_of(rw.graph, producer):
        rw.credit(producer)
        links, operands = _in_sequence(rw, first, second)
        return rw.add(npu.Fused(then=Chain(links)), first.x, *operands)
    return None


def _in_sequence(rw: Rewriter, *chains: LinkChain) -> tuple[list[Link], list[AnyNode]]:
    """Concatenate the chains' links, renumbering their operands and inlining scalar constants."""
    in_epilogue = isinstance(chains[1].x.op, npu.Epilogue)
    links: list[Link] = []
    operands: list[AnyNode] = []
    for chain in chains:
        for link in chain.links:
            link = link._replace(op=clamp_of(link.op) or link.op)
            if link.operand:
                x = chain.operands[link.operand - 1]
                if isinstance(link.op, ops.PRelu) and x.type.rank != chain.x.type.rank:
                    x = rw.reshape(x, ops.PRelu.slope_shape(chain.x.type, x.type))
                is_final = in_epilogue or x.type.dtype is DType.FLOAT16
                number = _number(rw, x) if is_final else None
                operands += [x] if number is None else []
                link = link._replace(
                    operand=len(operands) if number is None else None, number=number
                )
            links.append(link)
    return links, operands


def _number(rw: Rewriter, x: AnyNode) -> float | None:
    """Return the value of a scalar constant, if float16 holds it accurately.

    Any other constant must remain an operand, so that choose-precision sees it.
    """
    if not rw.is_constant(x) or x.type.size > 1:
        return None
    number = float(rw.values(x).item())
    rounded = float(DType.FLOAT16.narrow(rw.values(x)).item())
    return number if abs(rounded - number) <= _ROUNDING * abs(number) else None


def _can_be_residual(rw: Rewriter, x: AnyNode, conv: AnyNode) -> bool:
    """Whether x can be a convolution's residual.

    It must have the result's shape, or be a constant to broadcast to that. A per-channel constant
    is excluded, since broadcasting it would waste memory.
    """
    by_channel = x.type.size == channel_count(padded(x.type.shape, conv.type.rank))
    return x.type.shape == conv.type.shape or (rw.is_constant(x) and not by_channel)


def _stretched(rw: Rewriter, x: AnyNode, conv: AnyNode) -> AnyNode:
    whole = conv.type.shape
    return x if x.type.shape == whole else rw.add(ops.BroadcastTo(shape=whole), x)
