"""Defines `Rule`, and the rules that apply even without strict mode.

A task that breaks one of these cannot be decoded or simulated at all.
"""

from dataclasses import dataclass, replace

from irc.diagnostics import Diagnostic, IrcError


@dataclass(frozen=True)
class Rule:
    name: str
    sentence: str

    def broken(self, detail: str) -> Diagnostic:
        return Diagnostic(self.name, f"{detail}. {self.sentence}")

    def error(self, detail: str) -> IrcError:
        return IrcError(self.broken(detail))


def in_task(error: IrcError, number: int, label: str | None) -> IrcError:
    """Return the error with each message prefixed by the task's number and label."""
    task = f"task {number}" if label is None else f"task {number} of {label!r}"
    return IrcError(*(replace(d, message=f"{task}: {d.message}") for d in error.diagnostics))


MALFORMED = Rule(
    "malformed-task",
    "A task is at most 131072 words of 64 bits, with one enable word after its last write.",
)
UNMODELLED = Rule(
    "unmodelled-mode", "A task may use only settings whose effect a public source describes."
)
NOT_FETCHED = Rule(
    "operand-not-fetched", "A stage that waits for an operand which no DMA fetches hangs the core."
)
TOO_LARGE = Rule(
    "task-too-large",
    "A task is limited to 256 MiB for each operand, to 2^26 inputs with their padding, and to "
    "500 M MAC cycles, which is the driver's time-out at full clock.",
)
NOT_WRITTEN = Rule(
    "register-not-written",
    "A task must write every register that it uses: the chip keeps values from older tasks, even "
    "those of other processes.",
)
