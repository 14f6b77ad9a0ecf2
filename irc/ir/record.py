"""What is known of a pass once it has run."""

from dataclasses import dataclass

from irc.ir.graph import Graph
from irc.tensor import NamedEnum


class Accuracy(NamedEnum):
    """How far a pass may move the graph's results."""

    EXACT = "exact"  # but for the order of a sum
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
