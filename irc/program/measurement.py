"""What a compilation measured of its program's error, and what it did to meet the budget."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from irc.tensor import NamedEnum


class RemedyKind(NamedEnum):
    EQUALIZE = "equalized channels"
    CLIP = "clipped ranges"
    SCALE = "scaled values"
    CENTRE = "subtracted offset"
    FLOAT16 = "float16 for int8"
    HALVES = "product in two halves"
    PAIR = "paired state"
    FLOAT32 = "float32"


@dataclass(frozen=True)
class Remedy:
    kind: RemedyKind
    layers: tuple[str, ...]  # These are the names of the user's nodes.
    microseconds: float = 0.0  # This is an estimate of the time that the remedy adds to a run.


@dataclass
class Measurement:
    """The passes fill this in as they go, and the program keeps it."""

    errors: dict[str, float] = field(default_factory=dict)  # Each output has its worst trial's.
    probes: int = 0
    samples: int = 0  # If there are any, `errors` come from the samples and not from the probes.
    remedies: list[Remedy] = field(default_factory=list)
    float16_microseconds: float | None = None  # An int8 program is compared with this estimate.

    def add(self, kind: RemedyKind, layers: Iterable[str], microseconds: float = 0) -> None:
        """Record a remedy, unless it changed no layer. Those of one kind are listed together."""
        earlier = next((x for x in self.remedies if x.kind is kind), Remedy(kind, ()))
        if names := tuple(dict.fromkeys([*earlier.layers, *layers])):
            both = Remedy(kind, names, round(earlier.microseconds + microseconds, 1))
            self.remedies = [*(x for x in self.remedies if x is not earlier), both]

    def record(self, trials: list[dict[str, float]], samples: int) -> None:
        """Keep each output's largest error, to three digits."""
        self.samples = samples
        names = trials[0] if trials else ()
        self.errors = {name: float(f"{max(x[name] for x in trials):.3g}") for name in names}
