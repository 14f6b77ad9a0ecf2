"""Processes large arrays one block at a time, so that temporaries stay in the CPU's cache."""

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
_ATOM = np.dtype((np.void, ATOM))

Index = tuple[int | slice | EllipsisType, ...]
Convert = Callable[[Array], Array] | None


def blocks(shape: Shape, weight: int = 1) -> Iterator[Index]:
    """Yield indices that split `shape` into blocks of about `BLOCK` elements, in C order.

    Each position of `shape` counts as `weight` elements.

    If a block held 8 elements, the shape [2, 4, 3] would give [0:1, 0:2], [0:1, 2:4], [1:2, 0:2]
    and [1:2, 2:4].
    """
    inner = [weight * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    counts = [max(BLOCK // max(size, 1), 1) for size in inner]
    cuts = []
    for dim, most in zip(shape, counts, strict=True):
        # Make the parts nearly equal in size.
        step = max(ceil_div(dim, max(ceil_div(dim, most), 1)), 1)
        cuts.append([slice(start, start + step) for start in range(0, dim, step)])
    return ((*index, ...) for index in product(*cuts))


def copy(target: Array, source: Array, convert: Convert = None) -> None:
    """Do `target[...] = convert(source)` block by block. Both arrays have the same shape."""
    is_one_pass = target.size <= BLOCK or not (convert or _short_axis(target) is not None)
    for index in [...] if is_one_pass else blocks(target.shape):
        block = source[index]
        if convert:
            if not block.flags.c_contiguous:
                block = _assign(np.empty(block.shape, block.dtype), block)
            block = convert(block)
        _assign(target[index], block)


def _assign(target: Array, source: Array) -> Array:
    if target.dtype == source.dtype and _ends_in_atoms(target) and _ends_in_atoms(source):
        # Copy each 16-byte atom as one item, to avoid numpy's overhead on very short rows.
        target.view(_ATOM)[...] = source.view(_ATOM)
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
    if target.size < _LONG_LOOP * ATOM:
        return None
    axes = (axis for axis, dim in enumerate(target.shape) if dim > 1)
    axis = min(axes, key=target.strides.__getitem__)
    return axis if target.shape[axis] <= ATOM and target.shape[-1] > ATOM else None


def _ends_in_atoms(array: Array) -> bool:
    size = array.itemsize
    return array.shape[-1:] == (ATOM // size,) and array.strides[-1] == size
