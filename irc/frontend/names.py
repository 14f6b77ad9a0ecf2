"""Names for the values that users leave unnamed."""

from collections import Counter
from collections.abc import Iterable


class FreshNames:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._tries: Counter[str] = Counter()

    def take(self, stem: str) -> str:
        """`stem`, or else `stem_2`, `stem_3` and so on."""
        name = stem
        while name in self.taken:
            self._tries[stem] += 1
            name = f"{stem}_{self._tries[stem] + 1}"
        self.taken.add(name)
        return name
