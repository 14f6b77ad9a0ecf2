"""Comparing with the reference, and `irc.testing` on top of that."""

import math

import numpy as np
import pytest

import irc
from irc.options import Precision
from irc.tensor import DType
from irc.testing import assert_matches_reference, refused
from irc.verification import compare, default_tolerances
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
