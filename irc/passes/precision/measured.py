"""The range of each value on the calibration samples."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from irc.ir.graph import AnyNode, Graph
from irc.ops.interval import Interval
from irc.passes.precision.sizes import finite_range
from irc.tensor import FLOAT16_LEAST_NORMAL, Tensor

_HEADROOM = 1.5  # for inputs a little larger than the samples


class Observations:
    """The range of each float over all samples, in memory that does not grow with their number."""

    def __init__(self) -> None:
        self.ranges: dict[str, Interval] = {}
        self._quietest: dict[str, float] = {}  # the least peak, other than 0, of any one sample

    def add(self, graph: Graph, node: AnyNode, tensor: Tensor) -> None:
        if node.type.dtype.is_float and not graph.is_constant(node.name):
            found = replace(finite_range(tensor.values), whole=False)
            self.ranges[node.name] = found | self.ranges.get(node.name, found)
            if found.peak:
                self._quietest[node.name] = min(found.peak, self._quietest.get(node.name, np.inf))

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.ranges.pop(name, None)
            self._quietest.pop(name, None)

    def sizes(self) -> dict[str, Interval]:
        """For each value, the range that is hardest on float16."""
        found = {name: x * Interval.of([_HEADROOM]) for name, x in self.ranges.items()}
        for name, peak in self._quietest.items():
            if peak < FLOAT16_LEAST_NORMAL and found[name].peak < 1:
                found[name] = Interval.around_zero(peak)
        return found
