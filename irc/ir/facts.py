"""What passes decide of a node beyond its operator and its type. Dumps show it as a comment."""

from __future__ import annotations

from dataclasses import dataclass, replace

from irc.ops.interval import Interval
from irc.options import Place


@dataclass(frozen=True)
class Facts:
    """Each is set by one pass, and follows the node's name through the later ones."""

    frames: str = ""  # make-step: how many frames a step computes, on which axis, how late
    layout: str = ""  # assign-layouts: which axes of the user's value are the channels, and why
    range: Interval | None = None  # find-ranges: what is proven of its elements
    seen: Interval | None = None  # find-ranges: what they were on the calibration samples
    precision: str = ""  # find-ranges: why the node stays in float32
    exact: bool = False  # a product for which tf32 has too few digits
    place: Place | None = None  # place
    place_reason: str = ""

    def over(self, earlier: Facts | None) -> Facts:
        """These facts, and the earlier ones that they leave unsaid."""
        if earlier is None or earlier is self:
            return self
        return replace(earlier, **{name: value for name, value in vars(self).items() if value})

    def __str__(self) -> str:
        place = ": ".join(filter(None, (self.place, self.place_reason)))
        bounds = "" if self.range in (None, Interval()) else f"range {self.range}"
        seen = f"seen {self.seen}" if self.seen else ""
        wide = self.precision and f"float32: {self.precision}"
        return "; ".join(filter(None, (place, self.frames, self.layout, bounds, seen, wide)))
