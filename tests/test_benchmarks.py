"""The targets that are the same on any machine, on the model zoo."""

from statistics import geometric_mean

import pytest

import irc
from benchmarks import __main__ as benchmark
from benchmarks import models, scaling, tables
from benchmarks.reference_model import modelled_us
from benchmarks.roofline import roofline_us
from tests.reference_data import SHARED, needs_shared

MIB = 1 << 20


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    found, folder, scratch = {}, SHARED / "zoo", tmp_path_factory.mktemp("zoo")
    for name, skeleton in models.found_in(folder).items():
        path = models.with_weights(skeleton, folder, scratch)
        found[name] = irc.load(path).inputs, models.figures(path).code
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
    # yolox_csp spends cycles to save traffic, so test_networks.py holds it to its time.
    assert min(ratio for name, ratio in ratios.items() if name != "yolox_csp") >= 1 / 1.1
    networks = [code for name, (_, code) in zoo.items() if not name.startswith(("layer", "m"))]
    networks.append(zoo["mobilenet_v2"][1])
    assert geometric_mean(code.modelled_us / code.roofline_us for code in networks) <= 1.79
    _, r3d = zoo["r3d_18"]
    assert r3d.modelled_us <= 83e3 and r3d.modelled_us_on_three <= 32e3
    assert r3d.file_bytes <= 105 * MIB and r3d.summary["scratch_bytes"] <= 22 * MIB
    for name, (inputs, code) in zoo.items():
        halves = sum(2 * type.size for type in inputs.values())
        assert code.summary["packed_input_bytes"] <= 8 * halves, name


def test_weights_do_not_grow_with_depth_and_tasks_grow_only_as_fast():
    thin, deep = (irc.compile(irc.parse(scaling.layer_3x3x3(depth))) for depth in (16, 160))
    assert thin.summary()["weight_bytes"] == deep.summary()["weight_bytes"]
    assert (
        len(deep.tasks) <= 10 * len(thin.tasks) * 16 / 15
    )  # The two end frames take half the tasks.


def test_modelled_time_is_the_formula_worked_by_hand():
    graph = irc.parse("""graph g(x: float16[1, 64, 32, 32] NCHW) {
      w = Const(seed=1) : float16[64, 64, 3, 3] NCHW
      y = Conv2D(x, w, strides=[1, 1, 1, 1], pads=[1], data_format="NCHW")
      return y
    }""")
    loading, macs = 32 * 32 * 64 * 2 / 12.5e3, 32 * 32 * 9 * 2 * 4 / 1e3
    assert modelled_us(irc.compile(graph)) == pytest.approx(7 + 2 + loading + macs)


@pytest.mark.parametrize(
    ("filter", "layer", "microseconds"),
    [
        ("64, 64, 3, 3", "Conv2D(x, w, strides=[1, 1, 1, 1], pads=[1]", 1024 * 64 * 64 * 9 / 512e3),
        ("64, 64, 1, 1", "Conv2D(x, w, strides=[1, 1, 1, 1], pads=[0]", (2048 + 64) * 128 / 13e3),
        (
            "64, 1, 5, 5",
            "Conv2D(x, w, strides=[1, 1, 1, 1], pads=[2], groups=64",
            65536 * 25 / 32e3,
        ),
        ("64, 64, 4, 4", "Conv2DTranspose(x, w, strides=[1, 1, 2, 2], pads=[1]", 2**26 / 512e3),
    ],
)
def test_the_roofline_worked_by_hand(filter, layer, microseconds):
    graph = irc.parse(f"""graph g(x: float32[1, 64, 32, 32] NCHW) {{
      w = Const(seed=1) : float32[{filter}] NCHW
      c = {layer}, data_format="NCHW")
      y = Sigmoid(c)
      return y
    }}""")
    assert roofline_us(graph) == pytest.approx(microseconds)


def test_one_part_rewrites_its_own_table_and_no_other(tmp_path, monkeypatch):
    (recent := tmp_path / "recent").mkdir()
    (recent / "broken.ir").write_text("graph {")
    (recent / "best.ir").write_text("graph g(x: float32[8, 9]) { y = ArgMax(x, axis=1) return y }")
    (baseline := tmp_path / "baseline.json").write_text("{}")
    others = "\nProse.\n\n<!-- host -->\n| kept |\n\nMeasured on a machine.\n"
    (page := tmp_path / "page.md").write_text(f"<!-- recent -->\n| old |\n{others}")
    monkeypatch.setattr(benchmark, "PAGE", page)
    arguments = [tmp_path, "--baseline", baseline, "--docs", "--only", "recent"]
    monkeypatch.setattr("sys.argv", ["benchmarks", *map(str, arguments)])
    benchmark.main()
    assert page.read_text().endswith(f" |\n{others}")
    best, broken = (row.replace("|", " ").split() for row in page.read_text().splitlines()[3:5])
    assert (best[:2], best[-2:]) == (["best", "0"], ["1", "100.0%"])
    assert broken == ["broken", "refused"]
