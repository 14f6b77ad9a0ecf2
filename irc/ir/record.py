"""The record of one run of a pass: its time, and the graph before and after it."""

from dataclasses import dataclass

from irc.ir.graph import Graph
from irc.tensor import NamedEnum


class Accuracy(NamedEnum):
    """How much a pass may change the graph's numerical results."""

    EXACT = "exact"  # apart from the order in which sums are added up
    ROUNDING = "rounds differently"
    LOSSY = "lossy"


@dataclass(frozen=True)
class PassRecord:
    name: str
    accuracy: Accuracy
    seconds: float
    before: Graph
    after: Graph

    @property
    def changed(self) -> bool:
        return self.after is not self.before
