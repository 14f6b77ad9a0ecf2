"""The modes of the PPU."""

from irc.npu.decode import Pooling, Ppu
from irc.npu.modes.mode import INFERRED, REPORTED, Modes

POOLS = Modes[[Ppu]]()


@POOLS.add(REPORTED, "The PPU pools float16.", "npu-notes, allbilly")
def pool_float16(pool: Ppu) -> bool:
    return pool.element.is_float


@POOLS.add(REPORTED, "The PPU pools int8 or int16.", "npu-notes, allbilly")
def pool_integer(pool: Ppu) -> bool:
    return not pool.element.is_float


@POOLS.add(REPORTED, "The PPU takes an average.", "npu-notes, allbilly")
def pool_average(pool: Ppu) -> bool:
    return pool.method is Pooling.AVERAGE


@POOLS.add(REPORTED, "A pool's windows reach past its input.", "rocket-userspace, iree-rocket")
def pool_padding(pool: Ppu) -> bool:
    return pool.reads_padding


@POOLS.add(REPORTED, "The PPU reads rows or surfaces out of a larger cube.", "allbilly")
def pool_strided_input(pool: Ppu) -> bool:
    return pool.source.has_row_gaps or pool.source.has_surface_gaps


@POOLS.add(
    INFERRED,
    "The PPU's rows lie further apart than its surfaces, as when it pools along depth.",
    "both strides are free, but ran only in the usual order",
)
def pool_across_frames(pool: Ppu) -> bool:
    (walk,) = pool.source.walks
    return walk.rows > 1 and walk.planes > 1 and walk.row_stride > walk.plane_stride


@POOLS.add(
    REPORTED,
    "The PPU writes into the surfaces of a larger cube.",
    "iree-rocket; with the pitch rounded up to 4 atoms",
)
def pool_surface_pitch(pool: Ppu) -> bool:
    return pool.output.has_surface_gaps


@POOLS.add(REPORTED, "The PPU skips atoms after each output row.", "iree-rocket; in float16")
def pool_output_notch(pool: Ppu) -> bool:
    return pool.output.has_row_gaps


@POOLS.add(
    INFERRED,
    "The PPU multiplies an average by a reciprocal of 1 or more, as when it pools over one axis.",
    "TRM, and NVDLA's 17-bit float",
)
def pool_unit_reciprocal(pool: Ppu) -> bool:
    return any(reciprocal >= 1 for reciprocal in pool.reciprocals)


@POOLS.add(REPORTED, "The PPU pads an average with a value other than 0.", "iree-rocket")
def pool_other_pad(pool: Ppu) -> bool:
    return pool.method is Pooling.AVERAGE and pool.pad_value != 0
