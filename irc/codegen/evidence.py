"""Decides which hardware modes the code generator may use.

This is the only module that reads `proven_only` and the board's profile.
"""

from collections.abc import Iterable
from functools import lru_cache

from irc.diagnostics import listing
from irc.npu.decode import decode
from irc.npu.encoder import encode
from irc.npu.hazards import RULES, Validator
from irc.npu.modes import MODES, Evidence, modes_of, shapes_of
from irc.npu.split_task import gathered, strides_far
from irc.npu.tasks import Chain, Spec
from irc.options import Options


def forbids_any(options: Options) -> bool:
    return options.proven_only or not all(options.board_modes.values())


def _evidence(name: str, options: Options) -> Evidence:
    """Return the evidence for a mode or shape.

    A mode that passed on the board counts as reported. So does any shape, since only a failed probe
    forbids one.
    """
    proven = options.board_modes.get(name) or name not in MODES
    return Evidence.REPORTED if proven else MODES[name].evidence


def forbids(name: str, options: Options) -> bool:
    unproven = options.proven_only and _evidence(name, options) is not Evidence.REPORTED
    return unproven or name in RULES or options.board_modes.get(name) is False


def unproven(chains: Iterable[Chain], options: Options) -> set[str]:
    """Return the tasks' forbidden modes, and their inferred ones, which are a last resort."""
    specs = {task.spec for chain in chains for task in chain}
    names = set[str]().union(*map(_modes_and_shapes, specs))
    return {n for n in names if forbids(n, options) or _evidence(n, options) is Evidence.INFERRED}


def refusal(forbidden: set[str], options: Options) -> str:
    if broken := sorted(forbidden & RULES.keys()):
        return f"every route has a task that the chip cannot run: {listing(broken, 'and')}"
    failed = not options.board_modes.keys().isdisjoint(forbidden)
    why = "the board failed in its self-test" if failed else "no source reports from a board"
    return f"every route needs a mode that {why}: {listing(sorted(forbidden), 'and')}"


@lru_cache(maxsize=4096)
def _modes_and_shapes(spec: Spec) -> frozenset[str]:
    words = encode(gathered(spec) if strides_far(spec) else spec).words
    hazards = Validator().own_hazards(decode(words))
    return frozenset(
        {mode.name for mode in modes_of(words)} | shapes_of(words) | {h.rule for h in hazards}
    )
