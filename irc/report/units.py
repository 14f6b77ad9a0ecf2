"""Formats times, sizes, counts and long names for display."""

import math
from collections.abc import Sequence


def duration(microseconds: float) -> str:
    return _scaled(microseconds, 1000, (" µs", " ms", " s"))


def size(nbytes: float) -> str:
    return _scaled(nbytes, 1024, (" B", " KiB", " MiB", " GiB"))


def count(number: float) -> str:
    return _scaled(number, 1000, ("", " k", " M", " G", " T"))


def share(fraction: float) -> str:
    if 0 < fraction < 0.0005:
        return "<0.1%"
    return f"{fraction:.1%}" if 0 < fraction < 0.0995 else f"{fraction:.0%}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    """Format `value` with three significant digits, in the largest unit that keeps it above 1."""
    power = 0
    while value >= step - 0.5 and power < len(units) - 1:
        value, power = value / step, power + 1
    return (f"{value:.3g}" if value < 999.5 else f"{value:,.0f}") + units[power]


def ratio(value: float) -> str:
    return f"{value:.2%}" if math.isfinite(value) else "overflow"


def head(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def tail(name: str, length: int) -> str:
    """Shorten `name` to its last characters, because exported path-like names differ at the end."""
    return name if len(name) <= length else "…" + name[1 - length :]
