import pytest

import irc
from irc.report.html import render
from tests.reference_data import ROOT, needs_shared
from tests.report.html.pages import ACCURACY, RESIDUAL, compiled
from tests.report.names import AWKWARD_NAMES, awkward_graph
from tests.test_networks import zoo_case

NAMES = "#layers tbody .name"


@pytest.fixture(scope="module")
def residual():
    return render(*compiled(RESIDUAL, cores=3), ACCURACY)


def test_the_browser_notices_errors_and_loads(browser, tmp_path):
    path = tmp_path / "broken.html"
    path.write_text("<img src=absent.png><script>missing()</script>")
    browser.open(path)
    assert "missing is not defined" in str(browser.complaints)
    assert (tmp_path / "absent.png").as_uri() in browser.requests


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (800, "dark"), (360, "light")])
def test_the_page_fits_the_window(show, residual, width, scheme):
    tab = show(residual, width=width, scheme=scheme)
    sections = "Time Timeline Graph Layers Decisions Accuracy Passes Modes"
    assert tab.texts("h2") == sections.split()
    assert tab.evaluate("document.documentElement.scrollWidth") == width


def test_a_heading_sorts_by_value_and_then_the_other_way(show, residual):
    tab = show(residual)
    values = """[...document.querySelectorAll("#layers tr:not(.free) td:nth-child(4)")]
        .map((cell) => Number(cell.dataset.value))"""
    in_order = tab.evaluate(values)
    assert in_order not in (sorted(in_order), sorted(in_order, reverse=True))
    tab.click("#layers th:nth-child(4)")
    assert tab.evaluate(values) == sorted(in_order, reverse=True)
    tab.click("#layers th:nth-child(4)")
    assert tab.evaluate(values) == sorted(in_order)
    tab.click("#layers th:nth-child(2)")
    assert tab.texts(NAMES) == sorted(tab.texts(NAMES))
    tab.click("#accuracy th:nth-child(5)")
    assert tab.texts("#accuracy td:nth-child(5)") == ["overflow", "50.00%"]


def test_layers_are_filtered_and_free_ones_shown_on_request(show, residual):
    tab = show(residual)
    assert "DepthWindow" not in str(tab.texts("#layers tbody tr"))
    tab.click("#show-free")
    assert "DepthWindow" in str(tab.texts("#layers tbody tr"))
    tab.click("#filter")
    tab.type("softmax HOST")
    assert tab.texts(NAMES) == ["y"]


def test_a_box_of_the_graph_leads_to_its_row_and_its_bars(show, residual):
    tab = show(residual)
    tab.hover(".graph .host")
    assert "the host is faster" in tab.texts("#tip")[0]
    assert tab.texts("tr.hovered .name") == ["y"]
    assert tab.texts(".timeline .host.hovered") == [""]
    tab.click(".graph .host")
    assert tab.texts("tr.selected .name") == ["y"]
    top = tab.evaluate('document.querySelector("tr.selected").getBoundingClientRect().top')
    assert 0 < top < 900


def test_a_tip_starts_inside_a_low_window(show, residual):
    tab = show(residual, height=200)
    tab.hover(".graph .host")
    assert tab.texts("#tip .name") == ["y"]
    assert tab.evaluate('document.getElementById("tip").getBoundingClientRect().top') >= 0


def test_the_timeline_zooms(show, residual):
    tab = show(residual)
    width = 'document.getElementById("tracks").offsetWidth'
    whole = tab.evaluate(width)
    tab.click("#zoom")
    assert tab.evaluate(width) == 8 * whole
    assert tab.evaluate('getComputedStyle(document.querySelector(".fine")).display') == "inline"


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_names_show_as_text(show, name):
    shown = AWKWARD_NAMES[name]
    tab = show(render(*compiled(awkward_graph(name)), [{**ACCURACY[0], "name": name}]))
    assert tab.texts("h1") == tab.texts("#accuracy .name") == [shown]
    assert shown in tab.texts(NAMES)
    tab.hover(".graph .end")
    assert tab.texts("#tip") == [shown + "x"]
    tab.hover(".graph [data-layer]:not(.packing), .buffers rect")
    assert shown in tab.texts("#tip .name")[0]
    assert tab.evaluate('document.querySelectorAll("script, img").length') == 1


@pytest.mark.slow
def test_r3d_18_is_bound_by_its_macs(show):
    tab = show(render(*compiled(irc.load(ROOT / "examples/r3d_18_trunk.ir"), cores=3)))
    assert "multipliers" in tab.texts("#time .lead")[0]


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("r3d_18", "direct"), ("x3d_s", "depthwise")])
def test_whole_networks_give_small_pages_that_name_their_main_work(show, name, kind):
    page = render(*compiled(zoo_case(name)[0], cores=3))
    assert len(page.encode()) < 2 << 20
    assert f"Conv2D, {kind}" in show(page).texts(".rank:not(.node) > :first-child")[:2]
