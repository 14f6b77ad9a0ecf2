"""What the DPU does to each value on its way out: BS, BN, EW, then the output converter."""

from __future__ import annotations

import math
from enum import Enum
from typing import NamedTuple

import numpy as np

from irc.npu.cubes import Grid
from irc.tensor import Array

LOOKUP_SPAN = 16384  # the indexes that each of the LUT's two tables covers
RELU = math.inf  # as a `ceiling`: clamp at zero, and not above


class Table(Enum):
    """An operand that is read from memory, one value for each channel."""

    PER_CHANNEL = "per channel"


PER_CHANNEL = Table.PER_CHANNEL


class Stage(NamedTuple):
    """BS computes `(x + add) * multiply` and BN `x * multiply + add`; both may then clamp.

    A table to add holds 32-bit values, one to multiply by 16-bit ones. With both, which only BS
    allows, each 8 channels take 64 bytes: 8 addends, 8 weight zero points and 8 multipliers.
    """

    add: float | Table | None = None
    multiply: float | Table | None = None
    negatives_only: bool = False  # PReLU: multiply only what is below zero
    shift: int = 0  # integers: the product's rounding right shift
    ceiling: float | None = None  # clamp to 0..ceiling
    centres_weights: bool = False  # the table's weight zero points are used

    @property
    def table_bytes(self) -> int:
        """For each channel."""
        adds, multiplies = self.add is PER_CHANNEL, self.multiply is PER_CHANNEL
        return 8 if adds and multiplies else 4 * adds + 2 * multiplies


def requantization_table(addends: Array, weight_zero_points: Array, multipliers: Array) -> Array:
    """The bytes of a table with all three columns, for a multiple of 8 channels."""
    columns = (addends.astype("<i4"), -weight_zero_points.astype("<i2"), multipliers.astype("<i2"))
    return np.hstack([column.reshape(-1, 8).view(np.uint8) for column in columns]).reshape(-1)


class Operation(Enum):
    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"


class Rescale(NamedTuple):
    """Multiplying an integer by `scale / 2**shift`, with rounding, and adding an offset."""

    scale: int = 1
    shift: int = 0
    offset: int = 0


class Lookup(NamedTuple):
    """Two tables of 513 entries, 32 indexes apart, that meet at `middle` and are flat beyond."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    middle: int = 0

    @staticmethod
    def of(entries: Array) -> Lookup:
        """From all 1025: the tables share the one in the middle."""
        values = entries.astype(int).tolist()
        return Lookup(tuple(values[:513]), tuple(values[512:]))


class Combine(NamedTuple):
    """The EW stage: a lookup or one operation with a tensor, a table or a number; then a clamp."""

    operation: Operation | None = None
    operand: Grid | Table | float | None = None
    ceiling: float | None = None
    lookup: Lookup | None = None
    rescale: Rescale | None = None  # of an int8 operand; the offset is added first


class Pipeline(NamedTuple):
    bs: Stage = Stage()
    bn: Stage = Stage()
    ew: Combine = Combine()
    output: Rescale = Rescale()  # floats take only the offset, and only behind a lookup
    minus_exponent: int = 0  # float16: lowers the result's exponent field, so it must be above zero
