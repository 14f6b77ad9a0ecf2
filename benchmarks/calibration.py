"""Fits the cost model to times that were measured on boards.

    python -m benchmarks.calibration [LAYERS.csv]

It prints the fitted constants and the errors. rocket's are fitted to the rows of `board_times.py`.
rknpu's are fitted to a table of layers that the vendor's runtime timed, which is not part of the
project; docs/reference/performance.md names its sources and its columns.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.board_times import CALIBRATION, VALIDATION, Row, read_layers
from irc.npu.cost import TIMINGS, Timing
from irc.options import Driver

RKNPU, ROCKET = TIMINGS[Driver.RKNPU], TIMINGS[Driver.ROCKET]
# Only these sets of the table of layers are fitted. The others are held out.
FITTED_SETS = ("relu8n", "v8n")
_CHAINED_TASK_US = 15  # the time of a tiny task, on a rocket kernel that was patched to chain tasks


def estimate(row: Row, timing: Timing) -> float:
    task_us = min(timing.task_us, timing.task_us if row.restarted else _CHAINED_TASK_US)
    timing = replace(timing, clock_mhz=row.clock_mhz, task_us=task_us)
    busy = row.tasks * timing.task(row.work)
    traffic = row.cores * row.tasks * row.work.traffic
    return row.submits * timing.submit_us + timing.together([busy], traffic)


def errors(rows: Sequence[Row], timing: Timing) -> np.ndarray:
    """Each row's estimate over its measured time, less one."""
    return np.array([estimate(row, timing) / row.measured_us - 1 for row in rows])


def fit(rows: Sequence[Row], model: Callable[..., Timing], guess: Sequence[float]) -> Timing:
    """Fit `model`'s constants by least squares on the logarithms of the times, to two digits.

    The model is not smooth, so the search tries every neighbouring point instead of following a
    gradient.
    """

    def misfit(logs: np.ndarray) -> float:
        return float(np.square(np.log1p(errors(rows, model(*np.exp(logs).tolist())))).sum())

    logs, step = np.log(guess), 0.25
    moves = np.array(list(product((0, -1, 1), repeat=len(logs))))
    while step > 1e-4:
        move = min(moves, key=lambda move: misfit(logs + step * move))
        logs, step = logs + step * move, step if move.any() else step / 2
    return model(*(float(f"{value:.2g}") for value in np.exp(logs)))


def fit_rocket() -> Timing:
    def model(task_us: float, submit_us: float, rate: float, exposed: float) -> Timing:
        rates = {f"{kind}_bytes_per_us": rate for kind in ("feature", "sweep", "stream")}
        return replace(ROCKET, task_us=task_us, submit_us=submit_us, exposed=exposed, **rates)

    return fit(CALIBRATION, model, (20, 30, 11_000, 0.5))


def fit_rknpu(sets: dict[str, list[Row]]) -> Timing:
    """Fit rknpu's rates for loading features and for sweeps.

    The rate for streaming weights and outputs is not fitted, because it limits none of the rows.
    """

    def model(features: float, sweeps: float) -> Timing:
        return replace(RKNPU, feature_bytes_per_us=features, sweep_bytes_per_us=sweeps)

    return fit([row for name in FITTED_SETS for row in sets[name]], model, (8000, 8000))


def _show(name: str, rows: Sequence[Row], timing: Timing) -> None:
    off = errors(rows, timing)
    print(f"{name:26} median error {np.median(off):+4.0%}, its size {np.median(abs(off)):4.0%}")


if __name__ == "__main__":
    print(rocket := fit_rocket())
    _show("rocket, fitted", CALIBRATION, rocket)
    _show("rknpu, published layers", VALIDATION, RKNPU)
    for path in sys.argv[1:]:
        print(rknpu := fit_rknpu(sets := read_layers(Path(path))))
        for name, rows in sets.items():
            _show(f"rknpu, {name}{', fitted' * (name in FITTED_SETS)}", rows, rknpu)
