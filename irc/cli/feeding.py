"""Runs a program that was compiled in steps for `irc run`, by pushing a sequence into a feed."""

from collections.abc import Callable, Mapping

import numpy as np

from irc.data.arrays import random_inputs
from irc.diagnostics import error
from irc.program import Program
from irc.runtime.session import Session
from irc.stepping.sequencer import Arrays, Sequencer, with_frames
from irc.stepping.timing import Stepping
from irc.tensor import Array, round_up

_LEAST_FRAMES = 16
# A program with no time axis is pushed this many times, as one push would not exercise its state.
PUSHES = 4


def sequence(program: Program, given: Mapping[str, Array], frames: int | None, seed: int) -> Arrays:
    """Return a whole input sequence: the `given` inputs, and random ones of the same length.

    If no given input sets the length, it is `frames`, or else enough to fill the ring buffers.
    """
    stepping = program.stepping or Stepping()
    axes = {name: track.axis for name, track in stepping.tracks.items() if name in program.inputs}
    lengths = (x.shape[axes[name]] for name, x in given.items() if axes.get(name, x.ndim) < x.ndim)
    summary = program.summary()
    usual = round_up(_LEAST_FRAMES + summary["delay_frames"], summary["step"] or 1)
    if not (frames := next(lengths, frames or usual)):
        raise error("input-shape", "the inputs hold no frames")
    types = with_frames(program.inputs, stepping, frames)
    drawn = random_inputs({name: type for name, type in types.items() if name not in given}, seed)
    return Sequencer(stepping, program.inputs, program.outputs).checked({**given, **drawn})


def pushes(program: Program, inputs: Arrays) -> list[Arrays]:
    """Cut a sequence into pushes of one step each. The last one may be short of a step.

    A program with no time axis gets the same inputs `PUSHES` times.
    """
    tracks = (program.stepping or Stepping()).tracks
    if not tracks:
        return [inputs] * PUSHES
    name = next(name for name in inputs if name in tracks)
    frames, step = inputs[name].shape[tracks[name].axis], tracks[name].cadence.rate
    starts = range(step, frames, step)
    parts = {n: np.split(x, starts, tracks[n].axis) for n, x in inputs.items() if n in tracks}
    return [
        inputs | dict(zip(parts, part, strict=True)) for part in zip(*parts.values(), strict=True)
    ]


def fed(
    session: Session, inputs: Arrays, progress: Callable[[int, int], object]
) -> tuple[Arrays, Arrays]:
    """Run a sequence through a feed, and return its outputs and its states after the last push.

    The outputs are joined along time. With no time axis they are those of the last push.
    """
    stepping = session.program.stepping or Stepping()
    parts, steps = [], pushes(session.program, inputs)
    with session.feed() as feed:
        for done, step in enumerate(steps):
            progress(done, len(steps))
            parts.append(feed.push(step))
        states = feed.state() if stepping.states else {}
        if not stepping.tracks:
            return parts[-1], states
        parts.append(feed.finish())
    joined = {n: np.concatenate([p[n] for p in parts], stepping.tracks[n].axis) for n in parts[0]}
    return joined, states


def first_step(program: Program, inputs: Arrays) -> Arrays:
    tracks = (program.stepping or Stepping()).tracks
    return inputs | {
        name: inputs[name].take(range(track.cadence.rate), track.axis, mode="wrap")
        for name, track in tracks.items()
        if name in inputs
    }
