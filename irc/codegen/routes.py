"""Defines routes, which are ways to compute a node on the NPU, and chooses among them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple, TypeAlias, TypeVar

from irc.codegen.copies.slab import Slab
from irc.codegen.evidence import forbids, forbids_any, refusal, unproven
from irc.codegen.reuse import reusing
from irc.diagnostics import listing
from irc.npu.cost import Timing, planned_work
from irc.npu.cubes import Volume
from irc.npu.tasks import Chain
from irc.npu.tiling import Tiling
from irc.options import Options

Way = TypeVar("Way")
Phase: TypeAlias = list[Chain]  # A phase is a list of chains that do not depend on each other.

_NO_TILING = "none of its tilings fits the CBUF and the address window"
NOT_FINITE = "its input may hold an infinity, which the NPU's route would turn into NaNs"


class Declined(Exception):
    """Raised when a node is valid but the NPU cannot compute it. The message says why."""

    node: str | None = None  # the node to move to the host, if this ends the lowering of a graph


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Attribute a refusal to this node, unless an inner block has attributed it already."""
    try:
        yield
    except Declined as declined:
        declined.node = declined.node or name
        raise


@dataclass(frozen=True)
class Route:
    name: str
    # The time is for one core, so that the same route is chosen for any number of cores.
    microseconds: float
    build: Callable[[], list[Phase]]
    # A fallback is chosen, however fast it is, only if the other routes need unproven modes.
    fallback: bool = False
    # The tiling, if the route is a single phase with one chain for each of its tiles.
    tiling: Tiling | None = None

    @property
    def rank(self) -> tuple[bool, float]:
        return self.fallback, self.microseconds


def built_route(name: str, phases: list[Phase], timing: Timing) -> Route:
    time = sum(chain_time(chain, timing) for phase in phases for chain in phase)
    return Route(name, time, lambda: phases)


def followed_by(*routes: Route, name: str = "") -> Route:
    """Join routes so that each runs after the one before it."""
    return Route(
        name or "; then ".join(route.name for route in routes),
        sum(route.microseconds for route in routes),
        lambda: [phase for route in routes for phase in route.build()],
    )


def alongside(routes: Iterable[Route], name: str = "") -> Route:
    """Merge independent routes so that their phases run together.

    The first route gives the name, unless there is a `name`.
    """
    parts = list(routes)

    def build() -> list[Phase]:
        together = zip_longest(*(route.build() for route in parts), fillvalue=[])
        return [[chain for phase in phases for chain in phase] for phases in together]

    return Route(name or parts[0].name, sum(route.microseconds for route in parts), build)


def chain_time(chain: Chain, timing: Timing) -> float:
    return sum(timing.task(planned_work(spec)) for spec in reusing(chain))


class Lowered(NamedTuple):
    """The result of lowering a node: where its value will be, and the routes that can compute it.

    For a view, `routes` is None.
    """

    result: Volume | Slab | None
    routes: Sequence[Route] | None = None
    useful_macs: int = 0
    host_inputs: tuple[int, ...] = ()  # the positions of the inputs that only the host can pack


class Choice(NamedTuple):
    route: Route
    reason: str
    phases: list[Phase]


def best_way(route: Callable[[Way], Route], ways: Iterable[Way], options: Options) -> Route:
    """Return the best `route(way)` of the ways. If all are declined, raise the last refusal."""
    routes, refusal = [], Declined("the NPU has no route for it")
    for way in ways:
        try:
            routes.append(route(way))
        except Declined as declined:
            refusal = declined
    if not routes:
        raise refusal
    return best(routes, options)


def best(routes: Sequence[Route], options: Options) -> Route:
    """Return the fastest route that needs no forbidden mode, as one part of a longer route."""
    # Reading a route's modes means building its tasks, which is needless if all are allowed.
    if routes and not forbids_any(options):
        return min(routes, key=lambda route: route.rank)
    return choose(routes, options).route


def choose(routes: Iterable[Route] | None, options: Options) -> Choice:
    """Build and return the fastest route among those with the fewest unproven modes."""
    if routes is None:
        return Choice(
            Route("view", 0, list), "its input already has the right layout in memory", []
        )
    ranked = sorted(routes, key=lambda route: route.rank)
    if not ranked:
        raise Declined(_NO_TILING)
    tried = []
    for route in ranked:
        phases = route.build()
        modes = unproven((chain for phase in phases for chain in phase), options)
        tried.append(({mode for mode in modes if forbids(mode, options)}, modes, route, phases))
        if not modes:
            break
    forbidden, _, route, phases = min(tried, key=lambda each: (len(each[0]), len(each[1])))
    if forbidden:
        raise Declined(refusal(forbidden, options))
    return Choice(route, _reason(route, ranked, against_fastest=tried[0][1]), phases)


def _reason(route: Route, ranked: list[Route], against_fastest: set[str]) -> str:
    if route is not ranked[0]:
        return (
            f"the first choice ({ranked[0].name}) needs {listing(sorted(against_fastest), 'and')}"
        )
    if len(ranked) == 1:
        return "the only route"
    if ranked[1].fallback:
        return f"the preferred hardware unit; the fallback is: {ranked[1].name}"
    ratio = ranked[1].microseconds / route.microseconds
    return f"estimated fastest; the next ({ranked[1].name}) takes {ratio:.2f} times as long"
