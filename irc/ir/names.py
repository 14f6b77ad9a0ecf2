"""Generates unique names for values, and checks that a name can be written to a file."""

from collections import Counter
from collections.abc import Iterable


class FreshNames:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._tries: Counter[str] = Counter()

    def take(self, stem: str) -> str:
        """Reserve and return the first unused name among `stem`, `stem_2`, `stem_3` and so on."""
        return self._first_free(stem, stem)

    def take_numbered(self, stem: str) -> str:
        """Reserve and return the first unused name among `stem_1`, `stem_2` and so on."""
        return self._first_free(f"{stem}_1", stem)

    def _first_free(self, name: str, stem: str) -> str:
        while name in self.taken:
            self._tries[stem] += 1
            name = f"{stem}_{self._tries[stem] + 1}"
        self.taken.add(name)
        return name


def is_unicode(name: str) -> bool:
    """Whether the name has no surrogates, which a Python string can hold but UTF-8 cannot."""
    return name.isascii() or not any("\ud800" <= character <= "\udfff" for character in name)
