import re

import numpy as np
import onnx
import pytest

import irc
from irc.frontend.onnx.call import MAPPINGS
from tests.frontend.onnx.backend_cases import cases_by_operator, excluding_rule, imported
from tests.reference_data import ROOT

# The cases of the sequence operators take or give sequences, which a graph cannot.
STANDARD = sorted(name for name in MAPPINGS if onnx.defs.has(name) and "Sequence" not in name)
# irc has no mapping for these, and expands ONNX's definition.
DEFINED = ["AffineGrid", "CenterCropPad", "MeanVarianceNormalization", "RotaryEmbedding", "Shrink"]


def assert_close(got, expected, **tolerance):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected)
    else:
        if expected.dtype.name == "bfloat16":  # as ONNX's own runner allows
            tolerance["rtol"] = max(tolerance["rtol"], 2**-6)
        np.testing.assert_allclose(got.astype(np.float64), expected.astype(np.float64), **tolerance)


def check_reference(case):
    graph, inputs, expected = imported(case)
    assert irc.parse(str(graph)) == graph
    got = irc.evaluate(graph, inputs)
    for name, array in expected.items():
        assert_close(got[name], array, rtol=case.rtol, atol=max(case.atol, 1e-6))


def check_compiled(case):
    graph, inputs, expected = imported(case)
    with irc.Session(irc.compile(graph), device="simulator") as session:
        got = session.run(inputs)
    for name, array in expected.items():
        if "dynamicquantize" in case.name and array.dtype == np.uint8:
            # Its scale is measured in float16, so a tie may round the other way.
            assert np.abs(got[name].astype(int) - array).max() <= 1
            continue
        finite = np.abs(array[np.isfinite(array)].astype(np.float64))
        assert_close(got[name], array, rtol=4e-3, atol=4e-3 * finite.max(initial=0))


@pytest.mark.parametrize(
    "check", [check_reference, pytest.param(check_compiled, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("operator", STANDARD + DEFINED)
@pytest.mark.slow
def test_node_cases(operator, check):
    cases = cases_by_operator()[operator]
    if not cases and operator == "GlobalLpPool":
        pytest.skip("onnx has cases for it from 1.24 on")
    assert cases
    failures = {}
    for case in cases:
        try:
            if rule := excluding_rule(case):
                with pytest.raises(irc.IrcError) as refusal:
                    imported(case)
                assert {d.rule for d in refusal.value.diagnostics} == {rule}
            else:
                check(case)
        except (Exception, pytest.fail.Exception) as failure:
            failures[case.name] = failure
    assert not failures, "\n".join(
        f"{name}: {failure!r:.400}" for name, failure in failures.items()
    )


def test_the_manual_lists_the_operators():
    table = (ROOT / "docs/reference/onnx.md").read_text().split("## Operators")[1].split("##")[0]
    cells = [row.split("|")[2] for row in table.splitlines() if row.startswith("|")]
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == {
        n.split(".")[-1] for n in MAPPINGS if not n.startswith("irc.")
    }
