"""Fitting the cost model to times from boards. Run as a module, it lists each row's error."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.board_times import CALIBRATION, VALIDATION, Row
from irc.npu.cost import TIMINGS, Timing
from irc.options import Target


class Constants(NamedTuple):
    restarted_task_us: float
    submit_us: float
    core_bytes_per_us: float
    exposed: float


def in_use() -> Constants:
    rknpu, rocket = TIMINGS[Target.RKNPU], TIMINGS[Target.ROCKET]
    return Constants(rocket.task_us, rknpu.submit_us, rknpu.core_bytes_per_us, rknpu.exposed)


def estimate(row: Row, constants: Constants) -> float:
    restarted_task_us, *others = constants
    timing = Timing(row.clock_mhz, restarted_task_us if row.restarted else Timing.task_us, *others)
    busy = row.tasks * timing.task(row.work)
    traffic = row.cores * row.tasks * row.work.traffic
    return row.submits * timing.submit_us + timing.together([busy], traffic)


def errors(rows: Sequence[Row], constants: Constants) -> np.ndarray:
    """Each row's estimate over its measured time, less one."""
    return np.array([estimate(row, constants) / row.measured_us - 1 for row in rows])


def fit() -> Constants:
    """Least squares on the logarithms of the times, to two digits, by Gauss-Newton steps."""

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.log1p(errors(CALIBRATION, Constants(*np.exp(logs))))

    logs, nudge = np.log(Constants(20, 30, 11_000, 0.5)), 1e-6
    for _ in range(200):
        now = residuals(logs)
        slopes = [(residuals(logs + step) - now) / nudge for step in nudge * np.eye(len(logs))]
        logs -= np.linalg.lstsq(np.transpose(slopes), now)[0] / 4
    return Constants(*(float(f"{value:.2g}") for value in np.exp(logs)))


if __name__ == "__main__":
    print(fitted := fit())
    for rows in (CALIBRATION, VALIDATION):
        print()
        for row, off in zip(rows, errors(rows, fitted), strict=True):
            print(f"{row.name:48} {row.measured_us:8.0f} us measured, estimate {off:+5.0%}")
