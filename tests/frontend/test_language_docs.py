import re

import irc
from docs import generate_operators
from irc.data import limits
from tests.reference_data import ROOT

LANGUAGE = (ROOT / "docs/reference/language.md").read_text(encoding="utf-8")


def blocks(kind):
    found = re.findall(rf"^```{kind}\n(.*?)^```", LANGUAGE, re.DOTALL | re.MULTILINE)
    assert found
    return found


def test_the_operator_reference_is_current():
    current = generate_operators.PAGE.read_text(encoding="utf-8") == generate_operators.page()
    assert current, "run: python -m docs.generate_operators"


def test_the_examples_work():
    for text in blocks("ir"):
        assert irc.parse(text).outputs
    for program in blocks("python"):
        exec(program, {})


def test_the_stated_limits_are_the_real_ones():
    sizes = f"{limits.MAX_SOURCE_BYTES >> 20} MiB", f"{limits.MAX_TENSOR_BYTES >> 30} GiB"
    counts = (f"{n:,}" for n in (limits.MAX_NESTING, limits.MAX_NODES, limits.MAX_TASKS))
    for limit in (*sizes, *counts):
        assert f"| {limit} |" in LANGUAGE
