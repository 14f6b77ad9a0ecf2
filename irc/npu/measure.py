"""Counts a task's cycles and memory traffic from its command words."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from irc.npu.cost import Work, dpu_cycles
from irc.npu.decode import decode
from irc.npu.decode.data import Element
from irc.tensor import ceil_div, round_up


def work_of(words: NDArray[np.uint64]) -> Work:
    body = decode(words).body
    read: Counter[str] = Counter()
    for walk in body.reads:
        read[walk.register.name] += walk.size
    features = read.pop("FEATURE_DATA_ADDR" if body.conv else "RDMA_SRC_BASE_ADDR", 0)
    weights = read.pop("DCOMP_ADDR0", 0)
    cycles = body.conv.mac_cycles if body.conv else 0
    written, dpu = sum(walk.size for walk in body.writes), body.dpu
    passes = dpu_cycles(dpu.output.area * dpu.output.channels, bool(dpu.ew.lut)) if dpu else 0
    return Work(cycles, features, weights, read.total(), written, passes)


def vendor_cycles(words: NDArray[np.uint64]) -> int:
    """Return the cycles that rknn-toolkit2 would report, by a formula inferred from its logs.

    The formula counts only convolutions. It is for comparing with that compiler, not for predicting
    time.
    """
    conv = decode(words).body.conv
    if conv is None:
        return 0
    filter, pixels = conv.filter, round_up(conv.y.outputs * conv.x.outputs, 16)
    taps = filter.height * filter.width
    if filter.depthwise:
        return pixels * taps * ceil_div(filter.channels, 64)
    least = 4 if conv.element is Element.INT8 else 2
    steps = max(taps * ceil_div(filter.channels, filter.channel_group), least)
    return pixels * steps * ceil_div(filter.kernels, filter.output_group)
