"""Builds a `TensorType` from the dtype, dims and format that a user writes in text or Python."""

from collections.abc import Callable

from irc.data.limits import MAX_NESTING
from irc.diagnostics import NOWHERE, Diagnostic, IrcError, Location, listing, suggestion
from irc.ops.base import Ints
from irc.ops.values import kind_of, shown
from irc.tensor import Array, DType, Format, NamedEnum, TensorType

_DIMS = kind_of(Ints)


def tensor_type(
    dtype: object,
    dims: object,
    format: object,
    locate: Callable[[int], Location] = lambda _: NOWHERE,
) -> TensorType:
    """Validate a dtype, dims and a format, each by itself, and return their `TensorType`.

    `locate(i)` gives the location of the i-th of those three, for errors. Whether the rank suits
    the format is checked later.
    """
    known_dtype, known_format = DType.named(dtype), Format.named(format)
    found = []
    if known_dtype is None:
        found.append(Diagnostic("unknown-dtype", _unknown("dtype", dtype, DType), locate(0)))
    try:
        shape = _DIMS.convert(dims)
        if len(shape) > MAX_NESTING:
            message = f"a tensor may have {MAX_NESTING} dims, not {len(shape)}"
            found.append(Diagnostic("too-deep", message, locate(1)))
    except ValueError:
        message = f"dims are a list of integers, with -1 for an unknown one, not {shown(dims)}"
        found.append(Diagnostic("dim-value", message, locate(1)))
    except OverflowError:
        found.append(Diagnostic("int64-overflow", "a dim may be at most 2^63 - 1", locate(1)))
    if known_format is None:
        found.append(Diagnostic("unknown-format", _unknown("format", format, Format), locate(2)))
    if found or known_dtype is None or known_format is None:
        raise IrcError(*found)
    return TensorType(known_dtype, shape, known_format)


def literal_dtype(array: Array) -> DType:
    """Return the default dtype of a literal that has none: bool, int32 or float32."""
    return {"b": DType.BOOL, "i": DType.INT32}.get(array.dtype.kind, DType.FLOAT32)


def _unknown(what: str, word: object, known: type[NamedEnum]) -> str:
    hint = suggestion(str(word), map(str, known)) or f"; use {listing(known)}"
    return f"there is no {what} named {word}{hint}"
