"""Element types (`DType`), axis formats (`Format`), tensor types and typed arrays."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from irc import hifloat8

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

INT64_MAX = (1 << 63) - 1
FLOAT16_MAX = 65504
FLOAT16_LEAST_NORMAL = 2.0**-14
UNKNOWN_DIM = -1
UNKNOWN_RANK: Shape = (-2,)

NamedEnumT = TypeVar("NamedEnumT", bound="NamedEnum")


class NamedEnum(str, Enum):
    """An enumeration whose members print as their string values, and compare equal to them."""

    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def named(cls: type[NamedEnumT], word: object) -> NamedEnumT | None:
        """Return the member whose value is `word`, ignoring case, or None if there is none."""
        if isinstance(word, cls) or not isinstance(word, str):
            return word if isinstance(word, cls) else None
        return next((member for member in cls if member.value.lower() == word.lower()), None)


class DType(NamedEnum):
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    HIFLOAT8 = "hifloat8"
    INT8 = "int8"
    UINT8 = "uint8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    BOOL = "bool"

    @classmethod
    def named(cls, word: object) -> DType | None:
        """Look up a dtype by name, numpy dtype, CANN name (`DT_FLOAT16`) or short name (`fp16`)."""
        if isinstance(word, type) and issubclass(word, np.generic):
            word = word.__name__
        if isinstance(word, np.dtype):
            word = word.name
        if not isinstance(word, str):
            return None
        spelling = word.lower().removeprefix("dt_")
        return super().named(_DTYPE_ALIASES.get(spelling, spelling))

    @staticmethod
    def of(array: Array) -> DType:
        """Return the dtype of a numpy array. An array of hifloat8 codes is reported as uint8."""
        return DType(array.dtype.name)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The numpy dtype in which arrays of this dtype are stored."""
        kind: Any = np.uint8 if self is DType.HIFLOAT8 else self.value
        if self is DType.BFLOAT16:
            import ml_dtypes  # The import is slow, and most models never need it.

            kind = ml_dtypes.bfloat16
        stored: np.dtype[Any] = np.dtype(kind)
        return stored

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return "float" in self.value

    @property
    def is_integer(self) -> bool:
        return "int" in self.value

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest value of the dtype. For floats these are the infinities."""
        if self.is_integer:
            limits = np.iinfo(self.numpy)
            return limits.min, limits.max
        return (-math.inf, math.inf) if self.is_float else (False, True)

    @property
    def of_products(self) -> DType:
        """The result dtype of a convolution or matrix product whose operands have this dtype."""
        return DType.INT32 if self is DType.INT8 else self

    def widen(self, array: Array) -> Array:
        """Convert stored elements, exactly, to a dtype for computing: float32, float64 or int64."""
        if self is DType.HIFLOAT8:
            return hifloat8.decode(array)
        if self in (DType.FLOAT16, DType.BFLOAT16):
            return array.astype(np.float32)
        return array.astype(np.int64, copy=False) if self.is_integer else array

    def narrow(self, values: Array) -> Array:
        """Convert values to this dtype's storage form.

        Floats round once and overflow to infinity; integers wrap around.
        """
        values = np.asarray(values)
        if self is DType.HIFLOAT8:
            return hifloat8.encode(values.astype(np.float64))
        if self.is_integer and values.dtype.kind == "f":
            values = _truncated(values, DType.INT64 if self is DType.INT64 else DType.INT32)
        with np.errstate(over="ignore", invalid="ignore"):
            return values.astype(self.numpy, copy=False)


def _truncated(floats: Array, dtype: DType) -> Array:
    """Truncate floats to integers, saturating and mapping NaN to 0.

    A plain cast would give different results on different processors.
    """
    least, most = map(dtype.numpy.type, dtype.bounds)
    if least < floats.min(initial=0) and floats.max(initial=0) < most:
        return floats.astype(dtype.numpy)
    inside = np.where((least < floats) & (floats < most), floats, 0).astype(dtype.numpy)
    return np.where(floats <= least, least, np.where(floats >= most, most, inside))


_DTYPE_ALIASES = {
    alias: dtype
    for dtype, aliases in {
        DType.FLOAT16: "fp16 f16 half",
        DType.BFLOAT16: "bf16",
        DType.FLOAT32: "fp32 f32 float",
        DType.FLOAT64: "fp64 f64 double",
        DType.HIFLOAT8: "hif8",
        DType.INT8: "i8",
        DType.UINT8: "u8",
        DType.INT16: "i16",
        DType.INT32: "i32",
        DType.INT64: "i64",
    }.items()
    for alias in aliases.split()
}


class Format(NamedEnum):
    """The meaning of each axis of a tensor. In a filter, N is the output channels."""

    ND = "ND"
    NCHW = "NCHW"
    NHWC = "NHWC"
    HWCN = "HWCN"
    NCDHW = "NCDHW"
    NDHWC = "NDHWC"
    DHWCN = "DHWCN"
    DHWNC = "DHWNC"

    @classmethod
    def named(cls, word: object) -> Format | None:
        """Look up a format by name in any case, with or without CANN's prefix (`FORMAT_NCDHW`)."""
        return super().named(
            word.upper().removeprefix("FORMAT_") if isinstance(word, str) else word
        )

    @staticmethod
    def channels_first(rank: int) -> Format:
        """Return NCHW for rank 4, NCDHW for rank 5, and ND for any other rank."""
        return {4: Format.NCHW, 5: Format.NCDHW}.get(rank, Format.ND)

    def permutation_to(self, other: Format) -> Shape:
        """Return the permutation that transposes a tensor from this format to `other`."""
        return tuple(self.value.index(axis) for axis in other.value)


@dataclass(frozen=True, slots=True)
class TensorType:
    """A tensor's dtype, shape and format, written `dtype[dims] FORMAT`.

    The shape is logical, and says nothing about the layout in the NPU's memory.
    """

    dtype: DType
    shape: Shape
    format: Format = Format.ND

    @property
    def has_rank(self) -> bool:
        return self.shape != UNKNOWN_RANK

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return all(dim >= 0 for dim in self.shape)

    @property
    def size(self) -> int:
        """The number of elements. It is meaningful only if the shape is static."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def dim(self, axis: str) -> int:
        """Return the size of the axis with the letter `axis` in the format, such as "C"."""
        return self.shape[self.format.value.index(axis)] if self.has_rank else UNKNOWN_DIM

    def admits(self, shape: Shape) -> bool:
        """Whether `shape` matches this type's rank and all of its known dims."""
        if not self.has_rank:
            return True
        return len(shape) == self.rank and all(
            known in (UNKNOWN_DIM, dim) for known, dim in zip(self.shape, shape, strict=True)
        )

    def with_dtype(self, dtype: DType) -> TensorType:
        return replace(self, dtype=dtype)

    def with_shape(self, shape: Shape) -> TensorType:
        return replace(self, shape=shape)

    def __str__(self) -> str:
        suffix = "" if self.format is Format.ND else f" {self.format}"
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]{suffix}"


@dataclass(frozen=True, slots=True)
class Tensor:
    """A numpy array in its storage form, with the static type that says how to interpret it."""

    type: TensorType
    array: Array

    @property
    def values(self) -> Array:
        """The elements, widened to a dtype that numpy can compute in."""
        return self.type.dtype.widen(self.array)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
