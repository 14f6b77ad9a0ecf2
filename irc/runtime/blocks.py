"""Copies and converts arrays one block at a time, so that temporaries stay in the CPU's cache."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from types import EllipsisType

import numpy as np

from irc.npu.layout import ATOM
from irc.tensor import Array, Shape, ceil_div

# A block has this many elements, so that two float32 temporaries fit a Cortex-A76's 512 KiB L2
# cache.
BLOCK = 1 << 16
_LONG_LOOP = 256

Index = tuple[int | slice | EllipsisType, ...]
# `convert(source, out)` converts one matrix into another. The rows of both are contiguous.
Convert = Callable[[Array, Array], object] | None


def blocks(shape: Shape, weight: int = 1) -> Iterator[Index]:
    """Yield indices that split `shape` into blocks of about `BLOCK` elements, in C order.

    Each position of `shape` counts as `weight` elements.

    If a block held 8 elements, the shape [2, 4, 3] would give [0:1, 0:2], [0:1, 2:4], [1:2, 0:2]
    and [1:2, 2:4].
    """
    cuts = []
    for axis, dim in enumerate(shape):
        most = max(BLOCK // max(weight * math.prod(shape[axis + 1 :]), 1), 1)
        # Make the parts nearly equal in size.
        step = max(ceil_div(dim, max(ceil_div(dim, most), 1)), 1)
        cuts.append([slice(start, start + step) for start in range(0, dim, step)])
    return ((*index, ...) for index in product(*cuts))


def copy(target: Array, source: Array, convert: Convert = None) -> None:
    """Do `assign` block by block, unless it is a single pass that gains nothing from the cache."""
    is_one_pass = target.size <= BLOCK or not (convert or _short_axis(target) is not None)
    for index in [...] if is_one_pass else blocks(target.shape):
        assign(target[index], source[index], convert)


def assign(target: Array, source: Array, convert: Convert = None) -> None:
    """Copy or convert `source` into `target`. They have the same shape, and any strides."""
    if not convert:
        _move(target, source)
    elif _is_matrix(target) and _is_matrix(source):
        convert(source, target)
    else:
        dense = (
            source if source.flags.c_contiguous else _move(np.empty_like(source, order="C"), source)
        )
        result = target if target.flags.c_contiguous else np.empty_like(target, order="C")
        convert(dense.reshape(1, -1), result.reshape(1, -1))
        if result is not target:
            _move(target, result)


def _is_matrix(array: Array) -> bool:
    """Whether the array has long, contiguous rows in ascending order, as OpenCV likes them."""
    row = array.shape[1] * array.itemsize if array.ndim == 2 else 0
    return _LONG_LOOP <= row <= array.strides[0] and array.strides[1] == array.itemsize


def _move(target: Array, source: Array) -> Array:
    size = target.itemsize
    if target.strides[-1:] == source.strides[-1:] == (size,) and target.shape[-1] * size <= ATOM:
        # Copy each short row as one item, to avoid numpy's overhead for each row.
        item = f"V{target.shape[-1] * size}"
        target.view(item)[...] = source.view(item)
    elif (axis := _short_axis(target)) is not None:
        for part, given in zip(target.swapaxes(0, axis), source.swapaxes(0, axis), strict=True):
            part[...] = given
    else:
        target[...] = source
    return target


def _short_axis(target: Array) -> int | None:
    """Return the axis of numpy's inner loop over `target`, if that axis is too short to be fast.

    The caller then iterates over that axis in Python, so that numpy's loops are long.
    """
    if target.size < _LONG_LOOP * ATOM or target.shape[-1] <= ATOM:
        return None
    axes = (axis for axis, dim in enumerate(target.shape) if dim > 1)
    axis = min(axes, key=target.strides.__getitem__)
    return axis if target.shape[axis] <= ATOM else None
