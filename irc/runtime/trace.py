"""What the host sees of the NPU's work during one run on a board."""

from dataclasses import dataclass, field

import numpy as np

from irc.runtime.casts import all_finite
from irc.tensor import Array


@dataclass
class Trace:
    """A slot fills this in as it runs.

    If `compares`, the run is one of a pair that is checked against the simulator. The first is an
    ordinary run. The second `is_replay`, and runs each layer alone, beside the simulator. Copies
    within a feed's rings must not be repeated, so they are compared in the first run instead.
    """

    compares: bool = False
    is_replay: bool = False
    unpacked: dict[str, Array] = field(default_factory=dict)  # kept only if `compares`
    # The name of each value from the NPU that is not finite, with "inf", "-inf" or "nan".
    not_finite: set[tuple[str, str]] = field(default_factory=set)
    given_not_finite: set[str] = field(default_factory=set)  # the same for values from the host

    def note_given(self, name: str, array: Array) -> None:
        if not all_finite(array):
            self.given_not_finite.add(name)

    def note_result(self, name: str, array: Array) -> None:
        if not all_finite(array):
            values = array.astype(np.float32)
            kinds = np.unique(values[~np.isfinite(values)])
            self.not_finite.update((name, str(kind)) for kind in kinds)
