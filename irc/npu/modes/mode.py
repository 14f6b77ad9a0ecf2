"""Declares modes. Each has its evidence, and a predicate that is named after it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, ParamSpec

Subject = ParamSpec("Subject")


class Evidence(IntEnum):
    """How well a mode is known to work on a board, from the strongest evidence to the weakest."""

    REPORTED = 0  # A source reports running it on a board.
    COMPOSED = 1  # Its parts are reported, but the combination at most by one source without logs.
    INFERRED = 2  # It is only documented, or deduced.

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Mode:
    name: str
    evidence: Evidence
    summary: str
    source: str  # the evidence; docs/internals/hardware.md explains the names that it cites


class Modes(Generic[Subject]):
    """A table of modes whose predicates all examine the same parts of a task."""

    def __init__(self) -> None:
        self.modes: dict[Mode, Callable[Subject, object]] = {}

    def add(
        self, evidence: Evidence, summary: str, source: str, name: str = ""
    ) -> Callable[[Callable[Subject, object]], None]:
        def declare(is_used: Callable[Subject, object]) -> None:
            mode = Mode(name or is_used.__name__.replace("_", "-"), evidence, summary, source)
            self.modes[mode] = is_used

        return declare

    def used(self, *args: Subject.args, **kwargs: Subject.kwargs) -> list[Mode]:
        return [mode for mode, is_used in self.modes.items() if is_used(*args, **kwargs)]


REPORTED, COMPOSED, INFERRED = Evidence
