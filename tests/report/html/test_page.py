from dataclasses import replace
from html.parser import HTMLParser
from itertools import pairwise
from xml.etree.ElementTree import TreeBuilder

import pytest

import irc
from irc.program.steps import Batch
from irc.report.html import render
from irc.report.html.estimated import Cause, EstimatedRun
from irc.report.text import duration
from tests.report.html.pages import ACCURACY, RESIDUAL, compiled
from tests.report.names import AWKWARD_NAMES, awkward_graph


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag in ("meta", "link", "input"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def parsed(page):
    """The page's tree, in which every link must lead somewhere."""
    parser = Parser()
    parser.feed(page)
    root = parser.tree.close()
    ids = {element.get("id") for element in root.iter()}
    assert {f"layer-{e.get('data-layer')}" for e in root.findall(".//*[@data-layer]")} <= ids
    assert {link.get("href")[1:] for link in root.iter("a")} <= ids
    return root


def texts(root, path):
    return ["".join(element.itertext()) for element in root.findall(path)]


def tracks(root):
    return {track[0].text: track[1] for track in root.findall(".//*[@class='track']")}


def interval(rect, start, length):
    start, length = (float(rect.get(key).rstrip("%")) for key in (start, length))
    return start, start + length


def chain(length):
    b = irc.Builder("chain")
    value = b.input("x", "float16", [1, 8, 2, 2], "NCHW")
    for index in range(length):
        value = b.add(irc.ops.Tanh() if index % 2 else irc.ops.Sigmoid(), value)
    return b.build(value)


@pytest.fixture(scope="module")
def residual():
    program, records = compiled(RESIDUAL, cores=3)
    return program, records, parsed(render(program, records, ACCURACY))


def test_the_headline_is_the_summary(residual):
    program, _, root = residual
    summary = program.summary()
    figures = {tile[0].text: tile[1].text for tile in root.find(".//dl")}
    assert figures["Estimated time"] == duration(summary["estimated_us"])
    assert figures["Tasks"] == str(summary["tasks"])
    assert figures["Useful MACs"].endswith(" M")
    assert figures["On the host"] == "1 op"


def test_the_causes_add_up_to_the_whole_run(residual):
    program, _, _ = residual
    spent, summary = EstimatedRun(program).spent, program.summary()
    on_host = sum(time for key, time in spent.items() if key[1] in (Cause.HOST, Cause.PACKING))
    assert sum(spent.values()) == pytest.approx(summary["estimated_us"], abs=0.1)
    assert on_host == pytest.approx(summary["estimated_host_us"], abs=0.1)


def test_tasks_keep_their_own_cause_where_packing_takes_longer():
    program, _ = compiled("graph g(x: float16[1, 64, 64, 64] NCHW) { y = Relu(x) return y }")
    assert {cause for _, cause in EstimatedRun(program).spent} == {Cause.PACKING, Cause.MEMORY}


def test_each_task_is_a_bar_in_the_lane_of_its_core(residual):
    program, _, root = residual
    for core in range(3):
        bars = [interval(bar, "x", "width") for bar in tracks(root)[f"Core {core}"]]
        assert len(bars) == sum(task.core == core for task in program.tasks) > 0
        assert all(end <= start + 1e-3 for (_, end), (start, _) in pairwise(bars))
    assert interval(tracks(root)["Host"][-1], "x", "width")[1] == pytest.approx(100, abs=1e-3)


def test_a_buffer_is_drawn_for_as_long_as_its_layer_runs(residual):
    program, _, root = residual
    assert len(root.findall(".//*[@class='buffers']/rect")) == len(program.allocations)
    for buffer in tracks(root)["Scratch"]:
        born, freed = interval(buffer, "x", "width")
        bars = tracks(root)["Core 0"].findall(f"*[@data-layer='{buffer.get('data-layer')}']")
        assert born - 1e-3 <= interval(bars[0], "x", "width")[0]
        assert interval(bars[-1], "x", "width")[1] <= freed + 1e-3


def test_the_graph_has_the_ends_and_the_layers_that_cost_something(residual):
    _, _, root = residual
    assert texts(root, ".//g[@class='end']") == ["x", "y"]
    titles = texts(root, ".//text[@class='title']")
    assert (titles.count("Conv2D"), titles.count("Softmax")) == (2, 1)
    assert not any(title.startswith("Depth") for title in titles)


def test_each_pass_that_changed_something_has_its_diff(residual):
    _, records, root = residual
    entries = {entry[0][0].text: entry[1] for entry in root.iter("details")}
    assert list(entries) == [record.name for record in records if record.changed]
    assert any("Conv" in line for line in texts(entries["decompose-conv3d"], ".//del"))
    assert any("npu.Conv2D" in line for line in texts(entries["decompose-conv3d"], ".//ins"))


def test_unproven_modes_come_first():
    program, _ = compiled(RESIDUAL.replace("Softmax(sum)", "Softmax(sum, axis=1)"), cores=3)
    root = parsed(render(program))
    unproven = program.summary()["unproven_modes"]
    modes = texts(root, ".//*[@id='modes']//tbody/tr/td[1]")
    assert set(modes[: len(unproven)]) == set(unproven) and 0 < len(unproven) < len(modes)
    assert modes != sorted(modes)


def test_accuracy_is_in_percent(residual):
    assert texts(residual[2], ".//*[@id='accuracy']//td") == [
        *("wide", "Conv3D", "3.00%", "1.23%", "50.00%", "0.00%"),
        *("sum", "Add", "0.40%", "20.00%", "overflow", "0.10%"),
    ]


def test_a_loaded_program_has_a_page_without_graph_and_passes(residual, tmp_path):
    residual[0].save(tmp_path / "a.npu")
    root = parsed(render(irc.Program.load(tmp_path / "a.npu")))
    assert texts(root, ".//h2") == ["Time", "Timeline", "Layers", "Decisions", "Modes"]


@pytest.mark.parametrize(
    "source",
    [
        "graph g(x: float16[4]) { return x }",
        "graph g(x: float16[0, 4]) { y = Relu(x) return y }",
        "graph g() { y = Const(seed=1) : float16[4] return y }",
        "graph g(x: float32[2, 4], unused: int8[1]) { y = Softmax(x) return y, x }",
    ],
)
def test_programs_without_tasks(source):
    assert "This program gives the NPU no task." in texts(parsed(render(*compiled(source))), ".//p")


@pytest.mark.parametrize("options", [{"target": "rocket", "cores": 3}, {"address_window": 3 << 19}])
def test_other_targets_and_a_paged_program(options):
    program, records = compiled(RESIDUAL, **options)
    lanes = tracks(parsed(render(program, records)))
    assert sum(len(lanes[f"Core {core}"]) for core in range(program.cores)) == len(program.tasks)


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_names_stay_text(name):
    page = render(*compiled(awkward_graph(name)))
    assert page.count("<script") == page.count("</script") == 1
    assert texts(parsed(page), ".//h1") == [AWKWARD_NAMES[name]]


@pytest.mark.parametrize("length", [130, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_long_chain_gives_a_small_page_that_says_what_it_leaves_out(length, monkeypatch):
    listed = min(length - 30, 1000)
    if listed < 1000:
        monkeypatch.setattr("irc.report.html.estimated.MAX_LISTED_LAYERS", listed)
        monkeypatch.setattr("irc.report.html.graph.MAX_CARDS", 60)
    page = render(*compiled(chain(length)))
    notes = " ".join(texts(parsed(page), ".//*[@class='note']"))
    assert len(page.encode()) < 2 << 20
    assert f"the slowest {listed:,} of {length:,} layers" in notes
    assert "each box holds" in notes


@pytest.mark.parametrize("tasks", [5000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_many_tasks_share_bars(tasks):
    program, _ = compiled(chain(1))
    batch = Batch(tuple(replace(program.tasks[-1], core=index % 3) for index in range(tasks)))
    page = render(replace(program, cores=3, steps=(batch,)))
    assert len(page.encode()) < 1 << 20
    bars = tracks(parsed(page))["Core 0"]
    counts = [bar.get("data-tip").split()[0] for bar in bars]
    assert sum(1 if count == "Task" else int(count) for count in counts) == -(-tasks // 3)


def test_a_host_operator_shows_however_short_it_is():
    root = parsed(render(*compiled("graph g(x: float32[2]) { y = Softmax(x) return y }")))
    assert texts(root, ".//g[@class='host']/text[@class='title']") == ["Softmax"]
    assert root.findall(".//tr[@class='free']") == []
