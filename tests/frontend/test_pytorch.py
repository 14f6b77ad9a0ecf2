"""Straight from PyTorch. Importing it and exporting take seconds, so those tests are slow."""

import sys
from collections import namedtuple

import numpy as np
import pytest

import irc
from tests.compiling import relative_error, run
from tests.refusals import refusal, rules


@pytest.fixture
def torch():
    pytest.importorskip("onnxscript")
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


def assert_matches(graph, module, x):
    _, outputs = run(graph, {"input": x.numpy()})
    [result] = outputs.values()
    assert relative_error(result, module.eval()(x).detach().numpy()) < 3e-3


@pytest.mark.slow
def test_a_module_is_exported_for_evaluation_and_left_as_it_was(torch, capfd):
    nn, x = torch.nn, torch.randn(2, 3, 4, 8, 8)
    module = nn.Sequential(nn.Conv3d(3, 8, 3), nn.BatchNorm3d(8), nn.Dropout(), nn.ReLU().eval())
    graph = irc.from_torch(module, (x,))
    assert [part.training for part in module] == [True, True, True, False]
    assert capfd.readouterr() == ("", "")
    assert_matches(graph, module, x)


@pytest.mark.slow
def test_a_saved_program_with_a_symbolic_batch(torch, tmp_path):
    module, x = torch.nn.Linear(8, 4), torch.randn(5, 8)
    program = torch.export.export(module, (x[:2],), dynamic_shapes=[{0: torch.export.Dim("n")}])
    torch.export.save(program, tmp_path / "model.pt2")
    assert_matches(irc.load(tmp_path / "model.pt2", shapes={"input": (5, 8)}), module, x)


@pytest.mark.slow
def test_failures_take_one_line(torch, tmp_path, capfd):
    [found] = refusal(irc.from_torch, torch.nn.Linear(8, 4), (torch.randn(2, 3),))
    assert found.rule == "torch-export"
    assert "[2, 3]" in found.message
    assert rules(irc.from_torch, "model.pt", ()) == ["torch-export"]
    (tmp_path / "model.pt2").write_bytes(b"PK\3\4")
    assert rules(irc.load, tmp_path / "model.pt2") == ["torch-file"]
    assert "Traceback" not in capfd.readouterr().err


def test_without_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    [found] = refusal(irc.from_torch, object(), ())
    assert found.rule == "torch-missing"
    assert "pip install torch onnxscript" in found.message


@pytest.mark.slow
def test_keywords_dynamic_dims_and_named_results(torch):
    pair = namedtuple("Pair", "total parts")

    class Module(torch.nn.Module):
        def forward(self, x, *, mask):
            both = pair(x + mask, [x.relu(), x * 3])
            return {"relu": -x, "unused": None, "both": both, "x": x - 1}

    dims = {"x": {0: "batch"}, "mask": {0: "batch"}}
    example = torch.ones(2, 3)
    graph = irc.from_torch(Module(), (example,), {"mask": example + 1}, dynamic_shapes=dims)
    x, mask = torch.randn(2, 5, 3).numpy()
    got = irc.evaluate(graph, {"x": x, "mask": mask})
    expected = {"relu": -x, "both.total": x + mask, "both.parts.0": x.clip(0)}
    np.testing.assert_equal(got, expected | {"both.parts.1": x * 3, "x_out": x - 1})


@pytest.mark.slow
def test_a_branch_on_values_is_located_and_explained(torch, capfd):
    class Module(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    [found] = refusal(irc.from_torch, Module(), (torch.ones(2),))
    assert found.location.source_line == "return x if x.sum() > 0 else -x"
    assert 'torch.compile(module, backend="irc")' in found.message
    assert capfd.readouterr() == ("", "")
