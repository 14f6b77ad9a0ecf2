"""Epilogues: the activation, residual and requantization that the DPU applies to a result."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from irc.ops.activations import Clip, Relu, Relu6
from irc.ops.arithmetic import Add
from irc.ops.base import OPERATORS, Floats, Ints, Op, attributes, constraint
from irc.ops.common_constraints import not_among
from irc.ops.elementwise import Unary
from irc.ops.npu import links
from irc.ops.npu.elementwise import OPERATIONS
from irc.ops.npu.links import Link
from irc.ops.shapes import along
from irc.tensor import Array, DType, Tensor, TensorType

Self = TypeVar("Self", bound="Epilogue")

# The inputs at which the lookup table has entries. It interpolates between them, and is constant
# beyond them.
TABLE_INDEXES = np.arange(-16384, 16385, 32)
# A longer shift would discard all of a product of a 32-bit and a 16-bit integer.
LONGEST_SHIFT = 47


def clamp_of(op: Op) -> Relu | Clip | None:
    """Return `op` as a Relu or a Clip from 0, which any DPU stage can apply, or else None."""
    if isinstance(op, Relu6):
        return Clip(min=0, max=6)
    if isinstance(op, Clip) and op.min == 0 and (op.max is None or op.max > 0):
        return Relu() if op.max in (None, math.inf) else op
    return op if isinstance(op, Relu) else None


def ceiling_of(op: Op | None) -> float | None:
    """Return the upper limit of a clamp from 0: infinity for Relu, and None for a non-clamp."""
    clamp = op and clamp_of(op)
    return clamp.max if isinstance(clamp, Clip) else math.inf if clamp else None


def _shifted(values: Array, shift: int) -> Array:
    """Return `values / 2**shift`, rounded to nearest with ties to even. float64 is exact here."""
    return np.rint(values * 2.0**-shift)


def _saturated(values: Array, dtype: DType) -> Array:
    return np.clip(values, *dtype.bounds)


@attributes
class Epilogue(Op):
    """The result is `activation(values) + residual`. With `residual_first`, the activation is
    applied after the add.

    `activation_args` lists the activation's attributes in order. Any other chain of element-wise
    operators on floats is given by `then`, as in `Fused`, with the residual as x1.

    An int8 result is requantized as follows, where `>>` rounds ties to even and every step
    saturates:

        values = values * multipliers >> shift
        residual = (residual - residual_zero_point) * residual_multiplier >> residual_shift
        result = (activation(values) + residual >> output_shift) + zero_point

    `residual_operation` may replace that add by another operation. `x_zero_point` is subtracted
    from the input first.

    An int8 result with `then` has no residual, and evaluates the chain through a lookup table:

        result = (table(values * multipliers >> shift) >> output_shift) + zero_point

    `table_units` gives the real value of one integer step at the table's input, and at its output.
    """

    activation: str = ""
    activation_args: Floats = ()
    residual_first: bool = False
    then: str = ""
    x_zero_point: int = 0
    multipliers: Ints = (1,)
    shift: int = 0
    residual_operation: str = "Add"
    residual_zero_point: int = 0
    residual_multiplier: int = 1
    residual_shift: int = 0
    output_shift: int = 0
    zero_point: int = 0
    table_units: Floats = (1.0, 1.0)

    @property
    def activation_op(self) -> Unary | None:
        if not self.activation:
            return None
        op = OPERATORS[self.activation]
        assert issubclass(op, Unary)
        names = (field.name for field in dataclasses.fields(op))
        return op(**dict(zip(names, self.activation_args, strict=False)))

    def with_activation(self: Self, op: Unary) -> Self:
        return replace(self, activation=op.name, activation_args=dataclasses.astuple(op))

    def links(self, has_residual: bool) -> tuple[Link, ...]:
        """Return the epilogue as a chain of links, whichever attributes describe it."""
        if self.then:
            return links.parsed(self.then)
        activation = [Link(op)] if (op := self.activation_op) else []
        joining = [Link(OPERATIONS[self.residual_operation], 1)] if has_residual else []
        return tuple(joining + activation if self.residual_first else activation + joining)

    def with_links(self: Self, chain: Sequence[Link]) -> Self:
        """Return this operator with `chain` as its epilogue.

        A chain of at most one clamp and one residual add is stored in `activation` and
        `residual_first`, which integer epilogues support too. Any other chain is stored in `then`.
        """
        plain = replace(self, activation="", activation_args=(), residual_first=False, then="")
        clamps = [clamp for link in chain if (clamp := clamp_of(link.op))]
        adds = [link for link in chain if link.operand and isinstance(link.op, Add)]
        if max(len(clamps), len(adds)) > 1 or len(clamps) + len(adds) < len(chain):
            return replace(plain, then=links.spelled(chain))
        if not clamps:
            return plain
        return replace(plain.with_activation(clamps[0]), residual_first=chain[0] in adds)

    @property
    def table(self) -> Array:
        """The lookup table's int16 entries.

        They are rounded to odd, so that the output shift that follows does not round twice.
        """
        into, out = self.table_units
        with np.errstate(all="ignore"):
            counts = links.applied(self.links(False), TABLE_INDEXES * into, []) / out
        counts = _saturated(np.nan_to_num(counts), DType.INT16)
        return np.asarray(np.floor(counts).astype(np.int64) | (counts % 1 > 0))

    @constraint("fixed-point-range")
    def integers_fit_their_registers(self) -> str | None:
        """Zero points must be int8, multipliers int16, and shifts from 0 to 47."""
        zero_points = (self.x_zero_point, self.residual_zero_point, self.zero_point)
        for numbers, (low, high) in (
            (zero_points, DType.INT8.bounds),
            ((*self.multipliers, self.residual_multiplier), DType.INT16.bounds),
            ((self.shift, self.residual_shift, self.output_shift), (0, LONGEST_SHIFT)),
        ):
            if outside := [number for number in numbers if not low <= number <= high]:
                return f"one is {outside[0]}"
        return None

    def epilogue_misfit(self, y: TensorType, residual: TensorType | None) -> str | None:
        """Return why this epilogue is invalid for a result of type `y`, or None if it is valid."""
        if residual and (residual.shape, residual.dtype) != (y.shape, y.dtype):
            return f"the residual is {residual} and the result is {y}"
        if self.activation and not _is_function(self.activation):
            return f"the activation is {self.activation}"
        if self.then and (misfit := self._chain_misfit(y, residual)):
            return misfit
        if y.dtype is not DType.INT8:
            allowed = {"activation", "activation_args", "residual_first", "then"}
            allowed |= {"x_zero_point"} if y.dtype is DType.INT32 else set()
            own = {field.name for field in dataclasses.fields(Epilogue)} - allowed
            given = sorted(own & self.attributes().keys())
            return f"{given[0]} is set and the result is {y}" if given else None
        if len(self.multipliers) not in (1, *y.shape[1:2]):
            return f"there are {len(self.multipliers)} multipliers and the result is {y}"
        match self.activation_op:
            case None | Relu():
                return not_among(self.residual_operation, OPERATIONS)
            case Clip(min=0, max=float(top)) if 0 < top < 2**31 and top.is_integer():
                return not_among(self.residual_operation, OPERATIONS)
        return f"the activation is {self.activation}, but integers can only be clamped from 0"

    def _chain_misfit(self, y: TensorType, residual: TensorType | None) -> str | None:
        if self.activation:
            return "both then and the activation are set"
        if y.dtype.is_float:
            return links.misfit(self.then, y, int(bool(residual)))
        if y.dtype is not DType.INT8 or residual:
            return f"then is set, and the {'residual' if residual else 'result'} is {y}"
        if len(self.table_units) != 2 or not all(0 < unit < math.inf for unit in self.table_units):
            return f"table_units is {list(self.table_units)}"
        return links.misfit(self.then, y.with_dtype(DType.FLOAT32), 0)

    def finished(self, values: Array, residual: Tensor | None, dtype: DType) -> Array:
        if dtype is not DType.INT8:
            return self._activated(values, residual.values if residual else None)
        shape = along(1, -1, values.ndim) if len(self.multipliers) > 1 else ()
        products = _saturated(values, DType.INT32) * np.reshape(self.multipliers, shape)
        operand = None
        if residual:
            centred = residual.values - self.residual_zero_point
            operand = _shifted(centred * self.residual_multiplier, self.residual_shift)
            if self.residual_operation == "Mul":
                operand = _saturated(operand, DType.INT16)
        values = _saturated(_shifted(products, self.shift), DType.INT32)
        if self.then:
            values = np.floor(np.interp(values, TABLE_INDEXES, self.table))
        else:
            values = self._activated(values, operand)
        values = _shifted(_saturated(values, DType.INT32), self.output_shift)
        return _saturated(values + self.zero_point, DType.INT8)

    def _activated(self, values: Array, residual: Array | None) -> Array:
        operands = [] if residual is None else [residual]
        return links.applied(self.links(bool(operands)), values, operands)


def _is_function(name: str) -> bool:
    """Whether `name` is a unary operator whose attributes are all numbers."""
    op = OPERATORS.get(name, Op)
    return issubclass(op, Unary) and all(
        isinstance(field.default, float | None) for field in dataclasses.fields(op)
    )
