"""A tensor type from the three parts that users write, in text or in Python."""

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
    """`locate` gives the place of part 0, 1 or 2. Operators judge whether the parts agree."""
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
    """The dtype of numbers that were written out with none."""
    return {"b": DType.BOOL, "i": DType.INT32}.get(array.dtype.kind, DType.FLOAT32)


def _unknown(what: str, word: object, known: type[NamedEnum]) -> str:
    hint = suggestion(str(word), map(str, known)) or f"; use {listing(known)}"
    return f"there is no {what} named {word}{hint}"
