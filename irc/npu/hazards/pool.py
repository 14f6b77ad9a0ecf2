"""Hazards of the PPU. Past its limits it writes a whole, wrong output, and often hangs."""

from irc.npu.decode import Pool, Registers
from irc.npu.hazards.checks import Checks, Findings, expect
from irc.tensor import ceil_div

CHECKS = Checks[Pool]()

_MAX_WINDOW, _MAX_INPUT_WIDTH = 8, 8191
# Output widths known to work past the general limit, by the window and then the strides.
_WIDER = {(2, 2, 2, 2): 128, (1, 2, 1, 1): 256, (1, 3, 1, 1): 256}


@CHECKS.add("The PPU and its DMA must agree on the cube, and the output must fit the windows.")
def pool_mismatch(r: Registers, pool: Pool) -> Findings:
    twins = {
        f"PPU_RDMA.CUBE_IN_{axis}": r[f"PPU.CUBE_IN_{axis}"]
        for axis in ("HEIGHT", "WIDTH", "CHANNEL")
    }
    twins["PPU.CUBE_OUT_CHANNEL"] = r["PPU.CUBE_IN_CHANNEL"]
    twins["PPU_RDMA.IN_PRECISION"] = pool.element.bits // 8
    for axis, side, window in (("HEIGHT", "BOTTOM", pool.y), ("WIDTH", "RIGHT", pool.x)):
        padded = window.pad + window.size + r[f"PPU.PAD_{side}"]
        twins[f"PPU.CUBE_OUT_{axis}"] = (padded - window.kernel) // window.stride
    return expect(r, twins)


@CHECKS.add("A pooling window is at most 8 by 8.")
def pool_window(r: Registers, pool: Pool) -> Findings:
    for axis, window in (("HEIGHT", pool.y), ("WIDTH", pool.x)):
        if window.kernel > _MAX_WINDOW:
            yield f"{r.show(f'PPU.KERNEL_{axis}')}, a window of {window.kernel}"


@CHECKS.add("A pooling stride is no larger than its window.")
def pool_stride(r: Registers, pool: Pool) -> Findings:
    for axis, window in (("HEIGHT", pool.y), ("WIDTH", pool.x)):
        if window.stride > window.kernel:
            yield f"{r.show(f'PPU.KERNEL_STRIDE_{axis}')}, and {r.show(f'PPU.KERNEL_{axis}')}"


@CHECKS.add(
    "A pool's output is at most 64, 32 or 16 wide when up to 2, 4 or 8 windows share a row of its "
    "input, which is at most 8191 wide."
)
def pool_width(r: Registers, pool: Pool) -> Findings:
    y, x = pool.y, pool.x
    sharing = ceil_div(y.kernel, y.stride)
    general = 64 if sharing <= 2 else 32 if sharing <= 4 else 16
    limit = _WIDER.get((y.kernel, x.kernel, y.stride, x.stride), general)
    if x.outputs > limit:
        yield f"{r.show('PPU.CUBE_OUT_WIDTH')}, and this window allows a width of {limit}"
    if x.size > _MAX_INPUT_WIDTH:
        yield r.show("PPU.CUBE_IN_WIDTH")
