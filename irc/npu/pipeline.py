"""Describes what the DPU does to each value: the stages BS, BN and EW, then the output
converter.
"""

from __future__ import annotations

import math
from enum import Enum
from typing import NamedTuple

import numpy as np

from irc.npu.cubes import Grid
from irc.tensor import Array

LOOKUP_SPAN = 16384  # the indexes that each of the LUT's two tables covers
RELU = math.inf  # A `ceiling` of this value clamps at zero and has no upper bound.


class Table(Enum):
    """Marks an operand that is read from a table in memory, with one value for each channel."""

    PER_CHANNEL = "per channel"


PER_CHANNEL = Table.PER_CHANNEL


class Stage(NamedTuple):
    """The settings of the DPU's BS or BN stage.

    BS computes `(x + add) * multiply`, and BN computes `x * multiply + add`. Both may then clamp.

    A table of addends holds 32-bit values, and a table of multipliers holds 16-bit values. Only BS
    can have both. Every 8 channels then take 64 bytes: 8 addends, 8 weight zero points and 8
    multipliers.
    """

    add: float | Table | None = None
    multiply: float | Table | None = None
    negatives_only: bool = False  # whether only negative values are multiplied, as in PReLU
    shift: int = 0  # for integers, the rounding right shift that follows the multiplication
    ceiling: float | None = None  # if set, the result is clamped to 0..ceiling
    centres_weights: bool = False  # whether the weights' zero points in the table are applied

    @property
    def table_bytes(self) -> int:
        """The bytes that the stage's table needs for each channel."""
        adds, multiplies = self.add is PER_CHANNEL, self.multiply is PER_CHANNEL
        return 8 if adds and multiplies else 4 * adds + 2 * multiplies


def requantization_table(addends: Array, weight_zero_points: Array, multipliers: Array) -> Array:
    """Pack per-channel addends, weight zero points and multipliers into a BS table.

    The number of channels must be a multiple of 8.
    """
    columns = (addends.astype("<i4"), -weight_zero_points.astype("<i2"), multipliers.astype("<i2"))
    return np.hstack([column.reshape(-1, 8).view(np.uint8) for column in columns]).reshape(-1)


class Operation(Enum):
    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"


class Rescale(NamedTuple):
    """An integer conversion that multiplies by `scale / 2**shift`, rounds, and adds `offset`."""

    scale: int = 1
    shift: int = 0
    offset: int = 0


class Lookup(NamedTuple):
    """The contents of the DPU's lookup table.

    Its two halves each have 513 entries, 32 indices apart, and meet at the index `middle`. Beyond
    their ends the function is constant.
    """

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    middle: int = 0

    @staticmethod
    def of(entries: Array) -> Lookup:
        """Split 1025 samples into the two halves, which share the middle sample."""
        values = entries.astype(int).tolist()
        return Lookup(tuple(values[:513]), tuple(values[512:]))


class Combine(NamedTuple):
    """The settings of the DPU's EW stage.

    The stage does a lookup, or one binary operation with a tensor, a per-channel table or a scalar.
    It may then clamp to 0..ceiling.
    """

    operation: Operation | None = None
    operand: Grid | Table | float | None = None
    ceiling: float | None = None
    lookup: Lookup | None = None
    rescale: Rescale | None = None  # the conversion of an int8 operand; its offset is added first


class Pipeline(NamedTuple):
    bs: Stage = Stage()
    bn: Stage = Stage()
    ew: Combine = Combine()
    output: Rescale = Rescale()  # Floats use only the offset, and only after a lookup.
    # For float16, this is subtracted from the result's exponent field, so the result must be above
    # zero.
    minus_exponent: int = 0
    # Whether a lookup's results are the bits of float16 numbers, which are then written as int16.
    writes_bits: bool = False
