"""Arithmetic on dims that may be symbolic, and the borders that pad or crop by such amounts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from irc import ops
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, Value
from irc.ops.base import Ints, Op
from irc.ops.common_constraints import bad_axes
from irc.ops.shapes import dim_at
from irc.tensor import INT64_MAX, UNKNOWN_DIM, Array, DType

Operand: TypeAlias = "Sizes | Array | Sequence[int] | int"


@dataclass(frozen=True)
class Sizes:
    """An int64 vector in the graph, with arithmetic operators that emit nodes.

    The nodes are constants as soon as the dims that they depend on are known.
    """

    call: Call
    value: Value

    @staticmethod
    def of(call: Call, x: Value, axes: Sequence[int]) -> Sizes:
        """Return the dims of x on `axes`: constants if known, or else read from its Shape."""
        if violation := bad_axes(axes, x.type):
            raise error("axis-range", violation)
        dims = [dim_at(x.type, axis) for axis in axes]
        if UNKNOWN_DIM not in dims:
            return Sizes(call, call.const(dims))
        return Sizes(call, call.add(ops.Shape(), x)).picked(axes)

    @staticmethod
    def held_by(call: Call, entries: Value) -> Sizes:
        if entries.type.rank != 1:
            entries = call.add(ops.Reshape(shape=(-1,)), entries)
        return Sizes(call, call.cast(entries, DType.INT64))

    @property
    def known(self) -> Ints | None:
        if not self.call.is_constant(self.value):
            return None
        return tuple(self.call.scope.elements(self.value).tolist())

    @property
    def is_zero(self) -> bool:
        return (known := self.known) is not None and not any(known)

    def __add__(self, other: Operand) -> Sizes:
        return self._with(ops.Add(), other)

    def __sub__(self, other: Operand) -> Sizes:
        return self._with(ops.Sub(), other)

    def __mul__(self, other: Operand) -> Sizes:
        return self._with(ops.Mul(), other)

    def __mod__(self, other: Operand) -> Sizes:
        return self._with(ops.FloorMod(), other)

    def __neg__(self) -> Sizes:
        return self._with(ops.Neg())

    def over(self, divisor: Operand) -> Sizes:
        """Divide by `divisor`, truncating toward zero."""
        return self._with(ops.Div(), divisor)

    def at_least(self, least: Operand) -> Sizes:
        return self._with(ops.Maximum(), least)

    def at_most(self, most: Operand) -> Sizes:
        return self._with(ops.Minimum(), most)

    def replacing(self, old: Operand, new: Operand) -> Sizes:
        return self._with(ops.Equal(), old)._with(ops.Select(), new, self)

    def followed_by(self, *others: Operand) -> Sizes:
        return self._with(ops.Concat(axis=0), *others)

    def product(self) -> Sizes:
        return self._with(ops.ReduceProd(keep_dims=True))

    def positions(self) -> Value:
        """Emit the vector 0, 1, ..., n - 1, where n is this vector's single entry."""
        return self.call.add(ops.Range(), self.call.const([0]), self.value, self.call.const([1]))

    def shaping(self, x: Value) -> Value:
        """Reshape x to the dims in this vector."""
        if (known := self.known) is not None:
            return self.call.reshape(x, known)
        return self.call.add(ops.DynamicReshape(allow_zero=True), x, self.value)

    def picked(self, positions: Operand) -> Sizes:
        return self._with(ops.Gather(), positions)

    def _with(self, op: Op, *others: Operand) -> Sizes:
        operands = (x.value if isinstance(x, Sizes) else self.call.const(x) for x in others)
        return Sizes(self.call, self.call.add(op, self.value, *operands))


@dataclass(frozen=True)
class Border:
    """The amounts of padding before and after each of `axes`, which may be symbolic or negative."""

    axes: Ints
    before: Sizes
    after: Sizes

    def crop(self, x: Value) -> Value:
        """Crop x by the pads that are negative."""
        starts, ends = (-self.before).at_least(0), self.after.at_most(0)
        if starts.is_zero and ends.is_zero:
            return x
        bounds = starts.followed_by(ends.replacing(0, INT64_MAX))
        return bounds.call.add(ops.DynamicSlice(axes=self.axes), x, bounds.value)

    def extend(self, x: Value, mode: str = "constant", value: float = 0.0) -> Value:
        """Pad x by the pads that are positive."""
        in_pairs = np.arange(2 * len(self.axes)).reshape(2, -1).T.ravel()
        pads = self.before.followed_by(self.after).picked(in_pairs).at_least(0)
        return pads.call.add(ops.DynamicPad(axes=self.axes, mode=mode, value=value), x, pads.value)
