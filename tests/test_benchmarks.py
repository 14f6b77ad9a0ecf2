"""The targets that are the same on any machine, on the model zoo."""

import pytest

import irc
from benchmarks import models, scaling, tables
from benchmarks.reference_model import modelled_us
from tests.reference_data import SHARED, needs_shared

MIB = 1 << 20


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    found = {}
    for path in models.models_in(SHARED / "zoo", tmp_path_factory.mktemp("zoo")):
        graph = irc.load(path)
        found[models.name_of(path)] = graph.inputs, models.code_of(graph, irc.compile(graph))
        path.unlink()
    return found


@pytest.mark.slow
@needs_shared
def test_the_zoo_meets_its_targets(zoo):
    vendor = tables.read_baseline(SHARED / "zoo/baseline.json")
    cycles = {name: code.summary["vendor_formula_cycles"] for name, (_, code) in zoo.items()}
    ratios = tables.savings(cycles, vendor)
    assert cycles["r3d_18"] <= 83e6 and cycles["r2plus1d_18"] <= 88e6
    assert tables.mean_saving_in_3d(ratios, vendor) >= 6
    assert min(ratios.values()) >= 1 / 1.1
    _, r3d = zoo["r3d_18"]
    assert r3d.modelled_us <= 110e3 and r3d.modelled_us_on_three <= 42e3
    assert r3d.file_bytes <= 105 * MIB and r3d.summary["scratch_bytes"] <= 22 * MIB
    for name, (inputs, code) in zoo.items():
        halves = sum(2 * type.size for type in inputs.values())
        assert code.summary["packed_input_bytes"] <= 8 * halves, name


def test_weights_do_not_grow_with_depth_and_tasks_grow_only_as_fast():
    thin, deep = (irc.compile(irc.parse(scaling.layer_3x3x3(depth))) for depth in (16, 160))
    assert thin.summary()["weight_bytes"] == deep.summary()["weight_bytes"]
    assert len(deep.tasks) <= 10 * len(thin.tasks)


def test_modelled_time_is_the_formula_worked_by_hand():
    graph = irc.parse("""graph g(x: float16[1, 64, 32, 32] NCHW) {
      w = Const(seed=1) : float16[64, 64, 3, 3] NCHW
      y = Conv2D(x, w, strides=[1, 1, 1, 1], pads=[1], data_format="NCHW")
      return y
    }""")
    loading, macs = 32 * 32 * 64 * 2 / 11e3, 32 * 32 * 9 * 2 * 4 / 1e3
    assert modelled_us(irc.compile(graph)) == pytest.approx(20 + loading + macs)
