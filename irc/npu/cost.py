"""What a task costs. Every time here is an estimate: nothing has been timed on a board."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from irc.npu.cubes import Grid
from irc.npu.tasks import ConvSpec, PoolSpec, Port, Spec
from irc.npu.weights import channel_group, depthwise_group, kernel_group
from irc.tensor import DType, ceil_div


class Work(NamedTuple):
    mac_cycles: int = 0
    input_bytes: int = 0
    weight_bytes: int = 0
    operand_bytes: int = 0
    output_bytes: int = 0

    @property
    def traffic(self) -> int:
        return self.input_bytes + self.weight_bytes + self.operand_bytes + self.output_bytes


def mac_cycles(
    dtype: DType, pixels: int, taps: int, channels: int, kernels: int, depthwise: bool
) -> int:
    """A cycle multiplies one group of channels by one of kernels, however short they are."""
    if depthwise:
        return pixels * taps * ceil_div(channels, depthwise_group(dtype))
    groups = ceil_div(channels, channel_group(dtype)) * ceil_div(kernels, kernel_group(dtype))
    return pixels * taps * groups


@lru_cache(maxsize=4096)
def planned_work(spec: Spec) -> Work:
    source, target = spec.input, spec.output
    if isinstance(spec, PoolSpec):
        return Work(input_bytes=source.nbytes, output_bytes=target.nbytes)
    operand = spec.pipeline.ew.operand
    operand_bytes = operand.nbytes if isinstance(operand, Grid) else 0
    if not isinstance(spec, ConvSpec):
        return Work(0, source.nbytes, 0, operand_bytes, target.nbytes)
    taps = spec.rows.taps * spec.columns.taps
    return Work(
        mac_cycles(
            source.dtype, target.area, taps, source.channels, target.channels, spec.depthwise
        ),
        0 if spec.reuse is Port.INPUT else source.nbytes,
        0 if spec.reuse is Port.WEIGHTS else spec.weight_bytes,
        operand_bytes,
        target.nbytes,
    )


@dataclass(frozen=True)
class Timing:
    """Features load before the MACs start; weights, operands and output overlap with them."""

    clock_mhz: float = 1000
    task_us: float = 20
    core_bytes_per_us: float = 11_000
    dram_bytes_per_us: float = 17_000
    host_bytes_per_us: float = 2_000

    def task(self, work: Work) -> float:
        """Microseconds on one core."""
        rate = self.core_bytes_per_us
        streamed = max(work.weight_bytes, work.operand_bytes + work.output_bytes) / rate
        busy = max(work.mac_cycles / self.clock_mhz, streamed)
        return self.task_us + work.input_bytes / rate + busy

    def host(self, copied_bytes: int) -> float:
        """Microseconds for the host to pack, unpack or compute that many bytes."""
        return copied_bytes / self.host_bytes_per_us

    def together(self, core_us: Iterable[float], traffic: int) -> float:
        """Microseconds for cores that work side by side and share the DRAM."""
        return max(*core_us, traffic / self.dram_bytes_per_us)


TIMING = Timing()
