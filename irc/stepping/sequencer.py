"""Cuts pushed input of any length into fixed-size steps, and joins the steps' output frames."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from irc.data.arrays import conform
from irc.diagnostics import error
from irc.stepping.timing import OPEN, Clock, Stepping
from irc.tensor import UNKNOWN_DIM, Array, TensorType

Arrays: TypeAlias = dict[str, Array]
Types: TypeAlias = Mapping[str, TensorType]


def with_frames(types: Types, stepping: Stepping, frames: int) -> dict[str, TensorType]:
    """Return `types` with the length of each one's time axis set to `frames`."""
    axes = {name: track.axis for name, track in stepping.tracks.items()}
    return {name: _lengthened(type, axes.get(name), frames) for name, type in types.items()}


def _lengthened(type: TensorType, axis: int | None, frames: int) -> TensorType:
    return type.with_shape(tuple(frames if a == axis else dim for a, dim in enumerate(type.shape)))


class Turn(NamedTuple):
    """The inputs and the clock for one step that is ready to run."""

    inputs: Arrays
    clock: Clock


class Sequencer:
    """Tracks one sequence's progress: buffers pushed frames, and says which steps to run."""

    def __init__(self, stepping: Stepping, inputs: Types, outputs: Types) -> None:
        self._stepping, self._outputs = stepping, outputs
        self.types = with_frames(inputs, stepping, UNKNOWN_DIM)
        self._axes = {n: track.axis for n, track in stepping.tracks.items() if n in inputs}
        self._step = next((stepping.tracks[name].cadence.rate for name in self._axes), 0)
        self._steps = 0
        self._waiting = 0  # The number of buffered frames, which are too few to fill a step.
        # The buffered frames, or the last frame that ran if none is buffered.
        self._last: Arrays = {}

    def checked(self, inputs: Mapping[str, Any]) -> Arrays:
        """Validate and convert a push's inputs, so that it cannot fail halfway through."""
        arrays = conform(inputs, self.types)
        counts = {name: arrays[name].shape[axis] for name, axis in self._axes.items()}
        if len(set(counts.values())) > 1:
            given = " and ".join(f"{name} has {count}" for name, count in counts.items())
            raise error("input-shape", f"the inputs must have equally many frames, but {given}")
        return arrays

    def push(self, arrays: Arrays) -> Iterator[Turn]:
        if not self._axes:
            yield self._turn(arrays)
            return
        if self._waiting:
            arrays = arrays | {
                name: np.concatenate([self._last[name], arrays[name]], axis)
                for name, axis in self._axes.items()
            }
        count = max(arrays[name].shape[axis] for name, axis in self._axes.items())
        whole = count - count % self._step
        for first in range(0, whole, self._step):
            yield self._turn(self._cut(arrays, first, self._step))
        if count:
            self._waiting = count - whole
            self._last = self._cut(arrays, min(whole, count - 1), max(self._waiting, 1))

    def finish(self) -> Iterator[Turn]:
        """Yield the extra steps that flush each output's remaining frames at the end of a sequence.

        The last input frame is repeated to fill those steps.
        """
        total, first = self._steps * self._step + self._waiting, 0
        tracks = [self._stepping.tracks[name] for name in self._outputs if total]
        while any(
            track.cadence.frames(Clock(self._steps)).start < track.cadence.length(total)
            for track in tracks
        ):
            yield self._turn(self._cut(self._last, first, self._step), total)
            first += self._step

    def results(self, turns: Iterable[Turn], run: Callable[[Turn], Arrays]) -> Arrays:
        """Run `turns` and join their outputs along time, dropping frames outside the sequence."""
        if not self._axes:
            return next(map(run, turns), {})
        tracks = {name: self._stepping.tracks[name] for name in self._outputs}
        parts = {
            name: [np.empty(_lengthened(type, tracks[name].axis, 0).shape, type.dtype.numpy)]
            for name, type in self._outputs.items()
        }
        for turn in turns:
            outputs = run(turn)
            for name, track in tracks.items():
                first = track.cadence.frames(turn.clock).start
                stop = max(track.cadence.real(turn.clock).stop - first, 0)
                parts[name].append(_frames(outputs[name], track.axis, max(-first, 0), stop))
        return {name: np.concatenate(parts[name], track.axis) for name, track in tracks.items()}

    def _turn(self, inputs: Arrays, total: int = OPEN) -> Turn:
        clock, name = Clock(self._steps, total), self._stepping.clock
        self._steps += 1
        return Turn(inputs | ({name: np.array(clock, np.int64)} if name else {}), clock)

    def _cut(self, arrays: Arrays, first: int, count: int) -> Arrays:
        """Copy `count` frames from `first` on, repeating the last frame if there are too few.

        Inputs with no time axis are copied too, because the caller may reuse its arrays.
        """

        def cut(array: Array, axis: int) -> Array:
            if first + count <= array.shape[axis]:  # A slice is several times faster than `take`.
                return _frames(array, axis, first, first + count).copy()
            return array.take(range(first, first + count), axis, mode="clip")

        return {
            n: cut(x, self._axes[n]) if n in self._axes else x.copy() for n, x in arrays.items()
        }


def _frames(array: Array, axis: int, first: int, stop: int) -> Array:
    return array[(slice(None),) * axis + (slice(first, stop),)]
