"""The ways to compute a node on the NPU, and the choice among them by time and by evidence."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from irc.diagnostics import error, listing
from irc.npu.cost import Timing, planned_work
from irc.npu.cubes import Volume
from irc.npu.decode import decode
from irc.npu.encoder import encode
from irc.npu.hazards import Validator
from irc.npu.modes import Evidence, Mode, modes_of
from irc.npu.pieces import gathered, strides_far
from irc.npu.tasks import Chain, Spec
from irc.options import Options

Phase: TypeAlias = list[Chain]  # chains that do not depend on each other


class Declined(Exception):
    """The node is valid, but the NPU cannot compute it. The message says why."""


@dataclass(frozen=True)
class Route:
    name: str
    microseconds: float  # on one core, so that the choice is the same on any number
    build: Callable[[], list[Phase]]
    fallback: bool = False  # however fast, taken only if the others have doubtful modes


def built_route(name: str, phases: list[Phase], timing: Timing) -> Route:
    time = sum(chain_time(chain, timing) for phase in phases for chain in phase)
    return Route(name, time, lambda: phases)


def followed_by(first: Route, second: Route) -> Route:
    return Route(
        f"{first.name}; then {second.name}",
        first.microseconds + second.microseconds,
        lambda: first.build() + second.build(),
    )


def chain_time(chain: Chain, timing: Timing) -> float:
    return sum(timing.task(planned_work(task.spec)) for task in chain)


class Lowered(NamedTuple):
    """Where a node's result will lie, and how it may get there. A view needs no routes."""

    result: Volume | None
    routes: Iterable[Route] | None = None
    useful_macs: int = 0


class Choice(NamedTuple):
    name: str
    reason: str
    phases: list[Phase]


@lru_cache(maxsize=4096)
def _modes(spec: Spec) -> frozenset[Mode]:
    words = encode(gathered(spec) if strides_far(spec) else spec).words
    hazards = Validator().own_hazards(decode(words))
    assert not hazards, f"a route has a task that the chip cannot run: {hazards[0]}"
    return modes_of(words)


class Doubts(NamedTuple):
    """The names of the modes that may not be used, and of those that are only a last resort."""

    forbidden: set[str]
    inferred: set[str]

    def weight(self) -> tuple[int, int]:
        return len(self.forbidden), len(self.inferred)


def doubts(specs: Iterable[Spec], options: Options) -> Doubts:
    found = Doubts(set(), set())
    for mode in frozenset[Mode]().union(*map(_modes, set(specs))):
        passed = options.board_modes.get(mode.name)
        if passed or (passed is None and mode.evidence is Evidence.REPORTED):
            continue
        if passed is False or options.proven_only:
            found.forbidden.add(mode.name)
        elif mode.evidence is Evidence.INFERRED:
            found.inferred.add(mode.name)
    return found


def choose(routes: Iterable[Route] | None, name: str, options: Options) -> Choice:
    """The fastest route among those with the fewest doubtful modes."""
    if routes is None:
        return Choice("view", "its values already lie in memory as they should", [])
    ranked = sorted(routes, key=lambda route: (route.fallback, route.microseconds))
    if not ranked:
        raise Declined("none of its tilings fits the CBUF and the address window")
    tried = []
    for route in ranked:
        phases = route.build()
        found = doubts(
            (task.spec for phase in phases for chain in phase for task in chain), options
        )
        tried.append((found, route, phases))
        if found.weight() == (0, 0):
            break
    found, route, phases = min(tried, key=lambda attempt: attempt[0].weight())
    if found.forbidden:
        modes = listing(sorted(found.forbidden), "and")
        failed = not options.board_modes.keys().isdisjoint(found.forbidden)
        why = "the board failed in its self-test" if failed else "no source reports from a board"
        raise error("unproven-mode", f"every route for {name} needs a mode that {why}: {modes}")
    return Choice(route.name, _reason(route, ranked, tried[0][0]), phases)


def _reason(route: Route, ranked: list[Route], against_fastest: Doubts) -> str:
    fastest = ranked[0]
    if route is not fastest:
        modes = listing(sorted(against_fastest.forbidden | against_fastest.inferred), "and")
        return f"the first choice ({fastest.name}) needs {modes}"
    if len(ranked) == 1:
        return "the only route"
    if ranked[1].fallback:
        return f"the unit that is made for it; the fallback is: {ranked[1].name}"
    ratio = ranked[1].microseconds / route.microseconds
    return f"estimated fastest; the next ({ranked[1].name}) takes {ratio:.2f} times as long"
