import numpy as np
import pytest

import irc
from benchmarks import calibration
from benchmarks.board_times import VALIDATION, read_layers
from irc.npu.cost import planned_work
from irc.npu.encoder import encode
from irc.npu.measure import work_of
from tests.codegen.test_cores import GRAPHS
from tests.reference_data import SHARED, needs_shared


def test_the_constants_of_rocket_are_those_of_the_fit():
    assert calibration.fit_rocket() == calibration.ROCKET


def test_the_model_holds_on_published_layers_that_it_was_not_fitted_to():
    assert np.median(abs(calibration.errors(VALIDATION, calibration.RKNPU))) < 1 / 3


@needs_shared
def test_the_constants_of_rknpu_are_those_of_the_fit_and_hold_on_the_other_sets():
    sets = read_layers(SHARED / "rk3588/board_layers.csv")
    assert calibration.fit_rknpu(sets) == calibration.RKNPU
    for rows in sets.values():
        assert np.median(abs(calibration.errors(rows, calibration.RKNPU))) < 1 / 4


def test_an_embedding_costs_its_rows_and_not_its_table():
    graph = irc.parse("""graph g(ids: int64[4]) {
      table = Const(seed=1) : float32[30000, 384]
      y = Gather(table, ids)
      return y
    }""")
    assert irc.compile(graph).summary()["estimated_us"] < 50


def test_each_task_knows_its_batch(tmp_path):
    text = "graph g(x: float16[1, 8, 4, 4]) { w = Const(seed=1) : float16[4, 4] a = MatMul(x, w)"
    irc.compile(irc.parse(f"{text} b = Sin(a) y = MatMul(b, w) return y }}")).save(
        tmp_path / "g.npu"
    )
    program = irc.Program.load(tmp_path / "g.npu")
    assert {(task.op, task.batch) for task in program.tasks} == {("a", 0), ("y", 1)}


@pytest.mark.parametrize("name", GRAPHS)
def test_the_words_cost_what_their_description_promised(monkeypatch, name):
    specs = []
    monkeypatch.setattr("irc.codegen.assemble.encode", lambda s: specs.append(s) or encode(s))
    program = irc.compile(irc.parse(GRAPHS[name]), cores=3)
    assert [work_of(task.words) for task in program.tasks] == list(map(planned_work, specs))


def test_stock_rocket_is_estimated_at_its_own_clock():
    summary = irc.compile(irc.parse(GRAPHS["conv3d"]), target="rocket").summary()
    assert summary["estimated_us"] > summary["mac_cycles"] / 198
