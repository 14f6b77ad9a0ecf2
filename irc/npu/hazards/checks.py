"""Declares hazard checks.

Each has a sentence that states its rule, and a function named after it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Generic, TypeAlias, TypeVar

from irc.diagnostics import Diagnostic
from irc.npu.decode import Registers
from irc.npu.decode.refusals import Rule

Subject = TypeVar("Subject")
Findings: TypeAlias = Iterator[str]
Check: TypeAlias = Callable[[Registers, Subject], Findings]


class Checks(Generic[Subject]):
    """The hazard checks of one hardware unit.

    Each check yields descriptions of offending fields.
    """

    def __init__(self) -> None:
        self.rules: dict[Rule, Check[Subject]] = {}

    def add(self, sentence: str) -> Callable[[Check[Subject]], Check[Subject]]:
        def declare(check: Check[Subject]) -> Check[Subject]:
            self.rules[Rule(check.__name__.replace("_", "-"), sentence)] = check
            return check

        return declare

    def run(self, registers: Registers, subject: Subject | None) -> Iterator[Diagnostic]:
        if subject is None:
            return
        for rule, check in self.rules.items():
            if findings := list(check(registers, subject)):
                yield rule.broken("; ".join(findings))


def expect(r: Registers, values: Mapping[str, int]) -> Findings:
    """Yield a description of each field whose value differs from the one in `values`."""
    for name, value in values.items():
        if r[name] != value:
            yield f"{r.show(name)}, not {int(value)}"
