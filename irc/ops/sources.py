"""Data and Const, the operators without inputs, which stand for graph inputs and constants."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from irc.data.arrays import SEEDS, fit, random_array
from irc.data.limits import check_tensor_size
from irc.diagnostics import error
from irc.ops.base import Op, operator
from irc.tensor import Array, DType, Format, TensorType

_VECTOR_BOUND = 0.1


@operator
class Data(Op):
    """An input of the graph."""

    type: TensorType

    def infer(self) -> TensorType:
        return self.type


@dataclass(frozen=True)
class Seeded:
    """The source of a constant whose elements are generated from a random seed on each use."""

    seed: int


@dataclass(frozen=True, eq=False, repr=False)
class Held:
    """The source of a constant held in memory, with the file that it came from, if any."""

    array: Array
    file: Path | None = None
    key: str | None = None


@operator
class Const(Op):
    """A constant tensor, given by `value=`, `file=`, `seed=` or `base64=`."""

    type: TensorType
    source: Seeded | Held

    @staticmethod
    def of(array: Array, format: Format = Format.ND, dtype: DType | None = None) -> Const:
        """Make a constant of `array`, which must already be in the storage form of `dtype`."""
        type = TensorType(dtype or DType.of(array), array.shape, format)
        return Const(type=type, source=Held(np.asarray(array)))

    @staticmethod
    def filled(type: TensorType, value: float) -> Const:
        """Make a constant in which every element is `value`. Only one element is stored."""
        check_constant_type(type)
        element = fit(value, type.with_shape(()), "the value", "const")
        return Const(type=type, source=Held(np.broadcast_to(element, type.shape)))

    @staticmethod
    def seeded(type: TensorType, seed: int) -> Const:
        """Make a constant of random values that depend only on the seed and the type."""
        check_constant_type(type)
        if seed not in SEEDS:
            raise error("const-seed", f"a seed is from 0 to {SEEDS[-1]}, not {seed}")
        return Const(type=type, source=Seeded(seed))

    @property
    def stored(self) -> Array:
        """The constant's elements in their storage dtype. The array must not be modified."""
        if isinstance(self.source, Held):
            return np.broadcast_to(self.source.array, self.type.shape)
        bound = _random_bound(self.type)
        return random_array(self.type, np.random.RandomState(self.source.seed), -bound, bound)

    @cached_property
    def fill(self) -> Array | None:
        """The value of every element, if the constant is in memory and uniform; otherwise None."""
        return _only_element(self.stored) if isinstance(self.source, Held) else None

    @cached_property
    def digest(self) -> str:
        """A hash of the dtype, the shape and the elements, which ignores the constant's source."""
        array = self.stored
        element = _only_element(array)
        content = np.ascontiguousarray(array if element is None else element)
        digest = hashlib.sha256(str(TensorType(self.type.dtype, self.type.shape)).encode())
        digest.update(content.reshape(-1).view(np.uint8).data)
        return digest.hexdigest()[:32]

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, Const) or self.type != other.type:
            return False
        if isinstance(self.source, Seeded) and isinstance(other.source, Seeded):
            return self.source == other.source
        return self.source is other.source or self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.type)

    def infer(self) -> TensorType:
        return self.type

    def reference(self) -> Array:
        return self.stored


def check_constant_type(type: TensorType) -> None:
    if not type.is_static:
        rule = "dim-value" if type.has_rank and min(type.shape) < -1 else "const-type"
        raise error(rule, f"each dim of a constant must be a known size, but its type is {type}")
    check_tensor_size(type, "this constant")


def _only_element(array: Array) -> Array | None:
    """Return the single element that fills `array`, compared bit for bit, or None."""
    if not array.size:
        return np.zeros((), array.dtype)
    once: Any = (*(slice(None if stride else 1) for stride in array.strides), ...)
    distinct = array[once]
    bits = distinct.view(f"u{array.itemsize}")
    first = bits.flat[0]
    if (bits.flat[:64] == first).all() and (bits == first).all():
        return np.asarray(first).view(array.dtype)
    return None


def _random_bound(type: TensorType) -> float:
    """Return the bound of uniform random weights, by He initialization (arXiv 1502.01852).

    At that scale, a layer followed by a Relu keeps the magnitude of its input.
    """
    if type.rank < 2:
        return _VECTOR_BOUND
    kernels = type.format.value.find("N")
    if type.format is Format.ND or kernels >= type.rank:
        fan_in = type.shape[-2]
    else:
        fan_in = type.size // max(type.shape[kernels], 1)
    return math.sqrt(6 / max(fan_in, 1))
