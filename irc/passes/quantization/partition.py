"""Chooses the nodes that compute in int8, by a minimum cut of their times and conversions."""

import math
from collections.abc import Collection, Hashable, Mapping

from irc.ir.graph import Graph
from irc.ir.target import Target
from irc.passes.analysis.edges import input_edge
from irc.passes.analysis.min_cut import SECOND, Cut
from irc.passes.quantization import costs
from irc.passes.quantization.forms import Form, Selection, keeps_sums

_BISECTIONS = 12
# The Lagrange multiplier, in microseconds for the whole error allowance, is searched in this range.
_MULTIPLIERS = (1e-3, 1e9)


class Partition:
    """Holds the times of the nodes in `forms`, in int8 and in float16, and of their conversions.

    A conversion is counted only next to a float operator on the NPU. The host converts whatever it
    packs anyway, and a layer that the user keeps in float16 must not pull its neighbours into
    float16.
    """

    def __init__(self, graph: Graph, forms: Mapping[str, Form], target: Target) -> None:
        self._graph, self._forms, self._target = graph, forms, target
        self.scores = {name for name in forms if keeps_sums(graph, graph[name], target)}
        self._times: dict[str, tuple[float, float]] = {}
        sides: dict[str, Hashable] = {}
        packed = input_edge(graph)
        for node in graph:
            if node.name in packed or graph.is_constant(node.name) or node.facts.kept_in:
                continue
            if form := forms.get(node.name):
                sides[node.name] = node.name
                self._times[node.name] = costs.both_ways(node, form, target)
            elif target.supports(graph, node):
                sides[node.name] = SECOND
        self._values: list[tuple[str, set[Hashable], float]] = []
        for name, side in sides.items():
            met = {side, *(sides[user.name] for user in graph.users(name) if user.name in sides)}
            if len(met) > 1:
                self._values.append((name, met, costs.conversion(graph[name].type, target)))

    def fastest(self, penalties: Mapping[str, float]) -> set[str]:
        """Return the nodes to quantize. `penalties` adds microseconds to each node's int8 time."""
        cut = Cut()
        for name, (in_int8, in_float16) in self._times.items():
            cut.add_node(name, in_int8 + penalties.get(name, 0), in_float16)
        for value in self._values:
            cut.add_value(*value)
        chosen, found = cut.first_side(), set[str]()
        for name, form in self._forms.items():
            # A move that no int8 value reaches stays in float.
            is_idle = isinstance(form, Selection) and all(
                x not in found or x in self.scores for x in form.activations
            )
            if name in chosen and not is_idle:
                found.add(name)
        return found

    def fastest_within(self, errors: Mapping[str, float], allowance: float) -> set[str]:
        """Return the fastest choice whose nodes' `errors` add up to less than the allowance.

        Error is converted to microseconds by a multiplier, which makes this a minimum cut again (a
        Lagrangian relaxation). Bisection finds the least multiplier whose cut is within the
        allowance.
        """
        (low, high), best = _MULTIPLIERS, set[str]()
        for _ in range(_BISECTIONS if allowance else 0):
            multiplier = math.sqrt(low * high)
            chosen = self.fastest({name: multiplier * x / allowance for name, x in errors.items()})
            if sum(errors[name] for name in sorted(chosen)) < allowance:
                high, best = multiplier, chosen
            else:
                low = multiplier
        return best

    def saving(self, name: str) -> float:
        """The microseconds that int8 saves on one node."""
        in_int8, in_float16 = self._times[name]
        return in_float16 - in_int8

    def microseconds(self, chosen: Collection[str]) -> float:
        """The time of the nodes and the conversions, with these nodes in int8."""
        on_npu = {name: times[name not in chosen] for name, times in self._times.items()}
        nodes = (  # A node that has no route on the NPU runs on the host.
            time if time < math.inf else self._target.host_us(self._graph, self._graph[name])
            for name, time in on_npu.items()
        )
        crossed = (us for _, met, us in self._values if len({x in chosen for x in met}) > 1)
        return sum(nodes) + sum(crossed)
