"""What a person asks of the report, and how the page answers in a browser."""

import re
from itertools import combinations

import pytest

import irc
from irc.report.html import render
from irc.report.html.estimated import EstimatedRun
from irc.report.text import duration, size
from tests.commands import STEM, command
from tests.reference_data import needs_shared
from tests.report.html.pages import ACCURACY, RESIDUAL, compiled
from tests.test_networks import zoo_case

NAMES = "#layers tbody .name"
BLOCKS = 24
LAYERS_A_BLOCK = 5  # two convolutions, the Tanh, and the two layers that check its operand


def deep_graph():
    """Blocks whose names differ only near their starts, as an exporter's do."""
    lines, last = [], "x"
    for block in range(BLOCKS):
        a, b, c, d = (f"`/blocks.{block}/branch2/{n}`" for n in ("a/Conv", "Tanh", "b/Conv", "Add"))
        attributes = "strides=[1, 1, 1, 1], pads=[0], data_format=NCHW"
        lines += [
            f"{a} = Conv2D({last}, w, {attributes}) {b} = Tanh({a})",
            f"{c} = Conv2D({b}, w, {attributes}) {d} = Add({c}, {last})",
            f"{(last := f'r{block}')} = Relu({d})",
        ]
    weights = "w = Const(seed=1) : float16[32, 32, 1, 1] NCHW"
    body = " ".join([weights, *lines, f"return {last}"])
    return f"graph deep(x: float16[1, 32, 52, 52] NCHW) {{ {body} }}"


@pytest.fixture(scope="module")
def deep():
    program, records = compiled(deep_graph(), cores=3)
    accuracy = [{**ACCURACY[0], "name": layer.origin} for layer in program.layers]
    return render(program, records, accuracy)


def is_inside(box, frame):
    across = frame["left"] <= box["left"] and box["right"] <= frame["right"]
    return across and frame["top"] <= box["top"] and box["bottom"] <= frame["bottom"]


def window(width=1280, height=900):
    return {"left": 0, "top": 0, "right": width, "bottom": height}


def tab_to(tab, selector):
    for _ in range(60):
        tab.press("Tab")
        if tab.evaluate(f"document.activeElement.matches('{selector}')"):
            return
    pytest.fail(f"Tab does not reach {selector}")


@pytest.mark.parametrize("part", [".node", ".lane rect", ".buffers rect", ".graph g", "tbody tr"])
def test_tab_and_enter_select_a_layer_and_show_its_tip(show, deep, part):
    tab = show(deep)
    tab.hover("h1")  # a resting pointer, under which the page will scroll
    tab_to(tab, part)
    name = tab.texts("#tip .name")
    assert name and tab.texts("tr.selected") == []
    tab.press("Enter")
    assert tab.texts("tr.selected .name") == tab.texts("#tip .name") == name
    assert all(is_inside(box, window()) for box in tab.boxes("tr.selected, #tip"))
    tab.press("Home")
    tab.press("ArrowDown")
    assert tab.texts("#tip .name") == tab.texts("tr:focus .name") == tab.texts(NAMES)[1:2]
    tab.press("Escape")
    assert tab.texts("tr.selected") == tab.texts("#tip") == []


def assert_a_row_leads_to_its_box_and_its_tasks(tab, row, width):
    tab.click(row)
    tab.click('nav a[href="#graph"]')
    tab.settle()
    [box], [frame] = tab.boxes(".graph .selected"), tab.boxes(".graph")
    assert is_inside(box, frame) and is_inside(box, window(width))
    tab.click("#zoom")
    for _ in range(2):
        [frame], label = tab.boxes(".timeline"), tab.boxes(".track > div")[0]
        bars = tab.boxes(".lane .selected")
        assert any(label["right"] - 1 <= bar["left"] < frame["right"] for bar in bars)
        tab.press("End")
    faces = tab.texts(".graph [data-layer]")
    assert len(set(faces)) == len(faces)


@pytest.mark.parametrize("width", [1280, 390])
def test_a_row_leads_to_its_box_and_its_tasks(show, deep, width):
    tab = show(deep, width=width, height=900)
    assert_a_row_leads_to_its_box_and_its_tasks(
        tab, f"#layer-{LAYERS_A_BLOCK * (BLOCKS - 2)}", width
    )
    assert {f"#{LAYERS_A_BLOCK * block} b{block}" for block in range(BLOCKS)} <= set(
        tab.texts(".place")
    )


def test_under_rocket_each_core_runs_the_whole_program(show):
    tab = show(render(*compiled(RESIDUAL, target="rocket", cores=3)))
    assert "each of 3 cores runs the whole program" in tab.texts(".figures > div")[0]
    lanes = [text for text in tab.texts(".track") if text.startswith("Core")]
    assert re.fullmatch(r"Core 0[1-9]\d*% busy", lanes[0])
    assert ["runs the whole program" in lane and "%" not in lane for lane in lanes[1:]] == [
        True
    ] * 2


@pytest.mark.parametrize(
    ("tolerance", "status", "words"),
    [
        ("1e-9", 1, ["Verification failed", "beyond the tolerance of 1e-07%"]),
        ("0.02", 0, ["Verification passed", "within the tolerance of 2%"]),
    ],
)
def test_the_verdict_and_the_tolerance_stand_at_the_top(show, tmp_path, tolerance, status, words):
    command("run", STEM, "--tolerance", tolerance, "--report", tmp_path / "r.html", status=status)
    tab = show((tmp_path / "r.html").read_text("utf-8"))
    assert all(word in tab.texts("#verdict")[0] for word in words)
    assert tab.boxes("#verdict")[0]["bottom"] <= tab.boxes(".figures")[0]["top"] < 400


def test_a_slow_node_of_several_layers_has_the_nodes_time(show):
    program, records = compiled(irc.load(STEM))
    times = [row["estimated_us"] for row in EstimatedRun(program).rows if row["origin"] == "c"]
    times = list(filter(None, times))
    tab = show(render(program, records))
    assert tab.texts(".node .name")[0] == "c" and len(times) > 1
    tab.hover(".node")
    total, unit, layers = re.match(r"([\d.]+) (.s) in (\d+) layers", tab.texts("#tip")[0]).groups()
    assert float(total) * {"µs": 1, "ms": 1000}[unit] == pytest.approx(sum(times), rel=0.01)
    assert int(layers) == len(times)
    assert [line.split(": ")[-1] for line in tab.texts("#tip small")] == list(map(duration, times))


def test_a_view_that_carries_the_unpacking_says_so(show):
    graph = """graph g(x: float16[1, 32, 40, 40] NCHW) {
      r = Tanh(x)
      y = Reshape(r, shape=[1, 32, 1600])
      return y
    }"""
    tab = show(render(*compiled(graph)))
    [route] = [
        text for text in tab.texts("#layers td:nth-child(3)") if text.startswith("unpacking")
    ]
    assert size(32 * 1600 * 2) in route
    assert "already has the right layout" not in str(tab.texts("#layers tbody tr"))


def assert_no_buffers_overlap_and_the_scale_is_true(tab):
    boxes = tab.evaluate(
        """[...document.querySelectorAll(".buffers")].map((map) => [...map.children].map((rect) =>
            ({...rect.getBoundingClientRect().toJSON(), tip: rect.dataset.tip})))"""
    )
    for index, region in enumerate(boxes):
        assert all(box["width"] > 0 for box in region)
        for a, b in combinations(region, 2):
            across = min(a["right"], b["right"]) - max(a["left"], b["left"])
            down = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
            assert min(across, down) < 0.01, (a, b)
        ticks = f".track:nth-child({index + 1} of :has(.buffers)) .scale span"
        (zero, address, *_), (top, second, *_) = tab.texts(ticks), tab.boxes(ticks)
        pixels_a_byte = (second["top"] - top["top"]) / (int(address, 16) - int(zero, 16))
        for box in region:
            offset = int(box["tip"].split()[-1], 16)
            assert box["top"] == pytest.approx(top["top"] + offset * pixels_a_byte, abs=1)


def test_the_memory_map_draws_one_buffer_at_an_address_and_time(show, deep):
    assert_no_buffers_overlap_and_the_scale_is_true(show(deep))


def filtered(tab, words):
    tab.click("#filter")
    tab.evaluate('document.getElementById("filter").select()')
    tab.type(words)
    return tab.texts(NAMES)


def test_filter_by_a_mode_a_fused_operator_or_unproven(show):
    graph = """graph g(x: float16[1, 32, 8, 8] NCHW) {
      w = Const(seed=1) : float16[32, 32, 1, 1] NCHW
      plain = Conv2D(x, w, strides=[1, 1, 1, 1], pads=[0], data_format=NCHW)
      gated = Conv2D(plain, w, strides=[1, 1, 1, 1], pads=[0], data_format=NCHW)
      s = Sigmoid(gated)
      joined = Conv2D(s, w, strides=[1, 1, 1, 1], pads=[0], data_format=NCHW)
      sum = Add(joined, plain)
      y = Relu(sum)
      return y
    }"""
    program, records = compiled(graph)
    rows = [row for row in EstimatedRun(program).rows if row["modes"]]
    tab = show(render(program, records))
    assert filtered(tab, "sigmoid") == ["gated"]
    assert filtered(tab, "Add Relu") == ["joined"]
    assert filtered(tab, "conv-float16") == ["plain", "gated", "joined"]
    unproven = [row["origin"] for row in rows if row["evidence"] != "reported"]
    assert filtered(tab, "unproven") == unproven and 0 < len(unproven) < len(rows)
    assert filtered(tab, "no-such-thing") == [] and tab.texts("#no-match")


def test_after_back_and_forward_the_controls_agree_with_the_page(show, tmp_path):
    def state():
        controls = """((get) => [get("filter").value, get("show-free").checked,
            2 ** get("zoom").value, get("tracks").offsetWidth / get("tracks").parentNode.clientWidth
        ])((id) => document.getElementById(id))"""
        return tab.evaluate(controls), tab.texts(NAMES), tab.texts("tr.selected .name")

    tab = show(render(*compiled(RESIDUAL, cores=3)))
    fresh = state()
    tab.click('nav a[href="#layers"]')
    tab.click("#show-free")
    assert set(filtered(tab, "wide")) == {"wide"}
    tab.click("#layers tbody tr:not([hidden])")
    tab.click("#zoom")
    changed = state()
    assert changed[0] == ["wide", True, 8, 8] and changed[2] == ["wide"]
    tab.go(-1)
    assert state() == fresh
    tab.go(1)
    assert state() == changed
    (tmp_path / "other.html").write_text("<p>Another page")
    tab.open(tmp_path / "other.html")
    tab.forget_requests()
    tab.go(-1)
    assert state() == changed


def assert_names_and_times_are_readable(tab):
    assert tab.evaluate("document.documentElement.scrollWidth") == 390
    narrowest = tab.evaluate(
        """Math.min(...[...document.querySelectorAll("td > .name, .rank > .name")]
            .filter((name) => name.checkVisibility())
            .map((name) => (name.closest("td") ?? name).clientWidth))"""
    )
    assert narrowest > 300  # some forty letters
    cut = "[...document.querySelectorAll('.rank *')].some((e) => e.scrollWidth > e.clientWidth)"
    assert not tab.evaluate(cut)
    figures = tab.boxes("td.number")
    assert figures and all(box["left"] >= 0 and box["right"] <= 390 for box in figures)


def test_a_window_390_pixels_wide(show, deep):
    assert_names_and_times_are_readable(show(deep, width=390))


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("name", ["x3d_s", "yolox_csp"])
def test_whole_networks(show, name):
    page = render(*compiled(zoo_case(name)[0], cores=3))
    assert_names_and_times_are_readable(show(page, width=390))
    tab = show(page)
    assert_no_buffers_overlap_and_the_scale_is_true(tab)
    late = tab.evaluate('[...document.querySelectorAll(".lane .memory")].at(-1).dataset.layer')
    assert_a_row_leads_to_its_box_and_its_tasks(tab, f"#layer-{late}", 1280)
