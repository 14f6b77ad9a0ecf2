"""Helpers for shapes and axes, all of which allow unknown dims and ranks."""

import itertools
from collections.abc import Iterable, Sequence

from irc.tensor import UNKNOWN_DIM, UNKNOWN_RANK, Format, Shape, TensorType


def agree(*dims: int) -> bool:
    """Whether all the known dims are equal. An unknown dim (-1) agrees with any other."""
    return len({dim for dim in dims if dim >= 0}) <= 1


def divides(divisor: int, dim: int) -> bool:
    """Whether `divisor` is positive and divides `dim`. An unknown dim is taken to be a multiple."""
    return divisor > 0 and max(dim, 0) % divisor == 0


def broadcast(shapes: Sequence[Shape]) -> Shape | None:
    """Return the shape that numpy would broadcast `shapes` to, or None if they conflict."""
    if UNKNOWN_RANK in shapes:
        return UNKNOWN_RANK
    result = []
    for dims in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        stretched = [dim for dim in dims if dim != 1]
        if not agree(*stretched):
            return None
        result.append(max(stretched, default=1))
    return tuple(reversed(result))


def stretches_to(shape: Shape, target: Shape) -> bool:
    """Whether `shape` can broadcast against `target` without enlarging it."""
    if UNKNOWN_RANK in (shape, target):
        return True
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(a == 1 or agree(a, b) for a, b in pairs)


def padded(shape: Shape, rank: int) -> Shape:
    """Return `shape` with leading 1s added, up to `rank` axes."""
    return (1,) * (rank - len(shape)) + shape


def along(axis: int, size: int, rank: int) -> Shape:
    """Return the shape of `rank` axes that has `size` on `axis` and 1 on all others."""
    return tuple(size if position == axis % rank else 1 for position in range(rank))


def with_dims(x: TensorType, dims: Iterable[tuple[int, int]]) -> TensorType:
    """Return the type `x` with some dims replaced. `dims` holds (axis, size) pairs."""
    if not x.has_rank:
        return x
    shape = list(x.shape)
    for axis, size in dims:
        shape[axis] = size
    return x.with_shape(tuple(shape))


def dim_at(x: TensorType, axis: int) -> int:
    return x.shape[axis] if x.has_rank else UNKNOWN_DIM


def channel_axis(x: TensorType) -> int:
    """Return the position of C in x's format. With no format it is 1, or 0 for a vector."""
    return min(1, x.rank - 1) if x.format is Format.ND else x.format.value.index("C")


def spatial_axes(x: TensorType) -> Shape:
    """Return all the axes of x except the batch and the channels."""
    batch = 0 if x.format is Format.ND else x.format.value.index("N")
    return tuple(axis for axis in range(x.rank) if axis not in (batch, channel_axis(x)))


def first_format(types: Iterable[TensorType]) -> Format:
    return next((x.format for x in types if x.format is not Format.ND), Format.ND)
