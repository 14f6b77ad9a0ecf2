"""fuse-elementwise: fuses chains of element-wise operators into as few DPU sweeps as possible.

It runs after the dtypes are chosen, and leaves the host's operators as they are.
"""

from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops.elementwise import Elementwise
from irc.options import Place
from irc.passes.lower.fusion import fusing, saves_time
from irc.passes.precision.choose_precision import choose_precision
from irc.passes.rewrite import Pass, Rewriter, rewriting


def _is_fusible(node: AnyNode) -> bool:
    return isinstance(node.op, Elementwise) and node.facts.side is Place.NPU


def _is_better(rw: Rewriter, producer: AnyNode, user: AnyNode, fused: AnyNode) -> bool:
    return _is_fusible(user) and saves_time(rw, producer, user, fused)


fuse_elementwise = Pass(
    "fuse-elementwise",
    "Fuse chains of element-wise operators that run on the NPU.",
    rewriting(fusing(_is_fusible, _is_better)),
    Accuracy.ROUNDING,
    requires=(choose_precision,),
)
