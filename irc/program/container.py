"""Reads and writes the container of a `.npu` file: safetensors, a version and a checksum."""

import hashlib
import os
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from irc.data.files import PathLike, atomic_write, open_regular, reading
from irc.diagnostics import IrcError, error
from irc.tensor import Array
from irc.version import __version__

FORMAT_VERSION = 3
VERSION_KEY = "irc_format_version"  # This is the only metadata key.
CHECKSUM = "sha256"
_HEADER_LIMIT = 1 << 26
_DTYPES = ("U8", "U32", "U64")


class _Entry(msgspec.Struct):
    dtype: str
    data_offsets: tuple[int, int]


def damaged(detail: str) -> IrcError:
    return error("damaged-file", f"{detail}; copy or compile the file again")


def checksum(arrays: Mapping[str, Array]) -> Array:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}\n".encode())
        digest.update(array.reshape(-1).data)
    return np.frombuffer(digest.digest(), np.uint8)


def write(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """Write a safetensors file. That library would first copy all of it into one `bytes`."""
    stored = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    stored[CHECKSUM] = checksum(stored)
    names = sorted(stored, key=lambda name: (-stored[name].itemsize, name))  # This aligns them all.
    header: dict[str, Any] = {"__metadata__": {VERSION_KEY: str(FORMAT_VERSION)}}
    ends = accumulate((stored[name].nbytes for name in names), initial=0)
    for name, span in zip(names, pairwise(ends), strict=True):
        dtype = f"U{8 * stored[name].itemsize}"
        header[name] = {"dtype": dtype, "shape": stored[name].shape, "data_offsets": span}
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    with atomic_write(path) as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.writelines(stored[name].reshape(-1).data for name in names)


def read(path: PathLike) -> tuple[int, dict[str, Array]]:
    """Read a file, verify its checksum, and return its format version and its arrays."""
    try:
        with reading(path):
            version = _checked_version(path)
            arrays: dict[str, Array] = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, msgspec.DecodeError, ValueError) as failure:
        raise damaged(f"its table of contents is wrong ({failure})") from None
    recorded = arrays.pop(CHECKSUM, None)
    if recorded is None or not np.array_equal(recorded, checksum(arrays)):
        raise damaged("its contents do not match its checksum")
    return version, arrays


def _checked_version(path: PathLike) -> int:
    """Return the file's format version, after checking its header.

    safetensors gives the same vague error for any bad file. This function tells apart a file of
    another kind, a newer version, and a truncated file.
    """
    with open_regular(path) as stream:
        size = os.fstat(stream.fileno()).st_size
        length = int.from_bytes(stream.read(8), "little")
        text = stream.read(length) if length <= _HEADER_LIMIT else b""
    if not text.startswith(b"{"):
        raise _not_a_program(f"its {size} bytes do not begin as one")
    _check_size(size, 8 + length)
    try:
        header: dict[str, Any] = msgspec.json.decode(text)
    except RecursionError:
        raise damaged("its table of contents is nested too deeply") from None
    metadata = msgspec.convert(header.pop("__metadata__", {}), dict[str, str])
    if VERSION_KEY not in metadata:
        raise _not_a_program("it is a safetensors file with no irc format version")
    if (version := metadata[VERSION_KEY]) not in map(str, range(1, FORMAT_VERSION + 1)):
        message = (
            f"this file has format version {ascii(version[:20])[1:-1]}, and irc {__version__} "
            f"reads up to {FORMAT_VERSION}; upgrade irc, or compile the model again with this one"
        )
        raise error("format-version", message)
    entries = msgspec.convert(header, dict[str, _Entry]).values()
    _check_size(size, 8 + length + max((entry.data_offsets[1] for entry in entries), default=0))
    if any(entry.dtype not in _DTYPES for entry in entries):
        raise damaged("it holds an array of a type that the format does not use")
    return int(version)


def _check_size(found: int, needed: int) -> None:
    if found < needed:
        raise damaged(f"it is cut short: it has {found} bytes and needs at least {needed}")


def _not_a_program(detail: str) -> IrcError:
    return error("not-a-program", f"this is not a .npu file: {detail}; `irc compile` makes one")
