"""Records the values that cross between the host and the NPU during one run on a board."""

from dataclasses import dataclass, field

import numpy as np

from irc.runtime.casts import all_finite
from irc.tensor import Array


@dataclass
class Trace:
    """The record of one run, which the slot fills in as it goes.

    If `compares`, the run is one of a pair that is checked against the simulator. The first is an
    ordinary run. The second `is_replay`, and runs each layer alone, beside the simulator. Copies
    within a feed's rings must not be repeated, so they are compared in the first run instead.
    """

    compares: bool = False
    is_replay: bool = False
    # The unpacked values are kept only if `compares` is set.
    unpacked: dict[str, Array] = field(default_factory=dict)
    # The name of each value from the NPU that is not finite, with "inf", "-inf" or "nan".
    not_finite: set[tuple[str, str]] = field(default_factory=set)
    # The names of the host's values that are not finite.
    given_not_finite: set[str] = field(default_factory=set)

    def note_given(self, name: str, array: Array) -> None:
        if not all_finite(array):
            self.given_not_finite.add(name)

    def note_result(self, name: str, array: Array) -> None:
        if not all_finite(array):
            values = array.astype(np.float32)
            kinds = np.unique(values[~np.isfinite(values)])
            self.not_finite.update((name, str(kind)) for kind in kinds)
