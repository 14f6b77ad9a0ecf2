"""What the passes decide about a node besides its operator and type. Dumps show it as a comment."""

from __future__ import annotations

from typing import NamedTuple

from irc.ops.interval import Interval
from irc.options import Place
from irc.stepping.timing import Track
from irc.tensor import DType


class Float32(NamedTuple):
    """The node must not be narrowed to float16. Passes never read `reason`, which is for users."""

    reason: str
    exact: bool = False  # The node is a product that needs more mantissa bits than tf32 has.


class Placement(NamedTuple):
    """The side that computes the node, and for the host, a reason to show to users."""

    side: Place
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.side}: {self.reason}" if self.reason else str(self.side)


class Facts(NamedTuple):
    """One pass sets each fact. A node that replaces another under its name keeps them all."""

    track: Track | None = None  # make-step: the frames that a step computes, and their latency
    layout: str | None = None  # assign-layouts: a note for users on the layout that it chose
    range: Interval | None = None  # find-ranges: proven bounds on the elements
    seen: Interval | None = None  # meet-budget: the bounds that probes and samples reached
    kept_in: DType | None = None  # the user named this layer in `keep_float` or `keep_float32`
    float32: Float32 | None = None  # require-float32 and meet-budget
    placement: Placement | None = None  # place
    equalized: bool | None = None  # quantize: the channels are scaled, which their readers undo

    def over(self, earlier: Facts) -> Facts:
        """These facts, with the earlier ones wherever these have none."""
        if NO_FACTS in (self, earlier):
            return earlier if self == NO_FACTS else self
        given = {name: value for name, value in self._asdict().items() if value is not None}
        return earlier._replace(**given)

    def inherited(self) -> Facts:
        """The facts that also hold for every node that a pass makes out of this one.

        They say how and where the work is done. The others describe the node's own value.
        """
        return Facts(kept_in=self.kept_in, float32=self.float32, placement=self.placement)

    @property
    def side(self) -> Place | None:
        return self.placement.side if self.placement else None

    def __str__(self) -> str:
        notes = (
            self.placement,
            self.track,
            self.layout,
            self.range not in (None, Interval()) and f"range {self.range}",
            self.seen and f"seen {self.seen}",
            self.equalized and "channels equalized",
            self.float32 and f"float32: {self.float32.reason}",
        )
        return "; ".join(str(note) for note in notes if note)


NO_FACTS = Facts()
