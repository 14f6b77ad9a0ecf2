"""Reads .npy, .npz and .safetensors files safely: it never unpickles, and checks sizes first."""

import math
import os
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import safetensors

from irc.data.files import PathLike, is_safetensors, open_regular
from irc.data.limits import check_tensor_size
from irc.diagnostics import error, listing, suggestion
from irc.tensor import Array, DType, Shape, TensorType

_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK"
_CHUNK_BYTES = 1 << 22
_MAX_DEFLATE_RATIO = 1100  # Deflate cannot expand data by more than this factor.
_DAMAGE = (
    *(ValueError, TypeError, EOFError, OverflowError, RuntimeError, SyntaxError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError),
)


def read_array(path: PathLike, key: str | None = None) -> Array:
    """Read the array `key` from a file. `key` may be omitted if the file holds only one array."""
    with _opened(path) as stored:
        names = list(stored)
        if key in stored or (key is None and len(names) == 1):
            return stored[names[0] if key is None else key]().read()
    if names == [""]:
        raise error("file-key", f"{os.fspath(path)} holds one array, with no name; leave key out")
    held = listing(names, "and", most=8)
    wanted = "choose one with key=" if key is None else f"there is no {key}{suggestion(key, names)}"
    raise error("file-key", f"{os.fspath(path)} holds {held}; {wanted}")


def read_arrays(path: PathLike) -> dict[str, Array]:
    """Read every array in a file, by name. The single array of a .npy file gets the empty name."""
    with _opened(path) as stored:
        return {name: open_array().read() for name, open_array in stored.items()}


def array_shapes(path: PathLike) -> dict[str, Shape]:
    """Return the shape of each array in a file, reading only the headers."""
    with _opened(path) as stored:
        return {name: open_array().shape for name, open_array in stored.items()}


def array_nbytes(path: PathLike, key: str) -> int:
    """Return the size in bytes of the array `key` in a file, or 0 if it is absent."""
    with _opened(path) as stored:
        array = stored[key]() if key in stored else None
    return math.prod(array.shape) * array.itemsize if array else 0


def read_pieces(path: PathLike, key: str, shape: Shape) -> Iterator[Array]:
    """Yield an array in consecutive pieces of `shape`, which are read lazily if the file allows."""
    with _opened(path) as stored:
        array = stored[key]()
        if isinstance(array, _Npy) and not array.is_fortran:
            count = math.prod(array.shape) // max(math.prod(shape), 1)
            yield from (array.read(shape) for _ in range(count))
        else:
            yield from array.read().reshape(-1, *shape)


class _Npy:
    """An array in the .npy format, whose header has been read from a stream of `size` bytes."""

    def __init__(self, stream: Any, size: int) -> None:
        npy: Any = np.lib.format  # Older numpy releases have no type annotations for this module.
        old = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            shape, self.is_fortran, dtype = read_header(stream)
        if dtype.hasobject:
            raise ValueError("it holds pickled objects, which irc never loads")
        if dtype == np.dtype("V2"):  # numpy saves bfloat16 as two opaque bytes.
            dtype = DType.BFLOAT16.numpy
        elif dtype.kind not in "biuf":
            raise ValueError(f"it holds {dtype} values, not real numbers")
        if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > size:
            raise ValueError(f"it is too short for the {dtype.name}{list(shape)} that it declares")
        self._stream, self._dtype, self.shape, self.itemsize = stream, dtype, shape, dtype.itemsize

    def read(self, piece: Shape | None = None) -> Array:
        """Read the whole array, or its next elements in the shape `piece`."""
        shape = self.shape if piece is None else piece
        _check_size(shape, self.itemsize)
        data = np.empty(math.prod(shape) * self.itemsize, np.uint8)
        # An archive inflates a copy of what it is asked for, so it is asked for a chunk at a time.
        for chunk in np.split(data, range(_CHUNK_BYTES, data.size, _CHUNK_BYTES)):
            if self._stream.readinto(chunk.data) < chunk.size:
                raise ValueError("it is cut short")
        return np.reshape(data.view(self._dtype), shape, "F" if self.is_fortran else "C")


def _zipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo, archive_size: int) -> _Npy:
    return _Npy(archive.open(member), min(member.file_size, archive_size * _MAX_DEFLATE_RATIO))


class _Safetensor:
    """An array in an open .safetensors file."""

    def __init__(self, handle: Any, name: str) -> None:
        header = handle.get_slice(name)
        dtype = header.get_dtype()
        if dtype.startswith(("F4", "F6", "F8", "C")):
            raise ValueError(f"{name} holds {dtype} values, for which irc has no dtype")
        if dtype == "BF16":
            import ml_dtypes  # noqa: F401 (it teaches numpy the name that safetensors asks for)
        self._handle, self._name, self.shape = handle, name, tuple(header.get_shape())
        self.itemsize = 1 if dtype == "BOOL" else int(dtype.lstrip("BFIU")) // 8

    def read(self) -> Array:
        _check_size(self.shape, self.itemsize)
        return np.asarray(self._handle.get_tensor(self._name))


def _check_size(shape: Shape, itemsize: int) -> None:
    same_width = {1: DType.INT8, 2: DType.FLOAT16, 4: DType.FLOAT32}.get(itemsize, DType.FLOAT64)
    check_tensor_size(TensorType(same_width, shape), "an array in this file")


@contextmanager
def _opened(path: PathLike) -> Iterator[dict[str, Callable[[], _Npy | _Safetensor]]]:
    """Open an array file, and yield for each array's name a function that reads its header.

    The format is detected from the file's first bytes, and not from its suffix.
    """
    try:
        with open_regular(path) as stream:
            size = os.fstat(stream.fileno()).st_size
            start = stream.read(9)
            stream.seek(0)
            if start.startswith(_NPY_MAGIC):
                yield {"": partial(_Npy, stream, size)}
            elif is_safetensors(start):
                with safetensors.safe_open(path, "numpy") as handle:
                    yield {name: partial(_Safetensor, handle, name) for name in handle.keys()}  # noqa: SIM118
            elif start.startswith(_ZIP_MAGIC):
                with zipfile.ZipFile(stream) as archive:
                    members = (m for m in archive.infolist() if m.filename.endswith(".npy"))
                    yield {m.filename[:-4]: partial(_zipped, archive, m, size) for m in members}
            else:
                raise ValueError("it is not a .npy, .npz or .safetensors file")
    except (OSError, *_DAMAGE) as failure:
        reason = getattr(failure, "strerror", None) or failure
        raise error("file-read", f"cannot read {os.fspath(path)}: {reason}") from None
