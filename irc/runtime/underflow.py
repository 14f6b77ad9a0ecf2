"""Warns about an input or output whose values, or their variation, are too small for float16."""

from collections.abc import Mapping

import numpy as np

from irc.diagnostics import warn
from irc.program.program import Place, Program
from irc.tensor import FLOAT16_LEAST_NORMAL, Array, DType

# If a tensor's peak is below this, its rounding error typically exceeds 0.2%.
_LEAST_PEAK = FLOAT16_LEAST_NORMAL / 2
# The rounding error may be this share of the standard deviation. A mean of about 50 deviations
# reaches it.
_MOST_ROUNDING = 0.01
_SAMPLE_SIZE = (
    64  # A sample of this many elements nearly always suffices to show that a tensor is fine.
)


class UnderflowWatch:
    """Checks the float32 inputs and outputs that are stored as float16, and warns once
    about each.
    """

    def __init__(self, program: Program) -> None:
        halves = {layer.origin for layer in program.layers if layer.type.dtype is DType.FLOAT16}
        converted = (x for x in program.layers if x.place is Place.EDGE and x.origin in halves)
        narrowed = halves | {layer.name for layer in converted}
        types = {**program.inputs, **program.outputs}
        self._watched = {
            name for name in narrowed & types.keys() if types[name].dtype is DType.FLOAT32
        }

    def check(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            is_watched = name in self._watched and array.dtype == np.float32 and array.size
            if not is_watched or _is_plainly_fine(array):
                continue
            if fault := _too_small(array) or _too_far_from_zero(array):
                self._watched = self._watched - {name}
                warn(
                    f"{name} {fault}, which float16 holds coarsely; if that is "
                    "typical, compile with such inputs (--calibration PATH, or calibration=)"
                )


def _sample(array: Array) -> Array:
    return np.asarray(array.flat[:: array.size // _SAMPLE_SIZE + 1])


def _is_plainly_fine(array: Array) -> bool:
    """Whether a quick sample shows the array to be safe, by varying widely compared with
    its peak.
    """
    sample = _sample(array).tolist()
    low, high = min(sample), max(sample)
    return bool(high - low > 0.6 * max(high, -low) >= _LEAST_PEAK)


def _too_small(array: Array) -> str | None:
    if np.abs(_sample(array)).max() >= _LEAST_PEAK:
        return None
    peak = np.abs(array).max()
    return f"reaches only {peak:.3g}" if 0 < peak < _LEAST_PEAK else None


def _too_far_from_zero(array: Array) -> str | None:
    """Describe the array if float16's rounding is large compared with its variation.

    For example, 1000.3 becomes 1000.5, and a later norm or difference would expose that error.
    """

    def is_coarse(values: Array) -> bool:
        with np.errstate(all="ignore"):
            deviation, rounding = values.std(dtype=float), values - DType.FLOAT16.narrow(values)
            return bool(0 < deviation * _MOST_ROUNDING < rounding.std(dtype=float))

    if not (is_coarse(_sample(array)) and is_coarse(array)):
        return None
    return f"varies by only {array.std(dtype=float):.3g} about {array.mean(dtype=float):.4g}"
