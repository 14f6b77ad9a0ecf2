"""What a name may hold, and names for the values that users leave unnamed."""

from collections import Counter
from collections.abc import Iterable


class FreshNames:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._tries: Counter[str] = Counter()

    def take(self, stem: str) -> str:
        """`stem`, or else `stem_2`, `stem_3` and so on."""
        return self._first_free(stem, stem)

    def take_numbered(self, stem: str) -> str:
        """`stem_1`, `stem_2` and so on, which leaves `stem` itself to the user."""
        return self._first_free(f"{stem}_1", stem)

    def _first_free(self, name: str, stem: str) -> str:
        while name in self.taken:
            self._tries[stem] += 1
            name = f"{stem}_{self._tries[stem] + 1}"
        self.taken.add(name)
        return name


def is_unicode(name: str) -> bool:
    """Python's strings may also hold surrogates, which no file can."""
    return name.isascii() or not any("\ud800" <= character <= "\udfff" for character in name)
