"""The hardware page's tables follow the declarations. Running this module rewrites them."""

import re

from irc.npu.hazards import RULES
from irc.npu.modes import MODES
from irc.runtime.simulator.numbers import OVERFLOW
from tests.reference_data import ROOT

PAGE = ROOT / "docs/internals/hardware.md"
TABLES = {
    "rules": [
        ("Rule", "Demands"),
        *((f"`{rule.name}`", rule.sentence) for rule in (*RULES.values(), OVERFLOW)),
    ],
    "modes": [
        ("Mode", "Evidence", "What it is", "Rests on"),
        *((f"`{m.name}`", str(m.evidence), m.summary, m.source) for m in MODES.values()),
    ],
}


def with_current_tables(page):
    for name, (header, *rows) in TABLES.items():
        lines = [f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows)]
        before, _, after = re.split(
            f"(?s)(?<=<!-- {name} -->\n)(.*?)(?=<!-- end)", page, maxsplit=1
        )
        page = before + "".join(lines) + after
    return page


def test_the_tables_are_current():
    page = PAGE.read_text()
    assert page == with_current_tables(page), "run: python -m tests.test_hardware_docs"


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
