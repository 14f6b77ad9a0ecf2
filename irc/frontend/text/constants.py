"""Reads the elements of a `Const` statement, from `value=`, `file=`, `seed=` or `base64=`."""

import base64
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from irc.data.array_files import read_array
from irc.data.arrays import as_numbers, fit
from irc.diagnostics import IrcError, error, listing, suggestion
from irc.frontend.types import literal_dtype
from irc.ops.sources import Const, Held, check_constant_type
from irc.ops.values import kind_of, shown
from irc.tensor import Array, DType, TensorType

_FORMS = ("value", "file", "seed", "base64")
ATTRIBUTES = (*_FORMS, "key")
_KINDS = {"file": str, "key": str, "seed": int, "base64": str}


def read_constant(
    given: Mapping[str, Any], type: TensorType | None, load: Callable[..., Const]
) -> Const:
    """Build a constant from the attributes and the declared type of its statement."""
    form = _form(given)
    if type:
        check_constant_type(type)
    with _errors_about(form):
        if form == "value":
            return _from_value(given["value"], type)
        if form == "file":
            return load(given["file"], given.get("key"), type)
        if type is None:
            message = f"Const({form}=...) needs a type after it, such as : float16[8, 3]"
            raise error("const-type", message)
        return Const.seeded(type, given["seed"]) if form == "seed" else _decoded(given[form], type)


def load_constant(folder: Path, file: str, key: str | None, type: TensorType | None) -> Const:
    path = folder / file
    # The path may have been written on Windows, with backslashes.
    if not os.path.lexists(path):
        path = folder / file.replace("\\", "/")
    what = file if key is None else f"{key} in {file}"
    array = as_numbers(read_array(path, key), what, "const")
    if type is None:
        if (dtype := DType.named(array.dtype)) is None:
            raise error("const-type", f"{what} is {array.dtype}; write a type after the Const")
        type = TensorType(dtype, array.shape)
    return Const(type=type, source=Held(fit(array, type, what, "const"), path, key))


@contextmanager
def _errors_about(attribute: str) -> Iterator[None]:
    """Attribute the block's errors to `attribute`, or to `key` if an array name was wrong."""
    try:
        yield
    except IrcError as refusal:
        keys = {"file-key": ("key", attribute)}
        about = (replace(d, subjects=keys.get(d.rule, (attribute,))) for d in refusal.diagnostics)
        raise IrcError(*about) from None


def _form(given: Mapping[str, Any]) -> str:
    for name, value in given.items():
        with _errors_about(name):
            if name not in ATTRIBUTES:
                hint = suggestion(name, ATTRIBUTES) or f"; it takes {listing(_FORMS)}"
                raise error("unknown-attribute", f"Const has no attribute named {name}{hint}")
            if name in _KINDS and type(value) is not _KINDS[name]:
                expected = kind_of(_KINDS[name]).description
                raise error("attribute-type", f"{name} must be {expected}, not {shown(value)}")
    forms = [form for form in _FORMS if form in given]
    if len(forms) != 1:
        message = f"Const takes one of {listing(_FORMS)}, but was given {listing(forms, 'and')}"
        raise error("const-form", message)
    if "key" in given and forms != ["file"]:
        raise error("const-form", "key chooses an array in a file, so it goes only with file=")
    return forms[0]


def _from_value(value: Any, type: TensorType | None) -> Const:
    array = as_numbers(value, "the value", "const")
    if type is None:
        type = TensorType(literal_dtype(array), array.shape)
    if not array.ndim:
        return Const.filled(type, value)
    if array.size == type.size == 0:
        return Const.filled(type, 0)
    return Const(type=type, source=Held(fit(array, type, "the value", "const")))


def _decoded(text: str, type: TensorType) -> Const:
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError:
        raise error("attribute-type", "this is not base64 text") from None
    if len(data) != type.nbytes:
        raise error("const-shape", f"base64 gives {len(data)} bytes; {type} takes {type.nbytes}")
    array: Array = np.frombuffer(data, type.dtype.numpy).reshape(type.shape)
    return Const(type=type, source=Held(array))
