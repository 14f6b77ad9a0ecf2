"""Sets the registers of the PPU, the pooling unit, and of its DMA block."""

import math

from irc.npu.encoder.template import Settings, float_bits, twos_complement
from irc.npu.tasks import Pooling, PoolSpec, Port, WindowSpec
from irc.tensor import DType

_ONE = 1 << 16  # The reciprocal registers represent 1.0 by this value.
_BURST_LENGTH = 3


def set_ppu(settings: Settings, spec: PoolSpec) -> None:
    _set_cubes(settings, spec)
    rows, columns = spec.rows, spec.columns
    settings.set("PPU.OPERATION_MODE_CFG", POOLING_METHOD=spec.method.value, FLYING_MODE=1)
    settings.set(
        "PPU.POOLING_KERNEL_CFG",
        KERNEL_WIDTH=columns.taps - 1,
        KERNEL_HEIGHT=rows.taps - 1,
        KERNEL_STRIDE_WIDTH=_stride(columns, spec.output.width) - 1,
        KERNEL_STRIDE_HEIGHT=_stride(rows, spec.output.height) - 1,
    )
    settings.set(
        "PPU.POOLING_PADDING_CFG",
        PAD_LEFT=columns.before,
        PAD_TOP=rows.before,
        PAD_RIGHT=_trailing_pad(columns, spec.input.width, spec.output.width),
        PAD_BOTTOM=_trailing_pad(rows, spec.input.height, spec.output.height),
    )
    floats = spec.input.dtype is DType.FLOAT16
    if spec.method is Pooling.MAXIMUM:
        padding = float_bits(-math.inf, 16) if floats else twos_complement(-128, 19)
    else:
        padding = twos_complement(spec.pad_value, 19)
        for axis, divisor in zip(("HEIGHT", "WIDTH"), spec.divisors, strict=True):
            settings.set_value(f"PPU.RECIP_KERNEL_{axis}", _reciprocal(divisor, floats))
    settings.set_value("PPU.PADDING_VALUE_1_CFG", padding)


def _set_cubes(settings: Settings, spec: PoolSpec) -> None:
    source, target = spec.input, spec.output
    assert target.has_dense_rows
    cubes = {
        "PPU.DATA_CUBE_IN": source,
        "PPU_RDMA.RDMA_CUBE_IN": source,
        "PPU.DATA_CUBE_OUT": target,
    }
    for prefix, cube in cubes.items():
        settings.set_value(f"{prefix}_WIDTH", cube.width - 1)
        settings.set_value(f"{prefix}_HEIGHT", cube.height - 1)
        settings.set_value(f"{prefix}_CHANNEL", cube.channels - 1)
    settings.point("PPU_RDMA.RDMA_SRC_BASE_ADDR", Port.INPUT)
    settings.set_value("PPU_RDMA.RDMA_SRC_LINE_STRIDE", source.row_pitch)
    settings.set_value("PPU_RDMA.RDMA_SRC_SURF_STRIDE", source.surface_pitch)
    settings.set_value("PPU_RDMA.RDMA_DATA_FORMAT", source.dtype.itemsize)
    settings.point("PPU.DST_BASE_ADDR", Port.OUTPUT)
    settings.set_value("PPU.DST_SURF_STRIDE", target.surface_pitch)
    precision = 2 if source.dtype is DType.FLOAT16 else 0
    settings.set("PPU.DATA_FORMAT", PROC_PRECISION=precision, INDEX_ADD=target.surface_pitch)
    settings.set("PPU.MISC_CTRL", BURST_LEN=_BURST_LENGTH)


def _stride(window: WindowSpec, outputs: int) -> int:
    """Return the stride to program, which is the window's size if there is only one output.

    Sources have run a single window only with that stride, so that no second window starts inside
    it.
    """
    return window.stride if outputs > 1 else window.taps


def _trailing_pad(window: WindowSpec, inputs: int, outputs: int) -> int:
    """Return the trailing pad, counting only the positions that the last window covers."""
    return max(0, (outputs - 1) * window.stride + window.taps - window.before - inputs)


def _reciprocal(divisor: float, floats: bool) -> int:
    """Encode `1 / divisor` for an average's reciprocal register.

    The float form is like float16 with one more exponent bit, so that it can hold 65536.
    """
    return float_bits(_ONE / divisor / 2, 16) + (1 << 10) if floats else int(_ONE / divisor)
