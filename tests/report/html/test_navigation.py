"""Getting from one part of the report to another, on a clip and on a program that runs in steps."""

import numpy as np
import pytest

import irc
from irc.report.html import render
from irc.report.html.estimated import EstimatedRun
from irc.report.pass_diff import graph_diff
from irc.report.text import duration, size
from tests.commands import STEM, command, model
from tests.reference_data import needs_shared
from tests.report.html.pages import RESIDUAL, compiled
from tests.report.html.test_questions import NAMES, deep_graph, filtered, is_inside, window
from tests.test_networks import zoo_case

CONV = "strides=[1, 1, 1, 1, 1], data_format=NCDHW"
VIDEO = f"""graph video(x: float32[1, 16, 8, 6, 6] NCDHW) {{
  w = Const(seed=1) : float32[16, 16, 3, 1, 1] NCDHW
  v = Const(seed=2) : float32[16, 16, 1, 1, 1] NCDHW
  first = Conv3D(x, w, pads=[1, 0, 0], {CONV})
  r = Relu(first)
  second = Conv3D(r, w, pads=[1, 0, 0], {CONV})
  s = SiLU(second)
  third = Conv3D(s, v, pads=[0], {CONV})
  sum = Add(third, r)
  y = Relu(sum)
  return y
}}"""
SCROLLED = 'document.querySelector("#layers .scroll").scrollTop'


@pytest.fixture(scope="module")
def deep():
    return render(*compiled(deep_graph()))


def assert_each_state_leads_to_its_ring(tab, program):
    layers = tab.evaluate(
        '[...document.querySelector(".states").children].map((e) => e.dataset.layer)'
    )
    assert len(set(layers)) == len(set(tab.texts(".states .name"))) == len(program.rings)
    assert {program.layers[int(layer)].operator for layer in layers} == {"npu.Ring"}
    assert tab.boxes(".timeline")[0]["height"] < 900
    tab.click(".states > :last-child")
    assert tab.evaluate('document.querySelector("tr.selected").id') == f"layer-{layers[-1]}"
    assert is_inside(tab.boxes("tr.selected")[0], window())
    summary = program.summary()
    figures = dict(zip(tab.texts(".figures dt"), tab.texts(".figures dt + dd"), strict=True))
    frame = duration(EstimatedRun(program).total_us / summary["step"])
    assert figures["Estimated time a frame"] == frame
    assert figures["State"] == size(summary["state_bytes"])


@pytest.mark.slow
def test_states_are_named_and_lead_to_their_own_layers(show):
    program, records = compiled(VIDEO, step=2)
    tab = show(render(program, records))
    assert_each_state_leads_to_its_ring(tab, program)
    assert tab.texts("tr.selected .name")[0] in tab.texts(".states .selected .name")[0]


def assert_buffers_cover_their_transfers(tab):
    """The first step on the host packs an input, and the last of its kind unpacks an output."""
    titles = tab.texts(".track:has(.buffers) > div")
    for region, step, which in (("Inputs", "Pack", 0), ("Outputs", "Unpack", -1)):
        index = 1 + next(i for i, title in enumerate(titles) if title.startswith(region))
        buffer = tab.boxes(f".track:nth-child({index} of :has(.buffers)) rect")[which]
        bar = tab.boxes(f'.lane [data-tip^="{step} at"]')[which]
        assert buffer["left"] - 0.1 <= bar["left"] and bar["right"] <= buffer["right"] + 0.1


def test_inputs_and_outputs_are_alive_while_the_host_packs_and_unpacks_them(show):
    assert_buffers_cover_their_transfers(show(render(*compiled(irc.load(STEM)))))


def test_sorting_and_filtering_show_the_first_row_and_a_count(show, deep):
    tab = show(deep)
    for act in (lambda: tab.click("#layers th:nth-child(4)"), lambda: filtered(tab, "conv")):
        assert tab.evaluate(f"{SCROLLED} = 500, {SCROLLED}") == 500
        act()
        assert tab.evaluate(SCROLLED) == 0
        assert tab.texts("#count")[0].startswith(f"{len(tab.texts(NAMES))} of ")


def assert_each_mode_finds_its_layers(tab, program, most=None):
    rows = EstimatedRun(program).rows
    for index, mode in list(enumerate(tab.texts("#modes .name"), 1))[:most]:
        tab.click(f"#modes tbody tr:nth-child({index})")
        assert tab.texts(NAMES) == [row["origin"] for row in rows if mode in row["modes"]]
        assert is_inside(tab.boxes("#layers tbody tr")[0], window())


@pytest.mark.slow
def test_a_row_of_modes_leads_to_the_layers_of_that_mode(show):
    program, records = compiled(VIDEO)
    assert_each_mode_finds_its_layers(show(render(program, records)), program, most=3)


def test_a_modes_name_does_not_match_a_longer_name(show, deep):
    tab = show(deep)
    rewrite = """document.querySelector("#layer-0 [data-tip]").dataset.tip = "conv-float16-more" """
    before = filtered(tab, "conv-float16")
    tab.evaluate(rewrite)
    assert filtered(tab, "conv-float16") == before[1:]


def test_the_filter_points_to_free_layers_that_match(show):
    tab = show(render(*compiled(RESIDUAL)))
    assert filtered(tab, "DepthWindow") == [] and not tab.texts("#no-match")
    assert tab.texts("#free-matches") == ["Show the 3 free layers that match"]
    tab.click("#free-matches")
    assert set(tab.texts(NAMES)) == {"wide", "point"} and not tab.texts("#free-matches")


@pytest.mark.parametrize("has_selection", [True, False])
@pytest.mark.slow
def test_back_restores_a_filter_that_a_click_cleared(show, deep, has_selection):
    tab = show(deep)
    names = filtered(tab, "b/Conv")
    if has_selection:
        tab.click("#layers tbody tr:nth-last-child(1 of :not([hidden]))")
    tab.click('.graph [data-layer="0"]')
    assert len(tab.texts(NAMES)) > len(names)
    tab.go(-1)
    assert tab.texts(NAMES) == names
    assert is_inside(tab.boxes("tr.selected" if has_selection else ".graph .selected")[0], window())
    if has_selection:
        assert tab.texts("tr.selected .name") == names[-1:]
        assert is_inside(tab.boxes("tr.selected")[0], tab.boxes("#layers .scroll")[0])


@pytest.mark.slow
def test_a_row_of_accuracy_leads_to_its_layers(show, tmp_path):
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(0).normal(size=(1, 16, 8, 6, 6)))
    int8 = "--precision", "int8", "--calibration", tmp_path / "x.npz"
    command("run", model(tmp_path, VIDEO), *int8, "--verify", "--report", tmp_path / "r.html")
    tab, found = show((tmp_path / "r.html").read_text("utf-8")), {}
    for index, name in enumerate(tab.texts("#accuracy .name"), 1):
        tab.click(f"#accuracy tbody tr:nth-child({index})")
        found[name] = set(tab.texts(NAMES))
    assert found == {name: {name} for name in ("x", "first", "second", "third")}


def assert_kinds_of_work_are_whole(tab):
    kinds = ".rank:not(.node) > :first-child"
    assert all(label.count("(") == label.count(")") for label in tab.texts(kinds))
    cut = f"[...document.querySelectorAll('{kinds}')].some((e) => e.scrollWidth > e.clientWidth)"
    assert not tab.evaluate(cut)


def test_kinds_of_work_have_whole_labels(show):
    tab = show(render(*compiled("graph g(x: float16[1, 32, 8, 8] NCHW) { y = SiLU(x) return y }")))
    assert_kinds_of_work_are_whole(tab)
    assert "SiLU, a sweep" in tab.texts(".rank > :first-child")


def assert_no_line_is_both_removed_and_added(records):
    [record] = [record for record in records if record.name == "find-ranges"]
    hunks = graph_diff(record.before, record.after)
    assert hunks and not any(set(hunk.removed) & set(hunk.added) for hunk in hunks)


def test_find_ranges_shows_only_what_changed(tmp_path):
    assert_no_line_is_both_removed_and_added(compiled(VIDEO)[1])
    irc.compile(irc.parse(VIDEO), dump_dir=tmp_path)
    [line] = [x for x in (tmp_path / "index.txt").read_text().splitlines() if "find-ranges" in x]
    assert "annotated 2 Relu" in line


@needs_shared
@pytest.mark.slow
def test_x3d_s(show):
    graph = zoo_case("x3d_s")[0]
    program, records = compiled(graph, step=1, sliding=True)
    assert_each_state_leads_to_its_ring(show(render(program, records)), program)
    program, records = compiled(graph, cores=3)
    tab = show(render(program, records))
    assert_buffers_cover_their_transfers(tab)
    assert_kinds_of_work_are_whole(tab)
    assert_no_line_is_both_removed_and_added(records)
    assert_each_mode_finds_its_layers(tab, program)
