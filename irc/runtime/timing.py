"""Measured time, layer by layer."""

import time
from dataclasses import dataclass

from irc.program.program import Layer
from irc.tensor import Array


@dataclass
class LayerTime:
    """Wall-clock microseconds. On the simulator they say nothing of the chip."""

    layer: Layer
    npu_us: float = 0.0  # its tasks, from submission to the end of the wait
    host_us: float = 0.0  # its operator on the CPU
    packing_us: float = 0.0  # converting and copying into and out of the NPU's memory

    @property
    def total_us(self) -> float:
        return self.npu_us + self.host_us + self.packing_us


@dataclass(frozen=True)
class Profile:
    device: str
    outputs: dict[str, Array]
    layers: tuple[LayerTime, ...]  # one for each of `Program.layers`


def microseconds_since(start: float) -> float:
    """`start` is a reading of `time.perf_counter`."""
    return (time.perf_counter() - start) * 1e6
