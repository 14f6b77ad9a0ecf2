"""The conditions that every expansion shares."""

import math
from collections.abc import Callable

from irc.ir.graph import AnyNode
from irc.options import Place
from irc.passes.lower.estimates import subgraph_us
from irc.passes.rewrite import OpClasses, Rewriter, Rule, RuleFunction, lowering_rule


def expansion(on: OpClasses) -> Callable[[RuleFunction], Rule]:
    """Declare a rule that expands a float16 operator, unless `place` has given it to the host.

    The expansion is discarded if the NPU cannot run all of it, for example because it needs a
    forbidden mode.
    """

    def declare(expand: RuleFunction) -> Rule:
        def guarded(rw: Rewriter, node: AnyNode) -> AnyNode | None:
            if node.facts.side is Place.HOST or not rw.computes_in_float16(
                rw.input(node).type.dtype
            ):
                return None
            result = expand(rw, node)
            return result if result and subgraph_us(rw, result, rw.source) < math.inf else None

        return lowering_rule(on)(guarded)

    return declare
