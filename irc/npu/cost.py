"""The cost model of NPU tasks and host steps. All its times are estimates, not measurements."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from irc.npu.cubes import Grid
from irc.npu.layout import ATOM
from irc.npu.tasks import ConvSpec, PoolSpec, Port, Spec, extents
from irc.npu.weights import channel_group, depthwise_group, kernel_group
from irc.options import Driver
from irc.tensor import DType, ceil_div

# The DPU's rates come from the vendor's profiler, and from Swish layers that others timed.
_OUTPUTS_A_CYCLE, _LOOKUPS_A_CYCLE = 8, 2
# On a server's core, numpy's kernels run at about 2,000 bytes a microsecond, packing and unpacking
# at 7,000 to 15,000, and a tiny step takes 10 microseconds. The board's Cortex-A76 is assumed to be
# alike. `benchmarks/host.py` measures these.
_HOST_STEP_US, _HOST_BYTES_PER_US, _PACKED_BYTES_PER_US = 10, 2000, 8000
# Packing is not vectorized where it looks a byte up in its colour's table, or where it joins short
# runs of interleaved channels into one atom.
_LOOKUPS_PER_US, _SHORT_RUNS_PER_US = 2500, 600
_HOST_OPERATIONS_PER_US = 4000  # the rate of numpy's float32 additions on data in the cache


class Work(NamedTuple):
    mac_cycles: int = 0
    input_bytes: int = 0
    weight_bytes: int = 0
    operand_bytes: int = 0
    output_bytes: int = 0
    dpu_cycles: int = 0

    @property
    def traffic(self) -> int:
        return self.input_bytes + self.weight_bytes + self.operand_bytes + self.output_bytes


def mac_cycles(
    dtype: DType, pixels: int, taps: int, channels: int, kernels: int, depthwise: bool
) -> int:
    """Return the cycles that the MAC array needs for a convolution.

    Each cycle multiplies one group of channels by one group of kernels, even if the groups are not
    full.
    """
    if depthwise:
        return pixels * taps * ceil_div(channels, depthwise_group(dtype))
    groups = ceil_div(channels, channel_group(dtype)) * ceil_div(kernels, kernel_group(dtype))
    return pixels * taps * groups


def dpu_cycles(outputs: int, looks_up: bool = False) -> int:
    return ceil_div(outputs, _LOOKUPS_A_CYCLE if looks_up else _OUTPUTS_A_CYCLE)


@lru_cache(maxsize=4096)
def planned_work(spec: Spec) -> Work:
    source, target = spec.input, spec.output
    if isinstance(spec, PoolSpec):
        return Work(input_bytes=source.nbytes, output_bytes=target.nbytes)
    operand = spec.pipeline.ew.operand
    sizes = extents(spec)
    if isinstance(operand, Grid):
        sizes[Port.OPERAND] = operand.nbytes
    operand_bytes = sum(sizes.get(port, 0) for port in (Port.OPERAND, Port.BS_TABLE, Port.BN_TABLE))
    dpu = dpu_cycles(target.area * target.channels, spec.pipeline.ew.lookup is not None)
    if not isinstance(spec, ConvSpec):
        return Work(0, source.nbytes, 0, operand_bytes, target.nbytes, dpu)
    taps = spec.rows.taps * spec.columns.taps
    return Work(
        mac_cycles(
            source.dtype, target.area, taps, source.channels, target.channels, spec.depthwise
        ),
        0 if spec.reuse is Port.INPUT else source.nbytes,
        0 if spec.reuse is Port.WEIGHTS else spec.weight_bytes,
        operand_bytes,
        target.nbytes,
        dpu,
    )


@dataclass(frozen=True)
class Timing:
    """The timing constants of the chip under one kernel driver.

    `benchmarks/calibration.py` fits the constants that are marked as fitted.

    The defaults are rknpu's. docs/reference/performance.md gives the source of each.
    """

    clock_mhz: float = 1000
    task_us: float = 2  # the time to start the next task of a chain; boards measure up to 0.9
    submit_us: float = 7  # the time to start a batch on one core
    barrier_us: float = 22  # the time to start a batch on several cores and wait for them all
    wake_us: float = 78  # the time from the end of a job until the host's thread resumes
    feature_bytes_per_us: float = 11_000  # fitted: the rate at which a convolution loads its input
    sweep_bytes_per_us: float = 11_000  # fitted: the rate of all the traffic of a task without MACs
    # The rate for a convolution's weights, tensor operand and output.
    stream_bytes_per_us: float = 16_000
    exposed: float = 0  # the share of min(MAC time, streaming time) that is not overlapped
    dram_bytes_per_us: float = 22_000

    def loading(self, nbytes: int) -> float:
        """Estimate the microseconds that a convolution needs to load `nbytes` of features."""
        return self._moving(nbytes, self.feature_bytes_per_us)

    def _moving(self, nbytes: int, bytes_per_us: float) -> float:
        """Return the microseconds to move `nbytes` at this rate, but at most one atom a cycle."""
        return nbytes / min(bytes_per_us, ATOM * self.clock_mhz)

    def task(self, work: Work) -> float:
        """Estimate a task's microseconds on one core.

        The features are loaded first, and all other transfers overlap with the MACs.
        """
        macs, dpu = work.mac_cycles / self.clock_mhz, work.dpu_cycles / self.clock_mhz
        if not macs:
            return self.task_us + max(self._moving(work.traffic, self.sweep_bytes_per_us), dpu)
        streams = self._moving(work.traffic - work.input_bytes, self.stream_bytes_per_us)
        busy = max(macs, streams) + self.exposed * min(macs, streams)
        return self.task_us + self.loading(work.input_bytes) + max(busy, dpu)

    def together(self, core_us: Iterable[float], traffic: int) -> float:
        """Estimate the microseconds of cores that run in parallel and share the DRAM bandwidth."""
        return max(*core_us, traffic / self.dram_bytes_per_us)


TIMINGS = {
    Driver.RKNPU: Timing(),
    # The stock kernel fixes the clock, and starts each task from the previous task's interrupt.
    Driver.ROCKET: Timing(
        clock_mhz=198,
        task_us=35,  # Fitted, as are the submit time, the rates and `exposed`.
        submit_us=17,
        barrier_us=17,
        feature_bytes_per_us=8300,
        sweep_bytes_per_us=8300,
        stream_bytes_per_us=8300,
        exposed=0.72,
        dram_bytes_per_us=17_000,
    ),
}


def host_us(nbytes: int, operations: float = 0) -> float:
    """Estimate a host step's microseconds. `nbytes` is the larger of its input and output."""
    return _HOST_STEP_US + nbytes / _HOST_BYTES_PER_US + operations / _HOST_OPERATIONS_PER_US


def packing_us(nbytes: int, lookups: int = 0, short_runs: int = 0) -> float:
    """Microseconds for one pack or unpack. `nbytes` is the larger of what it reads and writes."""
    scalar_us = lookups / _LOOKUPS_PER_US + short_runs / _SHORT_RUNS_PER_US
    return _HOST_STEP_US + nbytes / _PACKED_BYTES_PER_US + scalar_us
