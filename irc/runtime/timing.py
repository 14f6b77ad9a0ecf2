"""Defines the measured times of each layer that `Session.profile` returns."""

import time
from dataclasses import dataclass

from irc.program.program import Layer
from irc.tensor import Array


@dataclass
class LayerTime:
    """One layer's measured wall-clock microseconds. Simulator times say nothing about the chip."""

    layer: Layer
    npu_us: float = 0.0  # the time from submitting the layer's tasks to their end
    host_us: float = 0.0  # the time of the layer's operator on the CPU
    packing_us: float = 0.0  # the time to convert and copy data to and from the NPU's memory

    @property
    def total_us(self) -> float:
        return self.npu_us + self.host_us + self.packing_us


@dataclass(frozen=True)
class Profile:
    device: str
    outputs: dict[str, Array]
    layers: tuple[LayerTime, ...]  # one entry for each of `Program.layers`


def microseconds_since(start: float) -> float:
    """Return the microseconds since `start`, which is a reading of `time.perf_counter`."""
    return (time.perf_counter() - start) * 1e6
