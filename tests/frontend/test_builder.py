import numpy as np
import pytest

import irc
from irc.ops import Add, Conv3D, Mul, Relu, Reshape, Sigmoid
from tests.refusals import refusal, rules

PLAIN = {"strides": [1, 1, 1, 1, 1], "pads": [0]}


@pytest.fixture
def b():
    return irc.Builder("g")


def test_it_builds_what_the_text_does(b):
    x = b.input("x", np.int8, (1, 2, 2, 2, 1), "ndhwc")
    w = b.const("w", np.full((1, 1, 1, 1, 2), 3), "DHWCN", dtype="int8")
    offset = b.const("offset", np.int8([1, 2]))
    y = b.add(Conv3D(strides=np.ones(5, np.int32), pads=0), x, w, offset_w=offset, name="y")
    assert y.type.shape == (1, 2, 2, 2, 2)
    assert str(b.build(y)).splitlines() == [
        "graph g(x: int8[1, 2, 2, 2, 1] NDHWC) {",
        "  w = Const(value=3) : int8[1, 1, 1, 1, 2] DHWCN",
        "  offset = Const(value=[1, 2]) : int8[2]",
        "  y = Conv3D(x, w, offset_w=offset, strides=[1, 1, 1, 1, 1], pads=[0])"
        " : int32[1, 2, 2, 2, 2] NDHWC",
        "  return y",
        "}",
    ]


def test_errors_point_at_the_callers_line_and_leave_the_builder_usable(b):
    x = b.input("x", "float16", [2])
    with pytest.raises(irc.IrcError) as raised:
        b.add(Reshape(shape=[3]), x, name="y")
    [diagnostic] = raised.value.diagnostics
    assert (diagnostic.location.file, diagnostic.line) == (__file__, raised.tb.tb_lineno)
    assert "b.add(Reshape(shape=[3])" in str(diagnostic)
    assert list(b.build(b.add(Relu(), x, name="y")).outputs) == ["y"]


def test_a_misspelt_keyword_points_at_the_callers_line():
    with pytest.raises(irc.IrcError, match="did you mean strides") as raised:
        Conv3D(stride=[1, 1, 1, 1, 1])
    assert raised.value.diagnostics[0].line == raised.tb.tb_lineno


def test_misuse(b):
    x = b.input("x", "float16", [2])
    assert rules(b.add, Relu, x) == ["unknown-operator"]
    assert rules(b.add, Relu(), np.zeros(2)) == ["input-type"]
    assert rules(b.add, Relu(), irc.Builder().input("x", "float16", [2])) == ["input-type"]
    assert rules(b.add, Relu(), x, name="x") == ["duplicate-name"]
    assert rules(b.add, Relu(), x, x=x) == ["duplicate-argument"]
    assert rules(b.add, Relu(), x, alpha=1) == ["unknown-attribute"]
    assert rules(b.input, "", "float16", [2]) == ["name-value"]
    assert rules(b.input, "z", "float17", "2", "NCH") == [
        "unknown-dtype",
        "dim-value",
        "unknown-format",
    ]
    assert rules(b.const, "z", ["a"]) == ["const-dtype"]
    assert rules(b.build) == ["result-count"]
    assert rules(b.build, x, x) == ["duplicate-name"]


def test_a_malformed_type_gets_the_operators_own_rule(b):
    x = b.input("x", "float16", [2, 2, 2, 1], "NDHWC")
    w = b.input("w", "float16", [1, 1, 1, 1, 1], "DHWCN")
    assert rules(b.add, Conv3D(**PLAIN), x, w) == ["x-rank"]
    assert rules(b.add, Relu(), x) == rules(b.build, w) == ["format-rank"]


def test_a_built_graph_is_its_own(b):
    values = np.float32([1, 2])
    c = b.const("c", values)
    graph = b.build(c)
    values[0] = 9
    b.add(Relu(), c)
    assert len(graph) == 1
    assert irc.evaluate(graph, {})["c"].tolist() == [1, 2]


@irc.composite
def Gate(b, x):
    return b.add(Mul(), x, b.add(Sigmoid(), x, name="s"))


def test_a_composite_is_the_texts_op(b):
    graph = b.build(b.add(Gate, b.input("x", "float16", [2]), name="y"))
    assert graph == irc.parse(
        "op Gate(x) { s = Sigmoid(x) y = Mul(x, s) return y }"
        "graph g(x: float16[2]) { y = Gate(x) return y }"
    )


def test_composites_nest_and_give_several_results(b):
    @irc.composite
    def Both(b, x):
        gated = b.add(Gate, b.add(Gate, x))
        return x, gated, b.add(Add(), gated, x)

    graph = b.build(*b.add(Both, x=b.input("x", "float64", [])))
    got = irc.evaluate(graph, {"x": 1.0})
    once = 1 / (1 + np.exp(-1))
    twice = once / (1 + np.exp(-once))
    assert got == pytest.approx({"both_1_0": 1, "both_1_1": twice, "both_1_2": twice + 1})


def test_recursion_is_an_error(b):
    @irc.composite
    def Loop(b, x):
        return b.add(Loop, x)

    [diagnostic] = refusal(b.add, Loop, b.input("x", "float16", [2]))
    assert diagnostic.rule == "recursion"
    assert "return b.add(Loop, x)" in str(diagnostic)
