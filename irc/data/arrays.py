"""Checks and converts users' arrays to tensor types, generates random ones, and compares them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from irc.data.limits import check_tensor_size
from irc.diagnostics import Diagnostic, IrcError, error, listing, suggestion
from irc.tensor import Array, DType, Shape, TensorType


def conform(inputs: Mapping[str, Any], types: Mapping[str, TensorType]) -> dict[str, Array]:
    """Check `inputs` against `types`, and return C-ordered arrays of the declared dtypes.

    An array is copied only if it must be converted.
    """
    expected = ", ".join(f"{name}: {type}" for name, type in types.items()) or "none"
    if not isinstance(inputs, Mapping):
        message = f"inputs go in a dict by name, not a {type(inputs).__name__}; expected {expected}"
        raise error("input-name", message)
    missing = [name for name in types if name not in inputs]
    hints = {name: suggestion(str(name), missing) for name in inputs if name not in types}
    # Missing inputs go unreported after an unknown name, which is probably a misspelling of one.
    diagnostics = [
        Diagnostic("input-name", f"there is no input named {name}; the inputs are {expected}{hint}")
        for name, hint in hints.items()
    ] or [
        Diagnostic("input-missing", f"the input {name} is missing; expected {types[name]}")
        for name in missing
    ]
    arrays = {}
    for name in (name for name in types if name in inputs):
        try:
            arrays[name] = fit(inputs[name], types[name], f"the input {name}")
        except IrcError as refusal:
            diagnostics += refusal.diagnostics
    if diagnostics:
        raise IrcError(*diagnostics)
    return arrays


def choose_shapes(inputs: Any, choices: Sequence[Mapping[str, TensorType]]) -> int:
    """Return the index of the first of `choices` whose shapes match `inputs`.

    Inputs that are missing or misnamed fit any choice, and are left for `conform` to refuse.
    """
    if len(choices) == 1 or not isinstance(inputs, Mapping):
        return 0
    names = [name for name in choices[0] if name in inputs]
    given = {name: as_numbers(inputs[name], f"the input {name}", "input").shape for name in names}
    for index, types in enumerate(choices):
        if all(types[name].admits(shape) for name, shape in given.items()):
            return index
    offered = (" with ".join(f"{n} {list(types[n].shape)}" for n in names) for types in choices)
    found = " with ".join(f"{name} {list(shape)}" for name, shape in given.items())
    raise error("input-shape", f"no program takes {found}; the shapes are {listing(offered)}")


def fit(value: Any, type: TensorType, what: str, kind: str = "input") -> Array:
    """Convert `value` to an array of `type`, in its storage form.

    Errors describe the value as `what`. Their rules are `kind` plus "-shape", "-dtype" or "-range".
    """
    array = as_numbers(value, what, kind)
    if not type.admits(array.shape):
        message = f"{what} has the shape {list(array.shape)}; expected {type}"
        raise error(f"{kind}-shape", message + _transpose_hint(array.shape, type))
    if array.dtype != type.dtype.numpy:
        check_tensor_size(type.with_shape(array.shape), what)
        array = _converted(array, type, what, kind)
    return np.asarray(array, order="C")


def as_numbers(value: Any, what: str, kind: str) -> Array:
    """Convert `value` to an array of real numbers or booleans in native byte order, or raise."""
    if isinstance(value, np.ma.MaskedArray) and np.any(value.mask):
        raise error(f"{kind}-dtype", f"{what} has masked elements; fill them first")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as failure:
        raise error(f"{kind}-shape", f"{what} is not a rectangular array: {failure}") from None
    if array.dtype.kind not in "biuf" and array.dtype.name != DType.BFLOAT16:
        message = f"{what} holds {array.dtype.name} values; expected real numbers of up to 64 bits"
        raise error(f"{kind}-dtype", message)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _converted(array: Array, type: TensorType, what: str, kind: str) -> Array:
    dtype = type.dtype
    if not array.size:
        return np.zeros(array.shape, dtype.numpy)
    if not dtype.is_float:
        if array.dtype.kind not in "biu":
            message = f"{what} holds {array.dtype.name} values; expected the integers of {type}"
            raise error(f"{kind}-dtype", message)
        low, high = map(int, dtype.bounds)
        least, most = int(array.min()), int(array.max())
        if least < low or most > high:
            message = f"{what} holds {least if least < low else most}; {dtype} is {low} to {high}"
            raise error(f"{kind}-range", message)
        return array.astype(dtype.numpy, order="C")
    if dtype is DType.HIFLOAT8 and kind == "input" and array.dtype.kind in "iu":
        message = f"{what} holds {array.dtype.name} values; give hifloat8 as uint8 codes or floats"
        raise error(f"{kind}-dtype", message)
    if array.dtype.name == DType.BFLOAT16:
        array = DType.BFLOAT16.widen(array)
    stored = dtype.narrow(array)
    infinite = np.isinf(dtype.widen(stored) if dtype is DType.HIFLOAT8 else stored)
    if infinite.any() and (lost := array[infinite & np.isfinite(array)]).size:
        raise error(f"{kind}-range", f"{what} holds {lost[0]}, which overflows {dtype}")
    return stored


def _transpose_hint(shape: Shape, type: TensorType) -> str:
    if type.admits((1, *shape)):
        return "; add the batch axis"
    return "; are its axes in another order?" if sorted(shape) == sorted(type.shape) else ""


def random_inputs(types: Mapping[str, TensorType], seed: int = 0) -> dict[str, Array]:
    """Generate an array for each static type: floats in [-1, 1), integers in a byte's range."""
    if not (isinstance(seed, int | np.integer) and int(seed) in SEEDS):
        raise error("option-value", f"a seed is from 0 to {SEEDS[-1]}, not {seed!r}")
    generator = np.random.RandomState(seed)
    arrays = {}
    for name, type in types.items():
        if not type.is_static:
            message = f"the input {name} is {type}, so no values can be made up for it"
            raise error("unbound-shape", f"{message}; give it an array or a shape")
        check_tensor_size(type, f"the input {name}")
        arrays[name] = random_array(type, generator, -1.0, 1.0)
    return arrays


_RANDOM_CHUNK = 1 << 18
SEEDS = range(1 << 32)
_RANDOM_INTEGERS = {DType.BOOL: (0, 2), DType.UINT8: (0, 256)}


def random_array(
    type: TensorType, generator: np.random.RandomState, low: float, high: float
) -> Array:
    """Generate uniform random values, in chunks so that no large temporary array is needed."""
    flat = np.empty(type.size, type.dtype.numpy)
    for start in range(0, flat.size, _RANDOM_CHUNK):
        chunk = flat[start : start + _RANDOM_CHUNK]
        if type.dtype.is_float:
            values = generator.uniform(low, high, chunk.size).astype(np.float32)
            chunk[:] = type.dtype.narrow(values)
        else:
            least, end = _RANDOM_INTEGERS.get(type.dtype, (-128, 128))
            chunk[:] = generator.randint(least, end, size=chunk.size, dtype=np.int32)
    return flat.reshape(type.shape)


def relative_error(got: Array, expected: Array) -> float:
    """Return the relative L2 error of `got`, ignoring NaNs and infinities that match.

    The result is infinite if a NaN or an infinity does not match, or if `expected` is all zeros and
    `got` is not.
    """
    finite = np.isfinite(got) & np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return math.inf
    if np.array_equal(got := got[finite], expected := expected[finite]):
        return 0.0
    reference = expected.astype(np.float64)
    if not (scale := np.abs(reference).max()):
        return math.inf
    reference /= scale
    with np.errstate(over="ignore"):
        ratio = float(np.linalg.norm(got / scale - reference) / np.linalg.norm(reference))
    # The arrays differ, so the result must not be 0, even if float64 rounds the difference away.
    return max(ratio, math.ulp(0))
