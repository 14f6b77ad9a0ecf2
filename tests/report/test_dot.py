import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import irc
from irc.report.dot import to_dot
from tests.report.names import AWKWARD_NAMES, awkward_graph

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not on PATH")


def drawn_texts(graph):
    done = subprocess.run(["dot", "-Tsvg"], input=to_dot(graph).encode(), capture_output=True)
    assert done.returncode == 0, done.stderr
    return [text.text for text in ElementTree.fromstring(done.stdout).findall(".//{*}text")]


def test_every_use_is_an_edge_that_names_its_role():
    dot = to_dot(
        irc.parse(
            """graph g(a: float16[2, 3], b: float16[2, 3]) {
              d = Sub(b, a)
              s = Mul(d, d)
              y = Relu(s)
              return y
            }"""
        )
    )
    assert re.findall(r'n(\d) -> n(\d)(?: \[label="(\w+)"\])?', dot) == [
        ("1", "2", "x1"),
        ("0", "2", "x2"),
        ("2", "3", "x1"),
        ("2", "3", "x2"),
        ("3", "4", ""),
    ]
    assert r'n2 [label="d\nSub\nfloat16[2, 3]"' in dot


def test_markup_in_a_name_is_escaped():
    dot = to_dot(awkward_graph("<script>alert(1)</script>"))
    assert "<script" not in dot
    assert "&lt;script&gt;alert(1)&lt;/script&gt;" in dot


@needs_graphviz
@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_graphviz_draws_names_as_text(name):
    assert drawn_texts(awkward_graph(name)).count(AWKWARD_NAMES[name]) == 2


@needs_graphviz
def test_a_name_too_long_for_graphviz_is_cut():
    assert "n" * 119 + "…" in drawn_texts(awkward_graph("n" * 50_000))
