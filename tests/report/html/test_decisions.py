"""Placement, layouts, precision and state on the page, each with its reason."""

import pytest

import irc
from irc.report.html import decisions, render
from tests.report.html.test_page import parsed, texts

MIXED = """graph mixed(t: float32[1, 200, 64], big: float32[4, 64], n: int32[4], d: int32[4]) {
  m = Const(seed=2) : float32[64, 64]
  p = MatMul(t, m)
  `<i>soft` = Tanh(p)
  best = ArgMax(`<i>soft`, axis=2)
  k = Const(value=1e6) : float32[1]
  huge = Mul(big, k)
  total = Add(n, d)
  return best, huge, total
}"""
VIDEO = """graph video(x: float32[1, 16, 6, 8, 8] NCDHW) {
  w = Const(seed=1) : float32[16, 16, 3, 3, 3] NCDHW
  c = Conv3D(x, w, strides=[1, 1, 1, 1, 1], pads=[1], data_format="NCDHW")
  y = GlobalAveragePool(c)
  return y
}"""

pytestmark = pytest.mark.filterwarnings("ignore::irc.IrcWarning")


@pytest.fixture(scope="module")
def mixed():
    return irc.compile(irc.parse(MIXED), states={"n": "total"})


def topics(program):
    """For each heading, each line's text and the nodes that it names."""
    return {
        topic.findtext("h3"): {
            f"{line[0].text}:{line[0].tail}": texts(line, ".//span") for line in topic.iter("li")
        }
        for topic in parsed(render(program)).findall(".//*[@class='topic']")
    }


def test_each_decision_stands_with_its_reason_and_its_nodes(mixed, tmp_path):
    found = topics(mixed)
    best = next(layer for layer in mixed.layers if layer.operator == "ArgMax")
    assert found["Placement"][f"On the host: {best.reason}"] == ["best"]
    assert any(line.startswith("On the NPU") and "p" in n for line, n in found["Placement"].items())
    assert found["Precision"] == {"Wider than float16: k holds 1e+06, beyond float16": ["huge"]}
    assert any(line.startswith("Axis 2 as the channels: as ") for line in found["Layouts"])
    (state,) = (line for line in found["State"] if line.startswith("n: "))
    assert state.startswith("n: 640 B on the NPU: the model's own state")
    mixed.save(tmp_path / "m.npu")
    assert topics(irc.Program.load(tmp_path / "m.npu")) == found


def test_rings_say_what_they_keep():
    program = irc.compile(irc.parse(VIDEO), step=1, sliding=True)
    head, sliding, *rings = topics(program)["State"]
    assert head.endswith("a run is one step of 1 frame, with a delay of 1 frame")
    assert sliding.startswith("y sees the last 6 frames")
    (ring,) = (line for line in rings if line.startswith("c_frames: "))
    assert "on the NPU: a later layer reads 2 frames from earlier steps" in ring


def test_a_plain_program_has_only_its_placement_and_its_error():
    assert list(topics(irc.compile(irc.parse(VIDEO)))) == ["Placement", "Measured error"]


def test_a_long_list_says_what_it_leaves_out(mixed, monkeypatch):
    whole = len(topics(mixed)["Placement"])
    monkeypatch.setattr(decisions, "MAX_DECISIONS", 2)
    assert len(topics(mixed)["Placement"]) == 2
    assert f"And {whole - 2} more." in render(mixed)


def test_a_name_leads_to_its_row_which_has_the_reason_too(mixed, show):
    tab = show(render(mixed))
    tab.click(".topic:nth-child(3) .name")
    (row,) = tab.texts("#layers tr.selected")
    assert "huge" in row and "precision: k holds 1e+06" in row
    tab.click("#filter")
    tab.type("precision:")
    assert tab.texts("#layers tbody tr:not([hidden]) .name") == ["huge"]
