"""The modes of the PPU."""

from irc.npu.decode import Element, Pool, Pooling
from irc.npu.modes.mode import COMPOSED, INFERRED, REPORTED, Modes

POOLS = Modes[[Pool]]()

_REPORTED_PADS = {
    (Pooling.MAX, Element.FLOAT16): 0xFC00,  # minus infinity
    (Pooling.MAX, Element.INT8): 0x7FF80,  # -128, in 19 bits
    (Pooling.AVERAGE, Element.FLOAT16): 0,
    (Pooling.AVERAGE, Element.INT8): 0,
}


@POOLS.add(REPORTED, "The PPU in float16.", "npu-notes, allbilly")
def pool_float16(pool: Pool) -> bool:
    return pool.element.is_float


@POOLS.add(REPORTED, "The PPU in int8 or int16.", "npu-notes, allbilly")
def pool_integer(pool: Pool) -> bool:
    return not pool.element.is_float


@POOLS.add(REPORTED, "The PPU reads rows or surfaces out of a larger cube.", "allbilly")
def pool_strided_input(pool: Pool) -> bool:
    return pool.source.has_row_gaps or pool.source.has_surface_gaps


@POOLS.add(
    INFERRED,
    "The PPU's rows lie further apart than its surfaces, as when it pools along depth.",
    "both strides are free, but ran only in the usual order",
)
def pool_across_frames(pool: Pool) -> bool:
    (walk,) = pool.source.walks
    return walk.rows > 1 and walk.planes > 1 and walk.row_stride > walk.plane_stride


@POOLS.add(
    COMPOSED,
    "The PPU writes into the surfaces of a larger cube.",
    "the vendor rounds the pitch up; dense surfaces ran",
)
def pool_surface_pitch(pool: Pool) -> bool:
    return pool.output.has_surface_gaps


@POOLS.add(INFERRED, "The PPU skips atoms after each output row.", "by analogy with the DPU")
def pool_output_notch(pool: Pool) -> bool:
    return pool.output.has_row_gaps


@POOLS.add(INFERRED, "An average with a reciprocal of 1 or more.", "TRM, and NVDLA's 17-bit float")
def pool_unit_reciprocal(pool: Pool) -> bool:
    return any(reciprocal >= 1 for reciprocal in pool.reciprocals)


@POOLS.add(
    INFERRED,
    "A pool is padded with other than the least value for a maximum, or 0 for an average.",
    "padding is taken to count like any value",
)
def pool_other_pad(pool: Pool) -> bool:
    return pool.reads_padding and pool.pad_value != _REPORTED_PADS.get((pool.method, pool.element))
