"""Checks the hazards of the PPU.

Beyond its limits the PPU writes wrong results, and often hangs.
"""

import numpy as np

from irc.npu.decode import Element, Pooling, Ppu, Registers
from irc.npu.hazards.checks import Checks, Findings, expect
from irc.tensor import FLOAT16_MAX

CHECKS = Checks[Ppu]()

_MAX_WINDOW, _MAX_INPUT_WIDTH, _MAX_INT8_HALVED_WIDTH = 8, 8191, 65
# These output widths are known to work although they exceed the general limit. The key is the
# window's height and width, followed by its strides.
_WIDER = {(2, 2, 2, 2): 128, (1, 2, 1, 1): 256, (1, 3, 1, 1): 256}


@CHECKS.add("The PPU and its DMA must agree on the cube, and the output must fit the windows.")
def pool_mismatch(r: Registers, pool: Ppu) -> Findings:
    expected = {
        f"PPU_RDMA.CUBE_IN_{axis}": r[f"PPU.CUBE_IN_{axis}"]
        for axis in ("HEIGHT", "WIDTH", "CHANNEL")
    }
    expected["PPU.CUBE_OUT_CHANNEL"] = r["PPU.CUBE_IN_CHANNEL"]
    expected["PPU_RDMA.IN_PRECISION"] = pool.element.bits // 8
    for axis, side, window in (("HEIGHT", "BOTTOM", pool.y), ("WIDTH", "RIGHT", pool.x)):
        padded = window.pad + window.size + r[f"PPU.PAD_{side}"]
        expected[f"PPU.CUBE_OUT_{axis}"] = (padded - window.kernel) // window.stride
    return expect(r, expected)


@CHECKS.add("A pooling window is at most 8 by 8.")
def pool_window(r: Registers, pool: Ppu) -> Findings:
    for axis, window in (("HEIGHT", pool.y), ("WIDTH", pool.x)):
        if window.kernel > _MAX_WINDOW:
            yield f"{r.show(f'PPU.KERNEL_{axis}')}, a window of {window.kernel}"


@CHECKS.add("A pooling stride is no larger than its window.")
def pool_stride(r: Registers, pool: Ppu) -> Findings:
    for axis, window in (("HEIGHT", pool.y), ("WIDTH", pool.x)):
        if window.stride > window.kernel:
            yield f"{r.show(f'PPU.KERNEL_STRIDE_{axis}')}, and {r.show(f'PPU.KERNEL_{axis}')}"


@CHECKS.add(
    "A pool's output is at most 64, 32 or 16 wide when up to 2, 4 or 8 windows share a row of its "
    "input, which is at most 8191 wide."
)
def pool_width(r: Registers, pool: Ppu) -> Findings:
    x, limit = pool.x, _WIDER.get(pool.geometry, pool.widest_output)
    if x.outputs > limit:
        yield f"{r.show('PPU.CUBE_OUT_WIDTH')}, and this window allows a width of {limit}"
    if x.size > _MAX_INPUT_WIDTH:
        yield r.show("PPU.CUBE_IN_WIDTH")


@CHECKS.add("An int8 pool of 2 x 2 and stride 2 is at most 65 wide; at 128 it came out shifted.")
def pool_int8_width(r: Registers, pool: Ppu) -> Findings:
    halves_int8 = pool.element is Element.INT8 and pool.geometry == (2, 2, 2, 2)
    if halves_int8 and pool.x.outputs > _MAX_INT8_HALVED_WIDTH:
        yield r.show("PPU.CUBE_OUT_WIDTH")


@CHECKS.add(
    "Windows that overlap must reach the last row of a pool's input. Otherwise its own output is "
    "right, but a later job can hang."
)
def pool_unread_row(r: Registers, pool: Ppu) -> Findings:
    y = pool.y
    if y.kernel > y.stride and (read := y.span - y.pad) < y.size:
        yield f"{r.show('PPU.CUBE_IN_HEIGHT')}, and the windows read {read} of those {y.size} rows"


@CHECKS.add("A pooling window that holds only padding hangs the core.")
def pool_empty_window(r: Registers, pool: Ppu) -> Findings:
    for before, after, window in (("TOP", "BOTTOM", pool.y), ("LEFT", "RIGHT", pool.x)):
        for side, pad in ((before, window.pad), (after, window.span - window.pad - window.size)):
            if pad >= window.kernel:
                yield f"{r.show(f'PPU.PAD_{side}')}, for a window of {window.kernel}"


@CHECKS.add(
    "A maximum or a minimum ignores its pad value, so that must be one which could never win. Any "
    "other border belongs in memory."
)
def pool_pad_ignored(r: Registers, pool: Ppu) -> Findings:
    if pool.method is not Pooling.AVERAGE and pool.reads_padding and _pad_could_win(pool):
        yield f"{r.show('PPU.PAD_VALUE_0')} ({pool.pad_value:#x})"


def _pad_could_win(pool: Ppu) -> bool:
    dtype, is_maximum = np.dtype(str(pool.element)), pool.method is Pooling.MAX
    pad = float(np.array([pool.pad_value], "<u4").view(dtype)[0])
    if pool.element.is_float:
        return pad > -FLOAT16_MAX if is_maximum else pad < FLOAT16_MAX
    return pad != (np.iinfo(dtype).min if is_maximum else np.iinfo(dtype).max)
