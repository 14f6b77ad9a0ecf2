"""Operators that only passes create. They are channels-first, whatever their inputs' formats."""

from irc.ops.npu.cache import Cache, Places
from irc.ops.npu.conv import Conv, Conv2D, Conv3D
from irc.ops.npu.elementwise import Fused, Step
from irc.ops.npu.epilogue import Epilogue
from irc.ops.npu.host import Normalize, NormMean, NormScale
from irc.ops.npu.integers import LowByte, Recentre, Requantize
from irc.ops.npu.matmul import MatMul
from irc.ops.npu.norms import AxisNorm
from irc.ops.npu.pool import Pool
from irc.ops.npu.state import Carry, Clocked, Coverage, Recall, Ring, Stateful
from irc.ops.npu.strided import Strided
from irc.ops.npu.tables import ExpTable, PowerTable, Table
from irc.ops.npu.windows import DepthWindow, StackFrames, Unfold

__all__ = [
    "AxisNorm",
    "Cache",
    "Carry",
    "Clocked",
    "Conv",
    "Conv2D",
    "Conv3D",
    "Coverage",
    "DepthWindow",
    "Epilogue",
    "ExpTable",
    "Fused",
    "LowByte",
    "MatMul",
    "NormMean",
    "NormScale",
    "Normalize",
    "Places",
    "Pool",
    "PowerTable",
    "Recall",
    "Recentre",
    "Requantize",
    "Ring",
    "StackFrames",
    "Stateful",
    "Step",
    "Strided",
    "Table",
    "Unfold",
]
