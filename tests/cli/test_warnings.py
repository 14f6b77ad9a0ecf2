"""Conv3D attributes that the specification allows, but that are probably mistakes."""

import inspect
import warnings

import numpy as np
import pytest

import irc
from tests.commands import command, model

TEXT = """graph g(x: float16[1, 2, 4, 4, %d] NDHWC) {
  w = Const(seed=1) : float16[1, 1, 1, 4, 8] DHWCN
  y = Conv3D(x, w, pads=[0],
             %s)
  return y
}"""
ONES = "strides=[1, 1, 1, 1, 1]"
SLIPS = [
    ("strides-ignored", "strides=[2, 1, 1, 1, 1]", "2 on N"),
    ("strides-ignored", "strides=[1, 1, 1, 2, 2]", "2 on C"),
    ("dilations-ignored", f"dilations=[0, 1, 1, 1, 3], {ONES}", "0 on N and 3 on C"),
    ("groups-inferred", f"groups=1, {ONES}", "write groups=2"),
]


@pytest.mark.parametrize(("rule", "attributes", "says"), SLIPS)
def test_a_slip_is_a_located_warning(tmp_path, rule, attributes, says):
    path = model(tmp_path, TEXT % (8, attributes))
    for arguments in (["check"], ["compile", "-o", tmp_path / "m.npu"], ["run", "--verify"]):
        message, source, caret = command(arguments[0], path, *arguments[1:]).err.splitlines()
        assert message.startswith(f"{path}:4:14: warning[{rule}]: ") and says in message
        assert source[caret.index("^") :].startswith(attributes)
    [row] = command("check", path, "--json").json["warnings"]
    assert (row["rule"], row["line"], row["column"]) == (rule, 4, 14)
    with pytest.warns(irc.IrcWarning, match=rf":4:14: warning\[{rule}\]"):
        irc.load(path)


@pytest.mark.parametrize(
    ("channels", "attributes"),
    [(8, ONES), (8, f"groups=2, {ONES}"), (4, "groups=1, strides=[1, 2, 2, 2, 1]")],
)
def test_what_is_meant_gives_no_warning(channels, attributes):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        irc.compile(irc.parse(TEXT % (channels, attributes)))


def test_groups_are_judged_once_the_channels_are_known():
    with pytest.warns(irc.IrcWarning) as caught:
        graph = irc.parse(TEXT % (-1, "groups=1, strides=[2, 1, 1, 1, 1]"))
        irc.compile(graph, shapes={"x": [1, 2, 4, 4, 8]})
    assert [w.message.args[0].rule for w in caught] == ["strides-ignored", "groups-inferred"]


def test_the_builder_warns_at_the_line_that_adds_the_node():
    b = irc.Builder()
    x = b.input("x", "float16", [1, 8, 2, 4, 4], "NCDHW")
    w = b.const("w", np.ones((8, 4, 1, 1, 1), np.float16), "NCDHW")
    conv = irc.ops.Conv3D(strides=[1, 2, 2, 2, 1], pads=[0], groups=1, data_format="NCDHW")
    with pytest.warns(irc.IrcWarning) as caught:
        _, line = b.add(conv, x, w), inspect.currentframe().f_lineno
    found = [(w.message.args[0].rule, w.filename, w.lineno) for w in caught]
    assert found == [(rule, __file__, line) for rule in ("strides-ignored", "groups-inferred")]
