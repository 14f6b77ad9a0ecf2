"""Arithmetic on dims that may be symbolic, and the borders that pad or crop by such amounts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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


def _emitting(op: Op) -> Callable[..., Sizes]:
    """Make a method of `Sizes` that applies `op` to the vector and to any further operands."""

    def emit(first: Sizes, *others: Operand) -> Sizes:
        call = first.call
        operands = (x.value if isinstance(x, Sizes) else call.const(x) for x in others)
        return Sizes(call, call.add(op, first.value, *operands))

    return emit


@dataclass(frozen=True)
class Sizes:
    """An int64 vector in the graph, with arithmetic operators that emit nodes.

    The nodes are constants as soon as the dims that they depend on are known.
    """

    call: Call
    value: Value

    __add__ = _emitting(ops.Add())
    __sub__ = _emitting(ops.Sub())
    __mul__ = _emitting(ops.Mul())
    __mod__ = _emitting(ops.FloorMod())
    __neg__ = _emitting(ops.Neg())
    over = _emitting(ops.Div())  # The quotient is truncated toward zero.
    at_least = _emitting(ops.Maximum())
    at_most = _emitting(ops.Minimum())
    followed_by = _emitting(ops.Concat(axis=0))
    product = _emitting(ops.ReduceProd(keep_dims=True))
    picked = _emitting(ops.Gather())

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

    def replacing(self, old: Operand, new: Operand) -> Sizes:
        is_old = _emitting(ops.Equal())(self, old)
        return _emitting(ops.Select())(is_old, new, self)

    def positions(self) -> Value:
        """Emit the vector 0, 1, ..., n - 1, where n is this vector's single entry."""
        return self.call.add(ops.Range(), self.call.const([0]), self.value, self.call.const([1]))

    def shaping(self, x: Value) -> Value:
        """Reshape x to the dims in this vector."""
        if (known := self.known) is not None:
            return self.call.reshape(x, known)
        return self.call.add(ops.DynamicReshape(allow_zero=True), x, self.value)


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
