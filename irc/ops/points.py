"""Index and IndexPut, which read or write a tensor at coordinates known only at run time."""

import numpy as np

from irc.ops.base import Op, attributes, choice, constraint, operator
from irc.ops.common_constraints import listed, mixed_dtypes
from irc.ops.indexing import check_indices
from irc.ops.shapes import broadcast, stretches_to
from irc.ops.traits import Types
from irc.tensor import UNKNOWN_RANK, Array, DType, Tensor, TensorType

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
