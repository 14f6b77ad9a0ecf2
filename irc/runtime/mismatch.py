"""Defines when a board's values differ from the simulator's, and the errors that report it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from irc.diagnostics import Diagnostic, IrcError, listing
from irc.npu.modes import Evidence, shapes_of
from irc.program.dataflow import task_modes
from irc.program.program import Program
from irc.tensor import Array, DType

MISMATCH = "device-mismatch"
_SELFTEST = "irc selftest -o board.json && irc compile MODEL --board board.json"


class DeviceMismatch(IrcError):
    """A board did not compute what the simulator does.

    `layer` is the user's name for the first layer that departs, and `modes` are the hardware modes
    of its tasks. `suspects` are the modes most likely to be at fault, which a compiler should
    avoid first. Both are empty if every layer is right when it runs alone.
    """

    layer: str = ""
    modes: tuple[str, ...] = ()
    suspects: tuple[str, ...] = ()


class Tolerance(NamedTuple):
    """Each value may be off by `error`, and the share `outliers` of them by any amount."""

    error: float
    outliers: float = 0

    @staticmethod
    def of_floats(peak: float, is_bfloat16: bool) -> Tolerance:
        """Return the tolerance for floats, which allows for the chip's unknown summation order."""
        return Tolerance(peak * (0.02 if is_bfloat16 else 0.005))

    def difference(self, found: Array, expected: Array, reference: str = "the simulator") -> str:
        """A description of the values that are off, or an empty string if there are few enough.

        No source says what the chip makes of a NaN, so any value passes where one is expected.
        """
        with np.errstate(all="ignore"):
            agrees = (np.abs(found - expected) <= self.error) | (found == expected)
        wrong = np.flatnonzero(~(agrees | np.isnan(expected)))
        if len(wrong) <= np.ceil(self.outliers * expected.size):
            return ""
        return (
            f"{len(wrong)} of {expected.size} values differ; the device gave "
            f"{found.flat[wrong[0]]:g} where {reference} gave {expected.flat[wrong[0]]:g}"
        )


def peak_of(values: Array) -> float:
    """The largest finite magnitude."""
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def difference(found: Array, expected: Array, reference: str = "the simulator") -> str:
    """Describe how two arrays differ by more than rounding, or return "".

    Integers must be equal.
    """
    dtype = DType.of(expected)
    found, expected = (dtype.widen(array).astype(np.float64) for array in (found, expected))
    peak = peak_of(expected) if dtype.is_float else 0
    return Tolerance.of_floats(peak, dtype is DType.BFLOAT16).difference(found, expected, reference)


def layer_mismatch(program: Program, index: int, difference: str) -> DeviceMismatch:
    """The error for a layer that departs, after all earlier layers have agreed."""
    by_task, layer = task_modes(program), program.layers[index]
    own = {mode for task, modes in by_task.items() if task.layer == index for mode in modes}
    # A mode that an earlier layer has just used correctly is less likely to be the cause.
    untried = own.difference(*(modes for task, modes in by_task.items() if task.layer < index))
    weakest = max(mode.evidence for mode in untried or own)
    suspects = sorted(mode.name for mode in untried or own if mode.evidence is weakest)
    shapes = (shapes_of(task.words) for task in by_task if task.layer == index)
    modes = sorted({mode.name for mode in own}.union(*shapes))
    command = f"`{_SELFTEST}`"
    if any(mode.evidence is not Evidence.REPORTED for mode in own):
        command = f"`irc compile MODEL --proven-only`, or {command}"
    place = f", {layer.location}" if layer.location else ""
    message = (
        f"the board departs from the simulator at the layer {layer.origin} ({layer.operator}"
        f"{place}): {difference}. Its tasks use the hardware modes {listing(modes, 'and')}. "
        f"To compile round them, run {command}"
    )
    mismatch = DeviceMismatch(Diagnostic(MISMATCH, message))
    mismatch.layer, mismatch.modes, mismatch.suspects = layer.origin, tuple(modes), tuple(suspects)
    return mismatch


def unrepeatable(name: str, difference: str) -> DeviceMismatch:
    """The error for a run that was wrong, though each layer is right when it runs alone."""
    message = (
        f"the board's {name} was wrong, but is right when the layers are submitted one by one: "
        f"{difference}. Open the session with chain=False (--no-chain), or run `{_SELFTEST}`"
    )
    mismatch = DeviceMismatch(Diagnostic(MISMATCH, message))
    mismatch.layer = name
    return mismatch
