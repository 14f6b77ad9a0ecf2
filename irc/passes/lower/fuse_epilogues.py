"""Fuses element-wise operators into the convolution or product before them, where that saves time.

Both passes run before the dtypes are chosen, since a value inside a task is never rounded to
float16. Products of two run-time tensors are fused only by the second pass, because lower-attention
must match them unfused.
"""

from irc.ir.record import Accuracy
from irc.ops import npu
from irc.passes.lower.fusion import fusing, saves_time
from irc.passes.lower.lower_convolutions import lower_convolutions
from irc.passes.rewrite import Pass, rewriting

fuse_epilogues = Pass(
    "fuse-epilogues",
    "Fuse element-wise operators into the convolutions before them.",
    rewriting(fusing(lambda producer: isinstance(producer.op, npu.Conv), saves_time)),
    Accuracy.ROUNDING,
    requires=(lower_convolutions,),
    after=("lower-elementwise", "lower-quantized"),
)
fuse_expansions = Pass(
    "fuse-expansions",
    "Fuse element-wise operators into products, and into the convolutions that expansions made.",
    rewriting(fusing(lambda producer: isinstance(producer.op, npu.Epilogue), saves_time)),
    Accuracy.ROUNDING,
    requires=(lower_convolutions,),
    after=("lower-attention",),
)
