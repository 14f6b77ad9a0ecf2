"""Reads .npy, .npz and .safetensors files safely: it never unpickles, and checks sizes first."""

from __future__ import annotations

import math
import os
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import IO, Any, Literal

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
    with _opened(path) as file:
        names = file.names()
        if key is None and len(names) == 1:
            return file.read(names[0])
        if key is not None and key in names:
            return file.read(key)
    if names == [""]:
        raise error("file-key", f"{os.fspath(path)} holds one array, with no name; leave key out")
    held = listing(names, "and", most=8)
    wanted = "choose one with key=" if key is None else f"there is no {key}{suggestion(key, names)}"
    raise error("file-key", f"{os.fspath(path)} holds {held}; {wanted}")


def read_arrays(path: PathLike) -> dict[str, Array]:
    """Read every array in a file, by name. The single array of a .npy file gets the empty name."""
    with _opened(path) as file:
        return {name: file.read(name) for name in file.names()}


def array_shapes(path: PathLike) -> dict[str, Shape]:
    """Return the shape of each array in a .npy or .npz file, reading only the headers."""
    with _opened_numpy(path) as file:
        return {name: _read_header(file, name) for name in file.names()}


def array_nbytes(path: PathLike, key: str) -> int:
    """Return the size in bytes of the array `key` in a .npy or .npz file, or 0 if it is absent."""
    with _opened_numpy(path) as file:
        if key not in file.names():
            return 0
        with file.member(key) as member:
            shape, _, dtype = member.header()
    return math.prod(shape) * dtype.itemsize


def _read_header(file: _Npy | _Npz, name: str) -> Shape:
    with file.member(name) as member:
        return member.header()[0]


def read_pieces(path: PathLike, key: str, shape: Shape) -> Iterator[Array]:
    """Yield an array from a .npy or .npz file in consecutive pieces of `shape`, read lazily."""
    with _opened_numpy(path) as file, file.member(key) as member:
        whole, order, dtype = member.header()
        # In Fortran order each piece is scattered over the file, so all of it is read at once.
        if order == "F":
            yield from member.elements(whole, order, dtype).reshape(-1, *shape)
            return
        for _ in range(math.prod(whole) // max(math.prod(shape), 1)):
            yield member.elements(shape, order, dtype)


@dataclass(frozen=True)
class _Npy:
    stream: IO[bytes]
    size: int

    def names(self) -> list[str]:
        return [""]

    def member(self, name: str) -> AbstractContextManager[_Npy]:
        return nullcontext(self)

    def read(self, name: str) -> Array:
        return self.elements(*self.header())

    def header(self) -> tuple[Shape, Literal["C", "F"], np.dtype[Any]]:
        npy: Any = np.lib.format  # Older numpy releases have no type annotations for this module.
        old = npy.read_magic(self.stream) == (1, 0)
        read = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            shape, fortran_order, dtype = read(self.stream)
        if dtype.hasobject:
            raise ValueError("it holds pickled objects, which irc never loads")
        if dtype == np.dtype("V2"):  # numpy saves bfloat16 as two opaque bytes.
            dtype = DType.BFLOAT16.numpy
        elif dtype.kind not in "biuf":
            raise ValueError(f"it holds {dtype} values, not real numbers")
        if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > self.size:
            raise ValueError(f"it is too short for the {dtype.name}{list(shape)} that it declares")
        return shape, "F" if fortran_order else "C", dtype

    def elements(self, shape: Shape, order: Literal["C", "F"], dtype: np.dtype[Any]) -> Array:
        """Read the next `shape` elements from the stream."""
        _check_size(shape, dtype.itemsize)
        data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
        for start in range(0, data.size, _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            if len(content := self.stream.read(chunk.size)) < chunk.size:
                raise ValueError("it is cut short")
            chunk[:] = np.frombuffer(content, np.uint8)
        return data.view(dtype).reshape(shape, order=order)


@dataclass(frozen=True)
class _Npz:
    archive: zipfile.ZipFile
    size: int

    def names(self) -> list[str]:
        return [name[:-4] for name in self.archive.namelist() if name.endswith(".npy")]

    def read(self, name: str) -> Array:
        with self.member(name) as member:
            return member.read("")

    @contextmanager
    def member(self, name: str) -> Iterator[_Npy]:
        member = self.archive.getinfo(f"{name}.npy")
        with self.archive.open(member) as stream:
            yield _Npy(stream, min(member.file_size, self.size * _MAX_DEFLATE_RATIO))


@dataclass(frozen=True)
class _Safetensors:
    handle: Any

    def names(self) -> list[str]:
        return list(self.handle.keys())

    def read(self, name: str) -> Array:
        header = self.handle.get_slice(name)
        dtype = header.get_dtype()
        if dtype.startswith(("F4", "F6", "F8", "C")):
            raise ValueError(f"{name} holds {dtype} values, for which irc has no dtype")
        _check_size(header.get_shape(), 1 if dtype == "BOOL" else int(dtype.lstrip("BFIU")) // 8)
        if dtype == "BF16":
            import ml_dtypes  # noqa: F401 (it teaches numpy the name that safetensors asks for)
        return np.asarray(self.handle.get_tensor(name))


def _check_size(shape: Shape, itemsize: int) -> None:
    same_width = {1: DType.INT8, 2: DType.FLOAT16, 4: DType.FLOAT32}.get(itemsize, DType.FLOAT64)
    check_tensor_size(TensorType(same_width, tuple(shape)), "an array in this file")


@contextmanager
def _opened_numpy(path: PathLike) -> Iterator[_Npy | _Npz]:
    with _opened(path) as file:
        if isinstance(file, _Safetensors):
            raise ValueError("it is not a .npy or .npz file")
        yield file


@contextmanager
def _opened(path: PathLike) -> Iterator[_Npy | _Npz | _Safetensors]:
    """Open an array file, detecting its format from its first bytes instead of its suffix."""
    try:
        with open_regular(path) as stream:
            size = os.fstat(stream.fileno()).st_size
            start = stream.read(9)
            stream.seek(0)
            if start.startswith(_NPY_MAGIC):
                yield _Npy(stream, size)
            elif is_safetensors(start):
                with safetensors.safe_open(path, "numpy") as handle:
                    yield _Safetensors(handle)
            elif start.startswith(_ZIP_MAGIC):
                with zipfile.ZipFile(stream) as archive:
                    yield _Npz(archive, size)
            else:
                raise ValueError("it is not a .npy, .npz or .safetensors file")
    except (OSError, *_DAMAGE) as failure:
        reason = getattr(failure, "strerror", None) or failure
        raise error("file-read", f"cannot read {os.fspath(path)}: {reason}") from None
