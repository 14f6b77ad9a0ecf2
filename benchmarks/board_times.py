"""Lists times that others measured on RK3588 boards, each with the work that was timed.

R: gregordinary/rockchip-npu-notes and rocket-userspace. E: Ecazy/rockchip-npu-notes.
I: boydjohnson/iree-rocket. O: oRKLLM/ork-driver. V: `eval_perf` logs of the vendor's runtime, for
YOLOv5s in the K1 Pro board's manual (V1 to V7), for YOLOv8n in channyHuang's blog (V8, V9, V11,
V12), for YOLOv10 in THU-MIG/yolov10's tracker (V10, V13) and for Whisper's encoder in R (V14).
A time that the source gives as a range is the middle of it.
"""

import csv
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from irc.npu.cost import Work, dpu_cycles, mac_cycles
from irc.npu.layout import channel_alignment
from irc.tensor import DType, round_up

# rocket spends this long attaching the IOMMU for each job, unless the kernel is patched.
_IOMMU_ATTACH_US = 17.5


class Row(NamedTuple):
    name: str
    work: Work  # the work of one task
    measured_us: float
    clock_mhz: float = 1000
    tasks: int = 1  # the number of tasks on each core
    cores: int = 1
    restarted: bool = False  # whether the kernel starts each task itself, as stock rocket does
    submits: int = 0  # the number of submits that the measured time includes


def _convolution(
    dtype: DType,
    pixels: int,
    channels: int,
    kernels: int,
    size: int = 1,
    stride: int = 1,
    *,
    adds: bool = False,
    swish: bool = False,
    depthwise: bool = False,
) -> Work:
    outputs, kernels = pixels // stride**2, round_up(kernels, channel_alignment(dtype))
    written = outputs * kernels * dtype.itemsize
    return Work(
        mac_cycles(dtype, outputs, size**2, channels, kernels, depthwise),
        input_bytes=pixels * channels * dtype.itemsize,
        weight_bytes=size**2 * channels * (1 if depthwise else kernels) * dtype.itemsize,
        operand_bytes=written * adds,
        output_bytes=written,
        dpu_cycles=dpu_cycles(outputs * kernels, swish),
    )


def _half(*shape: int) -> Work:
    return _convolution(DType.FLOAT16, *shape)


_TILE, _TINY = _half(256, 384, 256), _half(8, 64, 16)
_JOB = Row("", _TILE, 0, 816, tasks=64, restarted=True, submits=1)
_LONE = _JOB._replace(tasks=1)
_TO_INT32 = _convolution(DType.INT8, 36, 3584, 1216)._replace(output_bytes=36 * 1216 * 4)

# rocket's constants are fitted to these rows. They come from open generators, so their exact tasks
# are known.
CALIBRATION = [
    _JOB._replace(name="R1 64 matmuls 256x384x256", measured_us=7680),
    _JOB._replace(name="R2 three such jobs", measured_us=23560, tasks=192, submits=3),
    *(
        _JOB._replace(
            name=f"R3 that job at 198 MHz, {cores} at once",
            measured_us=cores * 1e6 / jobs_a_second,
            clock_mhz=198,
            cores=cores,
        )
        for cores, jobs_a_second in ((1, 39.5), (2, 84.3), (3, 116.1))
    ),
    _LONE._replace(name="R4 matmul 8x64x16", work=_TINY, measured_us=54),
    _LONE._replace(
        name="R5 matmul 64x256x512", work=_half(64, 256, 512), measured_us=109 + _IOMMU_ATTACH_US
    ),
    _JOB._replace(name="R6 320 of R1's tasks", measured_us=62000, tasks=320),
    _JOB._replace(name="R6 the same, chained", measured_us=48000, tasks=320, restarted=False),
    _JOB._replace(name="R7 R6, timed again", measured_us=68000, tasks=320),
    _JOB._replace(name="R7 the same, chained", measured_us=46000, tasks=320, restarted=False),
    _LONE._replace(name="I1 the smallest job", work=_TINY, measured_us=48),
    _JOB._replace(
        name="I2 13 small tasks in 3 jobs", work=_TINY, measured_us=13 * 37, tasks=13, submits=3
    ),
    Row("E1 3x3, 64x32, 32 to 32", _half(64 * 32, 32, 32, 3), 52),
    Row("E2 3x3, 32x32, 64 to 64", _half(32 * 32, 64, 64, 3), 117),
    Row("E3 1x1, 64x64, 32 to 32", _half(64 * 64, 32, 32), 80),
    Row("O1 int8 matmul 36x3584x1216", _TO_INT32, 640),
]


def _layers(
    name: str,
    kernel: tuple[int, int],
    cases: list[tuple[int, int, int, int]],
    clock_mhz: float = 1000,
    **traits: bool,
) -> list[Row]:
    """Make a row for each int8 layer in `cases`.

    `kernel` is (size, stride), and each case is (side, channels, kernels, measured microseconds).
    """
    return [
        Row(
            f"{name}, {side}x{side}, {channels} to {kernels}",
            _convolution(DType.INT8, side**2, channels, kernels, *kernel, **traits),
            microseconds,
            clock_mhz,
        )
        for side, channels, kernels, microseconds in cases
    ]


def _streamed(values: int, operands: int, itemsize: int = 1) -> Work:
    nbytes = values * itemsize
    return Work(0, nbytes, 0, nbytes * (operands - 1), nbytes, dpu_cycles(values))


def read_layers(path: Path) -> dict[str, list[Row]]:
    """Read a CSV of timed layers, and group its one-core convolutions, adds and copies by set.

    The vendor's profiler submits each layer separately. A layer's tasks are unknown, so it is
    costed as one task.
    """
    sets = defaultdict(list)
    for row in csv.DictReader(path.read_text().splitlines()):
        op, dtype = row["op"], DType(row["dtype"])
        side, channels, *filter = (
            int(row[n]) for n in ("side", "channels", "kernels", "kernel", "stride")
        )
        if op.startswith(("conv", "depthwise")):
            traits = {"adds": "add" in op, "swish": "lut" in op, "depthwise": "depthwise" in op}
            work = _convolution(dtype, side**2, channels, *filter, **traits)
        elif op in ("add", "copy", "split", "concat"):
            work = _streamed(side**2 * channels, 1 + (op == "add"), dtype.itemsize)
        else:
            continue
        if row["cores"] == "1":
            sets[row["set"]].append(Row(op, work, float(row["us"]), submits=1))
    return dict(sets)


def _on_tokens(name: str, channels: int, kernels: int, microseconds: int, **traits: bool) -> Row:
    work = _convolution(DType.FLOAT16, 1000, channels, kernels, **traits)
    return Row(f"V14 1,000 tokens, {channels} to {kernels}{name}", work, microseconds)


# These rows are held out of the fit, because their exact tasks are unknown. Each layer is costed as
# one task, and R8's large product as tiles like R1's. V1 to V13 are in int8, and the rest are in
# float16.
# fmt: off
VALIDATION = [
    *_layers("V1 3x3 stride 2", (3, 2), [
        (320, 32, 64, 924), (160, 64, 128, 817), (80, 128, 256, 684), (40, 256, 512, 747)]),
    *_layers("V2 3x3 and add", (3, 1), [
        (160, 32, 32, 474), (80, 64, 64, 347), (40, 128, 128, 330), (20, 256, 256, 315)],
        adds=True),
    *_layers("V3 1x1", (1, 1), [
        (160, 64, 64, 645), (80, 128, 128, 365), (40, 256, 256, 235), (20, 512, 512, 206)]),
    *_layers("V4 1x1", (1, 1), [
        (160, 64, 32, 433), (80, 128, 64, 277), (40, 256, 128, 182), (20, 512, 256, 150)]),
    *_layers("V5 1x1", (1, 1), [(20, 1024, 512, 365)]),
    *_layers("V6 1x1", (1, 1), [(20, 256, 256, 101)]),
    *_layers("V7 6x6 stride 2", (6, 2), [(640, 3, 32, 4041)]),
    *_layers("V8 3x3 Swish", (3, 1), [
        (480, 16, 16, 3921), (240, 32, 32, 1211), (120, 64, 64, 721), (60, 128, 128, 725)],
        swish=True),
    *_layers("V9 1x1 Swish", (1, 1), [
        (480, 32, 32, 4204), (240, 64, 64, 2306), (120, 128, 128, 1230)], swish=True),
    *_layers("V10 depthwise 3x3 Swish", (3, 1), [
        (80, 128, 128, 703), (40, 128, 128, 290), (20, 256, 256, 224)],
        800, swish=True, depthwise=True),
    Row("V11 copy, 480x480, 32", _streamed(480**2 * 32, 1), 1195),
    Row("V12 add, 480x480, 16", _streamed(480**2 * 16, 2), 945),
    *_layers("V13 3x3 Swish", (3, 1), [(80, 128, 64, 758), (80, 64, 64, 454)], 800, swish=True),
    _on_tokens("", 512, 1536, 2330),
    _on_tokens(", add", 512, 512, 840, adds=True),
    _on_tokens(", Gelu", 512, 2048, 4650, swish=True),
    _on_tokens(", add", 2048, 512, 12100, adds=True),
    Row("V14 1,000 tokens of 512, times a number", _streamed(1000 * 512, 1, itemsize=2), 280),
    Row("R8 512x3840x4096 on rknpu, chained", _TILE, 38000, tasks=320, submits=1),
    Row("R8 the same, a submit for each task", _TILE, 72500, tasks=320, submits=320),
    Row("I3 7x7 stride 2, 224x224, 3 to 64", _half(224**2, 3, 64, 7, 2), 4000, 816),
    Row("I3 the same as 4x4, 112x112, 12 to 64", _half(112**2, 12, 64, 4), 1500, 816),
]
# fmt: on


class VendorNetwork(NamedTuple):
    """A whole int8 network on one core, without pre- or post-processing. It is held out."""

    measured_us: float  # from the frame rates in the README of airockchip/rknn_model_zoo
    modelled_us: (
        float  # the layers in rknn-toolkit2's log, costed by `reference_model.py`'s formula
    )


VENDOR_NETWORKS = {
    "mobilenet_v2": VendorNetwork(2220, 1970),
    "resnet50_v2": VendorNetwork(9080, 8130),
    "yolov8n_headless": VendorNetwork(13_600, 13_300),
}
