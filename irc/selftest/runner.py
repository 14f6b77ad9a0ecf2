"""Runs the probes in order, and derives a verdict on each hardware mode from their results."""

import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from itertools import product

import numpy as np

from irc.compiler import compile_with
from irc.data.arrays import random_inputs
from irc.data.files import PathLike, restored_if_writing_fails
from irc.diagnostics import IrcError
from irc.frontend import parse
from irc.npu.board_profile import VERSION, BoardProfile, Outcome, ProbeResult
from irc.npu.modes import MODES, shapes_of
from irc.options import CORES, Driver, Options
from irc.program import Program
from irc.program.dataflow import task_modes
from irc.runtime.boards import driver_version
from irc.runtime.device import HANG, TOO_FEW_CORES
from irc.runtime.session import Session, resolve_device
from irc.selftest.probes import (
    BEHAVIOURS,
    LINKED_TASKS,
    LUT_AFTER_PRODUCT,
    PROBES,
    THREE_CORES,
    Probe,
)
from irc.tensor import Array, DType
from irc.version import __version__

_OUTCOMES: dict[str, Outcome] = {HANG: "hung", "device-mismatch": "wrong", TOO_FEW_CORES: "skipped"}
_NEED_LINKS = ("weight-reuse", "data-reuse")


def selftest(
    device: str = "auto",
    path: PathLike | None = None,
    observe: Callable[[ProbeResult], object] = lambda result: None,
) -> BoardProfile:
    """Run every probe, safest first, and stop at the first hang.

    Before each probe, the profile is written to `path` as if that probe had hung, so that the file
    is accurate even if the board locks up. If writing fails, any older file is restored. `observe`
    is called with each probe's result.
    """
    test = _Test(resolve_device(device), path)
    with nullcontext() if path is None else restored_if_writing_fails(path):
        try:
            for probe in PROBES:
                observe(test.run(probe))
        finally:
            test.save(test.results)
    return test.profile(test.results)


class _Test:
    def __init__(self, device: str, path: PathLike | None) -> None:
        self.device, self.path = device, path
        self.target = Driver.ROCKET if device == Driver.ROCKET else Driver.RKNPU
        self.driver_version = None if device == "simulator" else driver_version(device)
        self.results: list[ProbeResult] = []

    def profile(self, results: list[ProbeResult]) -> BoardProfile:
        facts = __version__, self.device, platform.release()
        return BoardProfile(
            VERSION, *facts, _verdicts(results), tuple(results), self.driver_version
        )

    def save(self, results: list[ProbeResult]) -> None:
        if self.path is not None:
            self.profile(results).save(self.path)

    def run(self, probe: Probe) -> ProbeResult:
        self.results.append(self._result(probe))
        return self.results[-1]

    def _result(self, probe: Probe) -> ProbeResult:
        if any(result.outcome == "hung" for result in self.results):
            return ProbeResult(probe.name, "skipped", "the NPU has hung")
        verdicts = _verdicts(self.results)
        linked = False
        if self.target is Driver.RKNPU:
            linked = probe.name == LINKED_TASKS or verdicts.get(LINKED_TASKS, False)
            verdicts |= dict.fromkeys(() if linked else _NEED_LINKS, False)
        # This probe's lookup must read from memory, in a job of its own.
        if probe.name == LUT_AFTER_PRODUCT:
            linked, verdicts["conv-lut-int8"] = False, False
        if verdicts.get(probe.name) is False:
            return ProbeResult(probe.name, "skipped", "an earlier probe that used it failed")
        for program in _compilations(probe, self.target, verdicts):
            if probe.name in (modes := _modes(probe, program, linked)):
                return self._compared(probe, program, modes, linked)
        detail = f"its graph cannot use it on {self.target}, with the modes that have not failed"
        return ProbeResult(probe.name, "skipped", detail)

    def _compared(
        self, probe: Probe, program: Program, modes: tuple[str, ...], linked: bool
    ) -> ProbeResult:
        self.save([*self.results, ProbeResult(probe.name, "hung", "it never returned", modes)])
        inputs = random_inputs(program.inputs)
        with Session(program) as simulator:
            expected = simulator.run(inputs)["y"]
        try:
            with Session(program, self.device, chain=linked, check=False) as session:
                fault = _difference(session.run(inputs)["y"], expected, probe.tolerance)
                # The timed run comes second, because a cold NPU is slower.
                timed = session.profile(inputs)
        except IrcError as failure:
            rule, message = failure.diagnostics[0].rule, failure.diagnostics[0].message
            if rule not in _OUTCOMES:
                raise
            return ProbeResult(probe.name, _OUTCOMES[rule], message, modes)
        fault = fault or _difference(timed.outputs["y"], expected, probe.tolerance)
        summary = program.summary()
        return ProbeResult(
            name=probe.name,
            outcome="wrong" if fault else "passed",
            detail=fault or "",
            modes=modes,
            measured_us=round(sum(layer.npu_us for layer in timed.layers), 1),
            estimated_us=max(core["estimated_us"] for core in summary["per_core"]),
        )


def _verdicts(results: list[ProbeResult]) -> dict[str, bool]:
    """Return whether each tested mode works.

    A failed probe marks its own mode as failed, and also any other mode that it uses and that has
    no verdict yet.
    """
    verdicts: dict[str, bool] = {}
    for result in results:
        passed = result.outcome == "passed"
        if result.outcome != "skipped":
            verdicts = dict.fromkeys(result.modes, passed) | verdicts | {result.name: passed}
    return verdicts


def _compilations(probe: Probe, target: Driver, verdicts: Mapping[str, bool]) -> Iterator[Program]:
    """Yield compilations of a probe, the most conservative first.

    The first ones use no untested mode other than the probe's own. Later ones may use any mode that
    has not failed.
    """
    graph = parse(probe.text)
    cores = CORES if probe.name == THREE_CORES else 1
    targets = dict.fromkeys([target, Driver.ROCKET])  # Both drivers can run a program for rocket.
    for untried, choice in product([dict.fromkeys(MODES, False), {}], targets):
        modes = {**untried, **verdicts, probe.name: True}
        yield compile_with(graph, Options(probe.precision, choice, cores, board_modes=modes))


def _modes(probe: Probe, program: Program, linked: bool) -> tuple[str, ...]:
    names = {mode.name for used in task_modes(program).values() for mode in used}
    names.update(*(shapes_of(task.words) for task in program.tasks))
    if BEHAVIOURS.get(probe.name) in names:
        names.add(probe.name)
    cores = {task.core for task in program.tasks}
    if linked and len(program.tasks) > len(cores):
        names.add(LINKED_TASKS)
    if len(cores) == CORES:
        names.add(THREE_CORES)
    return tuple(sorted(names))


def _difference(found: Array, expected: Array, tolerance: float) -> str | None:
    dtype = DType.of(expected)
    found, expected = dtype.widen(found), dtype.widen(expected)
    allowed = tolerance * np.abs(expected).max() if dtype.is_float else 0
    wrong = np.argwhere(~(np.abs(found - expected) <= allowed))
    if not len(wrong):
        return None
    first = tuple(wrong[0])
    return (
        f"{len(wrong)} of {expected.size} values differ; at {wrong[0].tolist()} the device gave "
        f"{found[first]:g} and the simulator {expected[first]:g}"
    )
