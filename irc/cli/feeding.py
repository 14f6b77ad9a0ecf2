"""`irc run` for a program that is one step: a whole sequence goes through a feed."""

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
PUSHES = 4  # of the same inputs, where one push is one run: the first alone would use no state


def sequence(program: Program, given: Mapping[str, Array], frames: int | None, seed: int) -> Arrays:
    """The given inputs, and random ones of as many frames: by default, enough to fill the rings."""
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


def fed(session: Session, inputs: Arrays, progress: Callable[[int, int], object]) -> Arrays:
    """The joined results of the sequence; without time, those of the last push."""
    tracks = (session.program.stepping or Stepping()).tracks
    with session.feed() as feed:
        if not tracks:
            return [feed.push(inputs) for _ in range(PUSHES)][-1]
        name = next(name for name in inputs if name in tracks)
        frames, step = inputs[name].shape[tracks[name].axis], tracks[name].cadence.rate
        parts = []
        for first in range(0, frames, step):
            progress(first, frames)
            taken = range(first, min(first + step, frames))
            part = {
                n: x.take(taken, tracks[n].axis) if n in tracks else x for n, x in inputs.items()
            }
            parts.append(feed.push(part))
        parts.append(feed.finish())
    return {name: np.concatenate([p[name] for p in parts], tracks[name].axis) for name in parts[0]}


def first_step(program: Program, inputs: Arrays) -> Arrays:
    tracks = (program.stepping or Stepping()).tracks
    return inputs | {
        name: inputs[name].take(range(track.cadence.rate), track.axis, mode="wrap")
        for name, track in tracks.items()
        if name in inputs
    }
