"""Comparing with the reference, and `irc.testing` on top of that."""

import math

import numpy as np
import pytest

import irc
from irc.options import Options, Precision
from irc.passes.precision.input_kinds import expected_inputs
from irc.tensor import DType
from irc.testing import assert_matches_reference, refused
from irc.verification.compare import Reference, compare, default_tolerances
from tests.faults import CHAIN, break_pass, negating

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    ("got", "expected", "error", "says"),
    [
        ([3, 4.5], [3, 4], 0.1, "most at [1]: 4.5 for 4.0"),
        ([3e300, 4.5e300], [3e300, 4e300], 0.1, "10%"),
        ([3e-300, 4.5e-300], [3e-300, 4e-300], 0.1, "10%"),
        ([3, 4.02, NAN, INF], [3, 4, NAN, INF], 0.004, "2 of 4 values are NaN or infinite in both"),
        ([1, NAN], [1, 2], INF, "nan for 2.0"),
        ([1, 2], [1, NAN], INF, "2.0 for nan"),
        ([1, -INF], [1, INF], INF, "-inf for inf"),
        ([0, 1e-9], [0, 0], INF, "the reference is all zeros"),
        ([0, -0.0], [0, 0], 0, "all zeros"),
        ([], [], 0, "exact"),
        (2, 1, 1, "2.0 for 1.0"),
        ([1, 2], [[1, 2]], INF, "float64[2], not float64[1, 2]"),
    ],
)
def test_floats(got, expected, error, says):
    found = compare("y", np.array(got, float), np.array(expected, float), DType.FLOAT64, 0.01)
    assert found.error == pytest.approx(error)
    assert found.passed == (error <= 0.01)
    assert says in str(found)


@pytest.mark.parametrize(("got", "expected"), [([2**60 + 1], [2**60]), ([True] * 2, [True, False])])
def test_integers_and_bools_must_be_exact(got, expected):
    got, expected = np.array(got), np.array(expected)
    assert not compare("y", got, expected, DType.of(got), 0).passed
    assert compare("y", got, got, DType.of(got), 0).passed


def test_each_output_is_held_to_its_own_numbers():
    graph = irc.parse("""graph g(h: float16[4], f: float32[4], b: bfloat16[4], i: int32[4]) {
        half = Relu(h)  single = Relu(f)  widened = Cast(b, dtype="float32")  whole = Neg(i)
        return half, single, widened, whole }""")
    allowed = {p: [default_tolerances(graph, p)[name] for name in graph.outputs] for p in Precision}
    assert allowed[Precision.FLOAT16] == allowed[Precision.TF32] == [0.01, 0.01, 0.05, 0]
    assert allowed[Precision.BFLOAT16] == [0.01, 0.05, 0.05, 0]


@pytest.mark.parametrize(
    ("name", "line"), [("a", 2), ("side", 3), ("b", 4), ("c", 5), ("d", 6), ("y", 7)]
)
def test_a_failure_names_the_first_layer_that_departs(name, line, monkeypatch):
    graph = irc.parse(CHAIN, "chain.ir")
    assert_matches_reference(graph)
    break_pass(monkeypatch, "infer-groups", negating(name))
    with pytest.raises(AssertionError, match=rf"(?s)y: relative L2.* is {name} \(.*ir:{line}:"):
        assert_matches_reference(graph)


def test_options_reach_the_compiler_and_the_reference(tmp_path):
    graph = irc.parse("graph g(x: float32[1, 3, -1, 4] NCHW) { y = Sigmoid(x) return y }")
    options = {"images": {"x": irc.ImageInput(128, 64)}, "dump_dir": tmp_path}
    assert assert_matches_reference(graph, shapes={"x": [1, 3, 2, 4]}, **options)["y"].size == 24
    assert (tmp_path / "00-input.ir").exists()
    with pytest.raises(AssertionError, match="the given inputs"):
        assert_matches_reference(graph, {"x": np.full((1, 3, 5, 4), 0.3)}, tolerance=1e-9)
    with refused("option-name") as found:
        assert_matches_reference(graph, precison="tf32")
    assert "did you mean precision" in found[0].message


def test_refused_says_what_happened_instead():
    with pytest.raises(AssertionError, match="nothing was refused"), refused("syntax"):
        irc.parse(CHAIN)
    with pytest.raises(AssertionError, match="by dtype, not syntax"), refused("dtype"):
        irc.parse("graph")
    with pytest.raises(KeyError), refused("syntax"):
        raise KeyError


def judged(text, x, spoil, **options):
    graph = irc.parse(f"graph g(x: float32{list(x.shape)}) {{ {text} return y }}")
    y = irc.evaluate(graph, {"x": x})["y"]
    spoil(y)
    return Reference(graph, Options(**options)).compare({"x": x}, {"y": y})[0]


@pytest.mark.parametrize(("perm", "axis"), [([0, 1, 2], 1), ([0, 2, 1], 2)])
def test_large_channels_do_not_hide_a_wrong_one(perm, axis):
    x = np.random.default_rng(0).uniform(0, [[640]] * 4 + [[1]] * 2, (1, 6, 100)).astype("f")

    def zero_a_score(y):
        y.transpose(perm)[0, 5] = 0

    found = judged(f"y = Transpose(x, perm={perm})", x, zero_a_score, precision=Precision.INT8)
    assert not found.passed
    assert f"channel 5 of axis {axis}" in str(found)


def test_a_channel_that_a_relu_all_but_empties_is_not_judged_alone():
    x = np.random.default_rng(0).normal([[0], [-3]], 1, (1, 2, 1000)).astype("f")
    x[0, 1] = np.minimum(x[0, 1], 1e-3)
    assert judged("y = Relu(x)", x, lambda y: y[0, 1].fill(0)).passed


@pytest.mark.parametrize(
    ("text", "place", "near", "far"),
    [
        ("y = ArgMax(x, axis=1)", (0, 2), 2, 0),
        ("y = ArgMax(x, axis=1)", (0, 2), 2, 7),
        ("y = ArgTopK(x, axis=1, k=1)", (0, 0, 2), 2, 0),
        (
            'i = ArgMax(x, axis=1) c = Cast(i, dtype="uint8") y = Transpose(c, perm=[1, 0])',
            (2, 0),
            2,
            0,
        ),
        ('y = Cast(x, dtype="int32")', (0, 1, 2), 6, 5),
    ],
)
def test_a_decision_may_differ_only_at_a_near_tie(text, place, near, far):
    x = np.float32([[[1, 9, 2, 3], [5, 2, 7.001, 8], [3, 4, 7, 1]]])
    tie, wrong = (judged(text, x, lambda y, v=v: y.__setitem__(place, v)) for v in (near, far))
    assert tie.passed
    assert f"{tie.agreement * 100:.6g}% agree; 1 of" in str(tie)
    assert not wrong.passed
    assert "beyond near ties" in str(wrong)


def test_a_threshold_may_differ_only_at_a_near_tie():
    text, x = "t = Const(value=0.5) : float32[] y = Greater(x, t)", np.float32([0.5001, 0.7, 0.1])
    assert judged(text, x, lambda y: y.put(0, False)).agreement == pytest.approx(2 / 3)
    assert judged(text, x, lambda y: y.put(0, False)).passed
    assert not judged(text, x, lambda y: y.put(1, False)).passed


def test_random_inputs_are_of_the_kind_that_the_graph_reads():
    graph = irc.parse("""graph g(ids: int64[4, 8], kept: int64[4, 8], bias: float32[4, 8, 8],
                                 counts: int64[4, 8]) {
      table = Const(seed=1) : float32[3, 8]
      scores = Gather(table, ids)
      sum = Add(scores, bias)
      p = Softmax(sum, axis=2)
      one = Const(value=1) : float32[]
      real = Cast(kept, dtype="float32")
      hidden = Sub(one, real)
      more = Neg(counts)
      return p, hidden, more
    }""")
    inputs = expected_inputs(graph, graph.inputs)
    assert set(inputs["ids"].flat) == {0, 1, 2}
    assert set(inputs["kept"].flat) == {0, 1}
    assert inputs["kept"][:, :4].all()
    assert set(inputs["bias"].flat) == {0, -10000}
    assert inputs["counts"].min() < -1
    assert_matches_reference(graph)
