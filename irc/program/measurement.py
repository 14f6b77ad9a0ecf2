"""What a compilation measured of its program's error, and what it did to meet the budget."""

from dataclasses import dataclass, field, replace

from irc.tensor import NamedEnum


class RemedyKind(NamedEnum):
    EQUALIZE = "equalized channels"
    CLIP = "clipped ranges"
    SCALE = "scaled values"
    CENTRE = "subtracted offset"
    FLOAT16 = "float16 for int8"
    HALVES = "product in two halves"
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

    def add(self, remedy: Remedy) -> None:
        """Remedies of one kind are listed together."""
        earlier = next((x for x in self.remedies if x.kind is remedy.kind), Remedy(remedy.kind, ()))
        layers = tuple(dict.fromkeys(earlier.layers + remedy.layers))
        total = round(earlier.microseconds + remedy.microseconds, 1)
        self.remedies = [x for x in self.remedies if x is not earlier]
        self.remedies.append(replace(remedy, layers=layers, microseconds=total))

    def record(self, trials: list[dict[str, float]]) -> None:
        """Keep each output's largest error, to three digits. JSON could not hold an infinity."""
        names = trials[0] if trials else ()
        self.errors = {
            name: float(f"{min(max(x[name] for x in trials), 1e9):.3g}") for name in names
        }
