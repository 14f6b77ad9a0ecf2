"""The operators that have no inputs: a graph's own inputs, and constants."""

from __future__ import annotations

from dataclasses import field

from irc.ops.base import Op, operator
from irc.tensor import Array, DType, Format, TensorType


@operator
class Data(Op):
    """An input of the graph."""

    type: TensorType

    def infer(self) -> TensorType:
        return self.type


@operator
class Const(Op):
    """A constant tensor."""

    type: TensorType
    stored: Array = field(compare=False, repr=False)

    @staticmethod
    def of(array: Array, format: Format = Format.ND, dtype: DType | None = None) -> Const:
        """The constant that holds `array`, which is already stored as `dtype`."""
        return Const(type=TensorType(dtype or DType.of(array), array.shape, format), stored=array)

    def infer(self) -> TensorType:
        return self.type

    def reference(self) -> Array:
        return self.stored
