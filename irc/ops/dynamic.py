"""Variants of Reshape, Slice, Pad and others that take their integer list as an input tensor.

Each is replaced by the ordinary operator once that input is a known constant.
"""

import math
from dataclasses import replace

import numpy as np

from irc.data.limits import MAX_NESTING, check_tensor_size
from irc.diagnostics import error
from irc.ops.base import Ints, Op, attributes, choice, constraint, operator
from irc.ops.common_constraints import AlongAxes, listed, mixed_dtypes
from irc.ops.deferred import Deferred
from irc.ops.expanding import Bordering, BroadcastTo, Pad, Tile
from irc.ops.indexing import Slice
from irc.ops.moves import Reshape
from irc.ops.resize import Resize, Sampling
from irc.ops.shapes import dim_at, with_dims
from irc.ops.sources import Const
from irc.tensor import UNKNOWN_DIM, UNKNOWN_RANK, DType, Format, Shape, Tensor, TensorType


@attributes
class Dynamic(Deferred):
    """The base of deferred operators whose inputs are x and a vector, `entries`."""

    @constraint("dynamic-list", otherwise="it is {entries}")
    def list_is_a_vector(self, entries: TensorType) -> bool:
        """entries must be a vector of at most 64 integers."""
        return entries.dtype.is_integer and _is_short_vector(entries)

    def infer(self, x: TensorType, entries: TensorType) -> TensorType:
        return x.with_shape(_unknown(x.rank)) if x.has_rank else x


@operator
class DynamicReshape(Dynamic):
    """Reshapes x to the shape `entries`. A 0 there copies x's dim, unless `allow_zero` is set."""

    allow_zero: bool = False
    format: Format = Format.ND

    def infer(self, x: TensorType, entries: TensorType) -> TensorType:
        return TensorType(x.dtype, _unknown(entries.shape[0]), self.format)

    def resolve_deferred(self, x: TensorType, entries: Tensor) -> Op | None:
        shape = entries.values.tolist()
        for axis in () if self.allow_zero else np.flatnonzero(entries.values == 0).tolist():
            if x.has_rank and axis >= x.rank:
                raise error("reshape-size", f"The shape {shape} copies a dim that {x} lacks")
            if dim_at(x, axis) == UNKNOWN_DIM:
                return None
            shape[axis] = x.shape[axis]
        return Reshape(shape=tuple(shape), format=self.format)


@operator
class DynamicBroadcastTo(Dynamic):
    """Broadcasts x against the shape given by the input `entries`, as BroadcastTo does."""

    def infer(self, x: TensorType, entries: TensorType) -> TensorType:
        if not (x.has_rank and entries.is_static):
            return TensorType(x.dtype, UNKNOWN_RANK)
        rank = max(x.rank, entries.size)
        return TensorType(x.dtype, _unknown(rank), x.format if rank == x.rank else Format.ND)

    def resolve_deferred(self, x: TensorType, entries: Tensor) -> Op:
        return BroadcastTo(shape=entries.values.tolist())


@operator
class DynamicTile(Dynamic):
    """Repeats x as Tile does, with the multiples given by the input `entries`."""

    def resolve_deferred(self, x: TensorType, entries: Tensor) -> Op:
        return Tile(multiples=entries.values.tolist())


@attributes
class OnAxes(Dynamic, AlongAxes):
    """If `axes` is given, `entries` applies only to those axes, and the others keep their dims."""

    def infer(self, x: TensorType, entries: TensorType) -> TensorType:
        return with_dims(x, ((axis, UNKNOWN_DIM) for axis in self.axes or range(x.rank)))


@operator
class DynamicPad(OnAxes, Bordering):
    """Pads x as Pad does, with the pads given by the input `entries`."""

    def resolve_deferred(self, x: TensorType, entries: Tensor) -> Op | None:
        pads = entries.values
        if self.axes is not None:
            if pads.size != 2 * len(self.axes):
                raise error("pads-length", f"pads is {pads.tolist()}, for {len(self.axes)} axes")
            if not x.has_rank:
                return None
            pads = np.zeros((x.rank, 2), np.int64)
            pads[list(self.axes)] = entries.values.reshape(-1, 2)
        return Pad(pads=tuple(pads.flat), mode=self.mode, value=self.value)


@operator
class DynamicSlice(OnAxes):
    """Slices x as Slice does. The input `entries` holds all the starts, and then all the ends."""

    steps: Ints | None = None

    def resolve_deferred(self, x: TensorType, entries: Tensor) -> Op:
        starts, ends = (half.tolist() for half in np.array_split(entries.values, 2))
        return Slice(starts=starts, ends=ends, axes=self.axes, steps=self.steps)


@operator
class DynamicResize(OnAxes, Sampling):
    """Resizes x as Resize does. The input `entries` gives the sizes if it holds integers, and
    otherwise the scales.

    Unless `aspect` is "stretch", all axes share one scale, chosen so that the result is
    "not_larger" or "not_smaller" than the sizes.
    """

    aspect: str = choice("resize-aspect", "stretch", "not_larger", "not_smaller", default="stretch")

    @constraint("dynamic-list", otherwise="it is {entries}")
    def list_is_a_vector(self, entries: TensorType) -> bool:
        """entries must be a vector of at most 64 numbers."""
        return entries.dtype is not DType.BOOL and _is_short_vector(entries)

    def resolve_deferred(self, x: TensorType, entries: Tensor) -> Op | None:
        sampling = replace(self, aspect="stretch").attributes()
        if not entries.type.dtype.is_integer:
            return Resize(**sampling, scales=entries.values.tolist())
        stretching = Resize(**sampling, sizes=entries.values.tolist())
        return stretching if self.aspect == "stretch" else self._scaled_alike(stretching, x)

    def _scaled_alike(self, stretching: Resize, x: TensorType) -> Resize | None:
        stretched = stretching.result_type([x])
        axes = stretching.on_axes(x).axes if x.has_rank else None
        if not axes or any(x.shape[axis] == UNKNOWN_DIM for axis in axes):
            return None
        ratios = (stretched.shape[axis] / x.shape[axis] for axis in axes)
        scale = min(ratios) if self.aspect == "not_larger" else max(ratios)
        sizes = tuple(math.floor(x.shape[axis] * scale + 0.5) for axis in axes)
        return replace(stretching, sizes=sizes, scales=(scale,) * len(axes))


@operator
class Range(Deferred):
    """The numbers from `start` up to `limit`, which is excluded, in steps of `delta`.

    A range that would never end is the error `range-endless`.
    """

    @constraint("range-operands")
    def operands_are_numbers(
        self, start: TensorType, limit: TensorType, delta: TensorType
    ) -> str | None:
        """start, limit and delta must each be one number, of the same dtype."""
        operands = (start, limit, delta)
        single = all(x.shape in ((), (1,)) and x.dtype is not DType.BOOL for x in operands)
        return mixed_dtypes(*operands) if single else listed(operands)

    def infer(self, start: TensorType, limit: TensorType, delta: TensorType) -> TensorType:
        return TensorType(start.dtype, (UNKNOWN_DIM,))

    def resolve_deferred(self, start: Tensor, limit: Tensor, delta: Tensor) -> Op:
        first, last, step = (tensor.values.item() for tensor in (start, limit, delta))
        if not step or not math.isfinite(count := (last - first) / step):
            raise error("range-endless", f"A Range from {first} to {last} by {step} never ends")
        length = math.ceil(count) if start.type.dtype.is_float else -((first - last) // step)
        type = TensorType(start.type.dtype, (max(length, 0),))
        check_tensor_size(type, "A Range")
        return Const.of(type.dtype.narrow(first + step * np.arange(type.size)), dtype=type.dtype)


def _is_short_vector(entries: TensorType) -> bool:
    return entries.rank == 1 and entries.shape[0] <= 2 * MAX_NESTING


def _unknown(rank: int) -> Shape:
    return UNKNOWN_RANK if rank < 0 else (UNKNOWN_DIM,) * rank
