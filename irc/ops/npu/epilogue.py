"""Epilogues: the activation, residual and requantization that the DPU applies to a result."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar, cast

import numpy as np

from irc.ops.activations import Clip, Relu, Relu6
from irc.ops.arithmetic import Add, Mul
from irc.ops.base import Floats, Ints, Op, attributes, constraint
from irc.ops.npu import links
from irc.ops.npu.elementwise import OPERATIONS
from irc.ops.npu.links import Chain, Link
from irc.ops.shapes import along
from irc.tensor import Array, DType, Tensor, TensorType

Self = TypeVar("Self", bound="Epilogue")

# The inputs at which the lookup table has entries. It interpolates between them, and is constant
# beyond them.
NO_LINKS, _ADD = Chain(), Add()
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
    """The chain of element-wise operators `then`, applied to an operator's values.

    It is written as for `npu.Fused`, with the residual as x1: `then="Add(y, x1); Relu(y)"`. A
    residual that the chain does not name is added last.

    An int8 result is computed in fixed point, where `>>` rounds a half to even and every step
    saturates. `x_zero_point` is subtracted from the input before anything else. The chain may hold
    a clamp from 0, and one Add, Sub, Mul, Maximum or Minimum with the residual:

        values = values * multipliers >> shift
        residual = (residual - residual_zero_point) * residual_multiplier >> residual_shift
        result = (then(values, residual) >> output_shift) + zero_point

    Any other chain on int8 has no residual, and is looked up in a table. `table_units` are the
    real values of one count that goes into the table, and of one that comes out:

        result = (table(values * multipliers >> shift) >> output_shift) + zero_point
    """

    then: Chain = NO_LINKS
    x_zero_point: int = 0
    multipliers: Ints = (1,)
    shift: int = 0
    residual_zero_point: int = 0
    residual_multiplier: int = 1
    residual_shift: int = 0
    output_shift: int = 0
    zero_point: int = 0
    table_units: Floats = (1.0, 1.0)

    def links(self, has_residual: bool) -> tuple[Link, ...]:
        """The whole chain, with the residual's Add written out."""
        is_implied = has_residual and not any(link.operand for link in self.then)
        return (*self.then, *[Link(_ADD, 1)] * is_implied)

    def with_links(self: Self, chain: Iterable[Link]) -> Self:
        """The same operator with this chain. An Add takes y first, whichever way it was written."""
        links = (x._replace(swapped=False) if isinstance(x.op, Add) else x for x in chain)
        return cast("Self", _with_chain(self, Chain(links)))

    @property
    def clamp(self) -> Relu | Clip | None:
        """The chain's first clamp from 0, if it has one."""
        return next(filter(None, (clamp_of(link.op) for link in self.then)), None)

    def with_clamp(self: Self, clamp: Relu | Clip | None) -> Self:
        """The same operator with another clamp in place of its own, or with none."""
        new = Link(clamp) if clamp else None
        chain = (new if clamp_of(link.op) else link for link in self.then)
        return self.with_links(filter(None, chain))

    @property
    def residual_op(self) -> Op:
        """The operator that joins the residual to the values."""
        return next((link.op for link in self.then if link.operand), _ADD)

    @property
    def clamps_last(self) -> bool:
        """Whether a clamp follows the residual, and not the reverse."""
        return len(self.then) > 1 and bool(clamp_of(self.then[-1].op))

    @property
    def needs_table(self) -> bool:
        """Whether the chain is more than the DPU's integer stages can compute."""
        joins = [x for x in self.then if x.operand and x.op.name in OPERATIONS and not x.swapped]
        fits = len(self.then) == bool(self.clamp) + bool(joins)
        return not fits or self.table_units != Epilogue.table_units

    @property
    def is_plain(self) -> bool:
        """Whether the chain is at most a clamp and an added residual."""
        return not self.needs_table and self.residual_op == _ADD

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
        if y.dtype is not DType.INT8:
            return self._unscaled_misfit(y, residual)
        if len(self.multipliers) not in (1, *y.shape[1:2]):
            return f"there are {len(self.multipliers)} multipliers and the result is {y}"
        if self.needs_table and residual:
            return f"then is {str(self.then)!r}, which needs a table, and there is a residual"
        if len(self.table_units) != 2 or not all(0 < unit < math.inf for unit in self.table_units):
            return f"table_units is {list(self.table_units)}"
        top = None if self.needs_table else ceiling_of(self.clamp)
        if top and top < math.inf and not (top < 2**31 and float(top).is_integer()):
            return f"the clamp ends at {top}, which is no int32"
        chain = self.links(bool(residual))
        return links.misfit(chain, y.with_dtype(DType.FLOAT32), int(bool(residual)))

    def _unscaled_misfit(self, y: TensorType, residual: TensorType | None) -> str | None:
        """Return why the epilogue is invalid for a float or int32 result, or else None."""
        allowed = {"then", "x_zero_point"} if y.dtype is DType.INT32 else {"then"}
        own = {field.name for field in dataclasses.fields(Epilogue)} - allowed
        if given := sorted(own & self.attributes().keys()):
            return f"{given[0]} is set and the result is {y}"
        if not (y.dtype.is_float or self.is_plain):
            return f"then is {str(self.then)!r} and the result is {y}"
        real = y if y.dtype.is_float else y.with_dtype(DType.FLOAT32)
        return links.misfit(self.links(bool(residual)), real, int(bool(residual)))

    def finished(self, values: Array, residual: Tensor | None, dtype: DType) -> Array:
        if dtype is not DType.INT8:
            return self._activated(values, residual.values if residual else None)
        shape = along(1, -1, values.ndim) if len(self.multipliers) > 1 else ()
        products = _saturated(values, DType.INT32) * np.reshape(self.multipliers, shape)
        operand = None
        if residual:
            centred = residual.values - self.residual_zero_point
            operand = _shifted(centred * self.residual_multiplier, self.residual_shift)
            if self.residual_op == Mul():
                operand = _saturated(operand, DType.INT16)
        values = _saturated(_shifted(products, self.shift), DType.INT32)
        if self.needs_table:
            values = np.floor(np.interp(values, TABLE_INDEXES, self.table))
        else:
            values = self._activated(values, operand)
        values = _shifted(_saturated(values, DType.INT32), self.output_shift)
        return _saturated(values + self.zero_point, DType.INT8)

    def _activated(self, values: Array, residual: Array | None) -> Array:
        operands = [] if residual is None else [residual]
        return links.applied(self.links(bool(operands)), values, operands)


@lru_cache(maxsize=4096)
def _with_chain(op: Epilogue, chain: Chain) -> Epilogue:
    """Return `op` with a new chain.

    It is cached, since fusion tries the same chains on every layer.
    """
    return replace(op, then=chain)
