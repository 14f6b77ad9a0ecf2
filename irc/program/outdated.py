"""Finds tasks from earlier releases that are now known to fail on a board."""

from irc.diagnostics import Diagnostic
from irc.npu.decode import decode
from irc.npu.hazards import LATE_RULES, Validator
from irc.program.contents import Contents
from irc.program.templates import families


def outdated_tasks(program: Contents) -> list[Diagnostic]:
    """Return a diagnostic for each of the `LATE_RULES` that the program breaks.

    Each diagnostic names the first task that breaks the rule. The program must already be
    validated.
    """
    found: dict[str, Diagnostic] = {}
    validator = Validator()
    for family in families(program.tasks):
        first = family.positions[0]
        for hazard in validator.own_hazards(decode(family.template.words)):
            if hazard.rule in LATE_RULES:
                message = (
                    f"task {first} of {program.tasks[first].op!r} would fail on a board: "
                    f"{hazard.message} Only the simulator runs it; compile the model again"
                )
                found.setdefault(hazard.rule, Diagnostic(hazard.rule, message))
    return list(found.values())
