"""Operators that join tensors, or that read or write some of a tensor's elements."""

import numpy as np

from irc.diagnostics import error
from irc.index_map import IndexMap
from irc.ops.base import Ints, Op, attributes, choice, constraint, operator
from irc.ops.common_constraints import AlongAxis, bad_axes, listed, mixed_dtypes, mixed_formats
from irc.ops.shapes import agree, broadcast, first_format, stretches_to, with_dims
from irc.ops.traits import AlongOneAxis, Move, Reach, Types
from irc.tensor import UNKNOWN_DIM, UNKNOWN_RANK, Array, DType, Format, Tensor, TensorType


@operator
class Concat(Move, AlongOneAxis):
    """Joins the inputs along `axis`."""

    axis: int

    @constraint("operand-dtypes")
    def dtypes_match(self, xs: Types) -> str | None:
        """The inputs must have the same dtype."""
        return mixed_dtypes(*xs)

    @constraint("operand-formats")
    def formats_match(self, xs: Types) -> str | None:
        """Inputs that have a format must have the same one."""
        return mixed_formats(*xs)

    @constraint("axis-range")
    def axis_exists(self, xs: Types) -> str | None:
        """axis must be an axis of every input; a negative one counts from the end."""
        return next(filter(None, (bad_axes([self.axis], x) for x in xs)), None)

    @constraint("concat-shapes", needs=["axis-range"])
    def other_dims_match(self, xs: Types) -> str | None:
        """The inputs must have the same rank, and the same dims on every other axis."""
        shapes = [with_dims(x, [(self.axis, 0)]).shape for x in xs if x.has_rank]
        same_rank = len(set(map(len, shapes))) <= 1
        if same_rank and all(agree(*dims) for dims in zip(*shapes, strict=True)):
            return None
        return f"axis is {self.axis} and {listed(xs)}"

    def moved_inputs(self, count: int) -> range:
        return range(count)

    def infer(self, *xs: TensorType) -> TensorType:
        shapes = [x.shape for x in xs if x.has_rank]
        shape = tuple(map(max, zip(*shapes, strict=True))) or UNKNOWN_RANK
        sizes = [x.shape[self.axis] if x.has_rank else UNKNOWN_DIM for x in xs]
        total = UNKNOWN_DIM if UNKNOWN_DIM in sizes else sum(sizes)
        return with_dims(TensorType(xs[0].dtype, shape, first_format(xs)), [(self.axis, total)])

    def reference(self, *xs: Tensor) -> Array:
        return np.concatenate([x.array for x in xs], self.axis)

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return None if axis == self.axis % types[0].rank else axis


@operator
class Slice(Move):
    """`x[start:end:step]` on each of `axes`, as in Python; by default, on the first axes."""

    starts: Ints
    ends: Ints
    axes: Ints | None = None
    steps: Ints | None = None

    @constraint("slice-lengths")
    def lists_match(self) -> str | None:
        """starts, ends, axes and steps must be equally long."""
        given = [list(v) for v in (self.starts, self.ends, self.axes, self.steps) if v is not None]
        return f"they are {given}" if len(set(map(len, given))) > 1 else None

    @constraint("slice-steps", otherwise="steps is {steps}")
    def steps_move(self) -> bool:
        """No step may be 0."""
        return 0 not in (self.steps or ())

    @constraint("axis-range")
    def axes_exist(self, x: TensorType) -> str | None:
        """The axes must be distinct axes of x; negative ones count from the end."""
        return bad_axes(self.axes or range(len(self.starts)), x)

    def slices(self, rank: int) -> tuple[slice, ...]:
        """Return the Python slice that is applied to each of `rank` axes."""
        taken = [slice(None)] * rank
        for i, axis in enumerate(self.axes or range(len(self.starts))):
            taken[axis] = slice(self.starts[i], self.ends[i], self.steps[i] if self.steps else 1)
        return tuple(taken)

    def places(self, x: TensorType) -> list[range]:
        """Return the indices that are selected from each axis of `x`, whose shape is static."""
        return [range(dim)[s] for dim, s in zip(x.shape, self.slices(x.rank), strict=True)]

    def index_map(self, x: TensorType) -> IndexMap:
        return IndexMap.slicing(x.shape, self.places(x))

    def infer(self, x: TensorType) -> TensorType:
        if not x.has_rank:
            return x
        pairs = zip(x.shape, self.slices(x.rank), strict=True)
        return x.with_shape(tuple(dim if dim < 0 else len(range(dim)[s]) for dim, s in pairs))

    def reference(self, x: Tensor) -> Array:
        return x.array[self.slices(x.type.rank)]

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        size = types[0].shape[axis]
        taken = self.slices(types[0].rank)[axis]
        return axis if taken.step in (None, 1) and self._margins(taken, size) == (0, 0) else None

    def resized(self, axis: int, size: int, types: Types) -> Op:
        return self._taking(axis, types[0].rank, size, 1)

    def reach(self, axis: int, types: Types) -> Reach | None:
        taken = self.slices(types[0].rank)[axis]
        margins = self._margins(taken, types[0].shape[axis])
        return margins and Reach(stride=taken.step, before=-margins[0], after=-margins[1])

    def on_window(self, axis: int, types: Types, cut: Reach, frames: int) -> list[Op]:
        return [self._taking(axis, types[0].rank, frames, cut.stride)]

    @staticmethod
    def _margins(taken: slice, size: int) -> tuple[int, int] | None:
        """Return how many elements the slice drops from the start and from the end of an axis.

        Returns None if the slice runs backwards, or if those counts would vary with the axis's
        length (a start counted from the end, or a stop counted from the start).
        """
        start, stop = taken.start or 0, size if taken.stop is None else taken.stop
        start = 0 if start < -size else start
        if start < 0 or 0 <= stop < size or (taken.step or 1) < 0:
            return None
        return start, max(-stop, 0)

    def _taking(self, axis: int, rank: int, stop: int, step: int) -> "Slice":
        taken = {a: s for a, s in enumerate(self.slices(rank)) if s != slice(None)}
        taken[axis] = slice(0, stop, step)
        starts, ends, steps = zip(*((s.start, s.stop, s.step) for s in taken.values()), strict=True)
        return Slice(starts=starts, ends=ends, axes=tuple(taken), steps=steps)


@operator
class Gather(AlongAxis, Move):
    """Selects the entries of x at `indices` along `axis`. Negative indices count from the end.

    An index past either end is the error `gather-index`.
    """

    axis: int = 0

    @constraint("indices-dtype", otherwise="they are {indices}")
    def indices_are_integers(self, indices: TensorType) -> bool:
        """The indices must be int32 or int64."""
        return indices.dtype in (DType.INT32, DType.INT64)

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        if not (x.has_rank and indices.has_rank):
            return TensorType(x.dtype, UNKNOWN_RANK)
        axis = self.axis % x.rank
        shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
        return TensorType(x.dtype, shape, x.format if indices.rank == 1 else Format.ND)

    def reference(self, x: Tensor, indices: Tensor) -> Array:
        check_indices(self.name, indices.array, x.type.shape[self.axis])
        return np.take(x.array, indices.array, self.axis)

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        if position:
            return self.axis % types[0].rank + axis
        return super().result_axis(axis, position, types)


_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@attributes
class AtPoints(Op):
    """Each input in `indices` holds the coordinates on one of x's leading axes, and they broadcast
    together. Negative coordinates count from the end, and one out of range is the error
    `gather-index`.
    """

    @constraint("indices-dtype")
    def indices_are_integers(self, indices: Types) -> str | None:
        """The indices must be int32 or int64."""
        fit = all(index.dtype in (DType.INT32, DType.INT64) for index in indices)
        return None if fit else listed(indices)

    @constraint("axis-range")
    def each_index_has_an_axis(self, x: TensorType, indices: Types) -> str | None:
        """x must have an axis for each of the indices."""
        fits = not x.has_rank or len(indices) <= x.rank
        return None if fits else f"there are {len(indices)} and x is {x}"

    @constraint("broadcast")
    def indices_broadcast(self, indices: Types) -> str | None:
        """Counting from the last axis, the dims of the indices must be equal or 1."""
        return listed(indices) if broadcast([index.shape for index in indices]) is None else None

    def _picked(self, x: TensorType, indices: Types) -> TensorType:
        points = broadcast([index.shape for index in indices]) or ()
        ranked = x.has_rank and points != UNKNOWN_RANK
        return TensorType(x.dtype, points + x.shape[len(indices) :] if ranked else UNKNOWN_RANK)

    def _coordinates(self, x: Tensor, indices: tuple[Tensor, ...]) -> tuple[Array, ...]:
        for index, size in zip(indices, x.type.shape, strict=False):
            check_indices(self.name, index.array, size)
        return tuple(index.array for index in indices)


@operator
class Index(AtPoints):
    """`x[indices]`, as in numpy."""

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        return self._picked(x, indices)

    def reference(self, x: Tensor, *indices: Tensor) -> Array:
        return x.array[self._coordinates(x, indices)]


@operator
class IndexPut(AtPoints):
    """A copy of x after `x[indices] = updates`. If a point is written twice, the last write is
    kept. With a `reduction`, each update is instead combined with the existing element.
    """

    reduction: str | None = choice("reduction-value", *_REDUCTIONS, default=None)

    @constraint("operand-dtypes")
    def dtypes_match(self, x: TensorType, updates: TensorType) -> str | None:
        """x and the updates must have the same dtype."""
        return mixed_dtypes(x, updates)

    @constraint("updates-shape", needs=["axis-range", "broadcast"])
    def updates_fit(self, x: TensorType, updates: TensorType, indices: Types) -> str | None:
        """The updates must broadcast to the shape of `x[indices]`."""
        picked = self._picked(x, indices)
        return None if stretches_to(updates.shape, picked.shape) else listed([updates, picked])

    def infer(self, x: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
        return x

    def reference(self, x: Tensor, updates: Tensor, *indices: Tensor) -> Array:
        y, points = x.values.copy(), self._coordinates(x, indices)
        if self.reduction:
            _REDUCTIONS[self.reduction].at(y, points, updates.values)
        else:
            y[points] = updates.values
        return y


def check_indices(reader: str, indices: Array, size: int) -> None:
    stray = indices[(indices < -size) | (indices >= size)]
    if stray.size:
        message = f"{reader} was given the index {stray[0]} for an axis of {size} entries"
        raise error("gather-index", message)
