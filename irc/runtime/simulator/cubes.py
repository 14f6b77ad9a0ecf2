"""Converts between cubes of atoms in memory and arrays of (height, width, channels)."""

import numpy as np

from irc.npu.decode import ATOM, Cube
from irc.runtime.simulator.memory import Views
from irc.runtime.simulator.numbers import widen
from irc.tensor import Array

_AS_ATOM = np.complex128  # Any 16-byte dtype would do. It lets numpy copy an atom as one item.


def gather(cube: Cube, views: Views) -> Array:
    """Copy a cube's bytes into an array of (height, width, bytes of a pixel)."""
    atoms = np.empty((cube.height, cube.width, cube.surfaces), _AS_ATOM)
    for first, walk in enumerate(cube.walks):
        atoms[:, :, first :: len(cube.walks)] = views[walk].view(_AS_ATOM).transpose(1, 2, 0)
    return atoms.view(np.uint8)


def load(cube: Cube, views: Views) -> Array:
    return widen(gather(cube, views), cube.element)


def store(cube: Cube, views: Views, elements: Array) -> None:
    size = (cube.height, cube.width, cube.surfaces * ATOM)
    atoms = np.ascontiguousarray(elements).view(np.uint8).reshape(size).view(_AS_ATOM)
    for first, walk in enumerate(cube.walks):
        views[walk].view(_AS_ATOM)[...] = atoms[:, :, first :: len(cube.walks)].transpose(2, 0, 1)


def resized(values: Array, length: int) -> Array:
    """Truncate the last axis to `length`, or pad it to `length` with zeros."""
    present = values.shape[-1]
    if present >= length:
        return values[..., :length]
    filled = np.zeros((*values.shape[:-1], length), values.dtype)
    filled[..., :present] = values
    return filled
