"""Fits the cost model to times from boards. Run it as a module to list each row's error."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from benchmarks.board_times import CALIBRATION, VALIDATION, Row
from irc.npu.cost import TIMINGS, Timing
from irc.options import Driver


class Constants(NamedTuple):
    restarted_task_us: float
    submit_us: float
    core_bytes_per_us: float
    exposed: float


def in_use() -> Constants:
    rknpu, rocket = TIMINGS[Driver.RKNPU], TIMINGS[Driver.ROCKET]
    return Constants(rocket.task_us, rknpu.submit_us, rknpu.core_bytes_per_us, rknpu.exposed)


def estimate(row: Row, constants: Constants) -> float:
    restarted_task_us, *others = constants
    timing = Timing(row.clock_mhz, restarted_task_us if row.restarted else Timing.task_us, *others)
    busy = row.tasks * timing.task(row.work)
    traffic = row.cores * row.tasks * row.work.traffic
    return row.submits * timing.submit_us + timing.together([busy], traffic)


def errors(rows: Sequence[Row], constants: Constants) -> np.ndarray:
    """Return each row's relative error, which is `estimate / measured - 1`."""
    return np.array([estimate(row, constants) / row.measured_us - 1 for row in rows])


def fit() -> Constants:
    """Fit the constants by least squares on the logarithms of the times, to two digits.

    The model is not smooth, so the search tries every neighbouring point instead of following a
    gradient.
    """

    def misfit(logs: np.ndarray) -> float:
        return float(
            np.square(np.log1p(errors(CALIBRATION, Constants(*np.exp(logs).tolist())))).sum()
        )

    logs, step = np.log(Constants(20, 30, 11_000, 0.5)), 0.25
    moves = np.array(list(product((0, -1, 1), repeat=len(logs))))
    while step > 1e-4:
        move = min(moves, key=lambda move: misfit(logs + step * move))
        logs, step = logs + step * move, step if move.any() else step / 2
    return Constants(*(float(f"{value:.2g}") for value in np.exp(logs)))


if __name__ == "__main__":
    print(fitted := fit())
    for rows in (CALIBRATION, VALIDATION):
        print()
        for row, off in zip(rows, errors(rows, fitted), strict=True):
            print(f"{row.name:48} {row.measured_us:8.0f} us measured, estimate {off:+5.0%}")
