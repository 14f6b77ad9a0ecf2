"""Nodes that irc has no mapping for, and nodes that hold graphs."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import irc
from irc.frontend.onnx import from_model
from tests.frontend.onnx.models import (
    assert_matches_onnxruntime,
    computed,
    model_of,
    node,
    operators,
    random,
)
from tests.refusals import rules

X = {"x": random(3, 4)}


def parsed(body, inputs="float[3, 4] x"):
    header = '<ir_version: 10, opset_import: ["": 19]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => (float[] y) {body}")


def times(*nodes, constants, opset=21):
    """A model of x times the value c."""
    return model_of([*nodes, node("Mul", ["x", "c"], ["y"])], X, constants, opset=opset)


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ([node("Det", ["m"], ["c"])], {"m": random(4, 2, 2)}),
        (
            [node("NonZero", ["m"], ["i"]), node("Cast", ["i"], ["c"], to=TensorProto.FLOAT)],
            {"m": [1, 0, 2, 3, 0, 4]},
        ),
        (
            [
                node("MaxPool", ["m"], ["p", "i"], kernel_shape=[2]),
                node("Cast", ["i"], ["c"], to=1),
            ],
            {"m": random(1, 1, 5)},
        ),
        (
            [
                node("BitShift", ["m", "m"], ["i"], direction="LEFT"),
                node("Cast", ["i"], ["c"], to=TensorProto.FLOAT),
            ],
            {"m": np.uint32([1, 2, 3, 4])},
        ),
        (
            [node("MatMul", ["m", "m"], ["i"]), node("Cast", ["i"], ["c"], to=TensorProto.FLOAT)],
            {"m": [1, 2]},
        ),
    ],
    ids=["unknown", "unsized", "attribute", "dtype", "operand"],
)
def test_what_depends_on_no_input_is_folded(nodes, constants):
    graph = assert_matches_onnxruntime(times(*nodes, constants=constants), X)
    assert computed(graph) == ["Mul"]


def test_random_values_are_no_constants():
    model = times(node("RandomNormal", [], ["c"], shape=[4]), constants={})
    assert rules(from_model, model) == ["unknown-operator"]


def test_an_unknown_operator_of_symbolic_dims_asks_for_them():
    body = "{ s = Shape(x) b = BitwiseNot(s) y = Cast<to = 1>(b) }"
    assert_matches_onnxruntime(parsed(body), X)
    assert rules(from_model, parsed(body, "float[N, 4] x")) == ["unbound-shape"]


def test_a_function_is_expanded_each_time_under_the_name_of_its_node():
    nodes = [node("Shrink", ["x"], ["a"], name="one", lambd=0.2), node("Shrink", ["a"], ["y"])]
    graph = assert_matches_onnxruntime(model_of(nodes, X), X)
    assert {n.origin for n in graph if n.inputs} == {"one", "y"}


LOOP = """<int64 trips = {%d}, bool yes = {1}, int64 last = {2}> {
    none = SequenceEmpty()
    h, kept, rows = Loop(trips, yes, x, none) <body = b (
        int64 i, bool on, float[3, 4] state, seq(float[]) so_far
    ) => (bool more, float[3, 4] next, seq(float[]) longer, float[4] row) {
        more = %s
        next = Tanh(state)
        longer = SequenceInsert(so_far, next)
        row = ReduceMax<keepdims = 0>(next, first)
    }>
    all = ConcatFromSequence<axis = 0>(kept)
    y = Concat<axis = 0>(h, all, rows)
}""".replace("> {", ", int64[1] first = {0}> {", 1)


@pytest.mark.parametrize(("trips", "more"), [(3, "Identity(on)"), (2**62, "Less(i, last)")])
def test_a_loop_is_unrolled(trips, more):
    graph = assert_matches_onnxruntime(parsed(LOOP % (trips, more)), X)
    assert operators(graph).count("Tanh") == 3


def test_a_loop_with_no_end_is_refused(monkeypatch):
    monkeypatch.setattr("irc.frontend.onnx.unrolling.MAX_TRIPS", 20)
    assert rules(from_model, parsed(LOOP % (2**62, "Identity(on)"))) == ["onnx-unsupported"]


@pytest.mark.parametrize("split", ["(x, three)", "(x, parts)", "(x)"])
def test_a_split_into_a_sequence(split):
    body = f"""<int64 three = {{3}}, int64[2] parts = {{1, 3}}, int64 end = {{-1}}> {{
        pieces = SplitToSequence<axis = 1>{split}
        tail = SequenceAt(pieces, end)
        pair = SequenceConstruct(tail, tail)
        stacked = ConcatFromSequence<axis = -1, new_axis = 1>(pair)
        count = SequenceLength(pieces)
        factor = Cast<to = 1>(count)
        y = Mul(stacked, factor)
    }}"""
    assert_matches_onnxruntime(parsed(body), X)


def test_branches_of_different_nodes_may_use_the_same_names():
    result = [helper.make_tensor_value_info("t", TensorProto.FLOAT, None)]

    def branching(x, y):
        body = helper.make_graph([node("Tanh", [x], ["t"])], "b", [], result)
        return node("If", ["c"], [y], then_branch=body, else_branch=body)

    model = model_of([branching("x", "a"), branching("a", "y")], X, {"c": True})
    assert_matches_onnxruntime(model, X)


NESTED = """<int64 trips = {%d}, bool yes = {1}> {
    y = Loop(trips, yes, x) <body = outer (int64 i, bool on, float[] a) => (bool go, float[] b) {
        go = Identity(on)
        count = Constant<value_int = %d>()
        b = Loop(count, %s, a) <body = inner (int64 j, bool still, float[] c)
                => (bool more, float[] d) {
            more = %s
            d = Tanh(c)
        }>
    }>
}"""


@pytest.mark.parametrize("condition", ["yes", "on", '""'])
def test_nested_loops_past_the_limit_are_refused_before_any_trip(condition, monkeypatch):
    monkeypatch.setattr("irc.frontend.onnx.importer.renamed", lambda *_: pytest.fail("unrolled"))
    model = parsed(NESTED % (4000, 4000, condition, "Identity(still)"))
    assert rules(from_model, model) == ["too-many-nodes"]


def test_an_inner_loop_that_stops_early_is_not_counted_by_its_limit():
    model = parsed(NESTED % (30, 4000, "yes", "Less(j, j)"))
    assert operators(from_model(model)).count("Tanh") == 30


BRANCHES = """<float zero = {0}> {
    sum = ReduceSum<keepdims = 0>(x)
    positive = Greater(sum, zero)
    y = If(positive) <then_branch = a () => (float[] p) { p = Sqrt(x) },
                      else_branch = b () => (float[] q) { q = %s(x) }>
}"""


@pytest.mark.parametrize("sign", [1, -1])
def test_a_branch_on_data_is_selected(sign):
    """With a negative x, the branch that is not taken gives NaNs, which must not show."""
    inputs = {"x": sign * np.abs(X["x"])}
    graph = assert_matches_onnxruntime(parsed(BRANCHES % "Neg"), inputs)
    got = irc.Session(irc.compile(graph)).run(inputs)["y"]
    np.testing.assert_allclose(got, irc.evaluate(graph, inputs)["y"], rtol=5e-3)


def test_branches_of_two_shapes_need_a_known_condition():
    assert rules(from_model, parsed(BRANCHES % "Transpose")) == ["onnx-not-constant"]


# Each loop goes on while its counter is below a limit, as TorchScript exports `while`.
WHILE = """<int64 zero = {0}, int64 one = {1}, int64 limit = {%d}, bool yes = {1}> {
  n, y = Loop("", yes, zero, x) <body = outer (int64 t, bool on, int64 i, float[] a)
      => (bool go, int64 next, float[] b) {
    next = Add(i, one)
    go = Less(next, limit)
    inner_limit = %s
    b = Loop("", on, a) <body = inner (int64 j, bool still, float[] c) => (bool more, float[] d) {
      below = Less(j, inner_limit)
      more = Cast<to = 9>(below)
      d = Tanh(c)
    }>
  }>
}"""
SCAN = """Scan(%s, %s) <num_scan_inputs = 1, body = scan (float[] s%d, float[] row%d)
  => (float[] next%d) { %s }>"""


def scan(state, rows, depth, statements):
    return SCAN % (state, rows, depth, depth, depth, statements)


def in_a_loop(statement):
    return f"""Loop(trips, "", start) <body = loop (int64 i, bool on, float[] a)
      => (bool go, float[] b) {{ go = Identity(on)  b = {statement} }}>"""


def over_rows(statement, size):
    constants = f"<float start = {{0}}, int64 trips = {{{size}}}>"
    return parsed(f"{constants} {{ y = {statement} }}", f"float[{size}, {size}] x")


OVER_ELEMENTS = "t = Tanh(row0)  next0 = " + scan("s0", "t", 1, "next1 = Add(s1, row1)")
TOO_LARGE = {
    "while in while": lambda: parsed(WHILE % (4000, "Identity(limit)")),
    "a triangle": lambda: parsed(WHILE % (4000, "Identity(i)")),
    "scan in scan": lambda: over_rows(scan("start", "x", 0, OVER_ELEMENTS), 4000),
    "scan in loop": lambda: over_rows(in_a_loop(scan("a", "x", 1, "next1 = Tanh(s1)")), 4000),
    "loop in scan": lambda: over_rows(
        scan("start", "x", 0, "next0 = " + in_a_loop("Tanh(a)")), 4000
    ),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_scans_and_conditional_loops_past_the_limit_are_refused_before_any_trip(name, monkeypatch):
    monkeypatch.setattr("irc.frontend.onnx.importer.renamed", lambda *_: pytest.fail("unrolled"))
    assert rules(from_model, TOO_LARGE[name]()) == ["too-many-nodes"]


@pytest.mark.parametrize(
    ("model", "nodes"),
    [
        (lambda: parsed(WHILE % (6, "Sub(limit, i)")), 6 * 5 + (7 + 6 + 5 + 4 + 3 + 2) * 4),
        (lambda: over_rows(scan("start", "x", 0, OVER_ELEMENTS), 5), 5 * 3 + 25 * 2),
    ],
)
def test_the_dry_run_counts_no_more_than_is_unrolled(model, nodes, monkeypatch):
    monkeypatch.setattr("irc.frontend.onnx.unrolling.check_node_count", (counts := []).append)
    from_model(model())
    assert max(counts) == nodes


@pytest.mark.parametrize("is_initializer", [True, False])
def test_the_trips_of_a_loop_share_the_weights_in_its_body(is_initializer):
    weights = onnx.numpy_helper.from_array(random(16, 16) / 4, "w")
    nodes = [node("MatMul", ["a", "w"], ["b"]), node("Identity", ["c"], ["going"])]
    nodes[:0] = [] if is_initializer else [helper.make_node("Constant", [], ["w"], value=weights)]
    types = {"i": TensorProto.INT64, "c": TensorProto.BOOL, "going": TensorProto.BOOL}
    i, c, going = (helper.make_tensor_value_info(name, type, []) for name, type in types.items())
    a, b = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 16]) for name in "ab")
    body = helper.make_graph(nodes, "body", [i, c, a], [going, b], [weights] * is_initializer)
    loop, inputs = helper.make_node("Loop", ["n", "", "x"], ["y"], body=body), {"x": random(1, 16)}
    graph = assert_matches_onnxruntime(model_of([loop], inputs, {"n": np.array(5)}), inputs)
    assert [each.type.shape for each in graph].count((16, 16)) == 1


def test_a_function_body_that_refuses_its_input_is_an_error():
    if not onnx.defs.has("Unpack"):
        pytest.skip("this onnx has no function that checks its input's type")
    unpack = helper.make_node("Unpack", ["x", "n"], ["y"], bits=4)
    model = model_of([unpack], {"x": random(4) > 0}, {"n": np.array(8)}, opset=29)
    assert rules(from_model, model) == ["onnx-invalid"]
