"""Files from the first release, with tasks that boards were later seen to get wrong."""

import numpy as np
import pytest

import irc
from irc.data.arrays import random_inputs
from tests.commands import command
from tests.compiling import relative_error
from tests.program.stored.make import HERE

FILE = HERE / "outdated.npu"
SOURCE = """graph outdated(x: float16[1, 256, 1, 300] NCHW, image: float16[1, 16, 8, 8] NCHW) {
    w = Const(seed=1) : float16[16, 256, 1, 1] NCHW
    y = Conv2D(x, w, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW")
    p = MaxPool(image, ksize=[1, 1, 3, 3], strides=[1, 1, 2, 2], padding="VALID")
    return y, p
}"""


@pytest.fixture
def program():
    with pytest.warns(irc.IrcWarning) as caught:
        loaded = irc.Program.load(FILE)
    wide, unread = (str(warning.message) for warning in caught)
    assert "wide-row: task 0 of 'y'" in wide and "pool-unread-row: task 1 of 'p'" in unread
    return loaded


def test_it_loads_and_simulates(program):
    inputs = random_inputs(program.inputs)
    with irc.Session(program) as session:
        outputs = session.run(inputs)
    for name, expected in irc.evaluate(irc.parse(SOURCE), inputs).items():
        assert relative_error(outputs[name], expected) < 1e-3


def test_it_is_inspected_with_a_warning():
    shown = command("inspect", FILE)
    assert "outdated" in shown.out and shown.err.count("wide-row") == 1


def test_a_board_refuses_it_before_any_job(program, board):
    with pytest.raises(irc.IrcError, match="compile the model again") as refusal:
        irc.Session(program, "auto")
    assert [fault.rule for fault in refusal.value.diagnostics] == ["wide-row", "pool-unread-row"]
    assert not board.jobs


def test_compiled_again_it_runs_on_a_board(rknpu, tmp_path):
    irc.compile(irc.parse(SOURCE)).save(tmp_path / "new.npu")
    with irc.Session(irc.Program.load(tmp_path / "new.npu"), "auto") as session:
        session.run(random_inputs(session.program.inputs))
    assert rknpu.jobs


def test_a_board_refuses_a_stored_one_pixel_operand(board):
    with pytest.warns(irc.IrcWarning, match="one-pixel-operand"):
        stored = irc.Program.load(HERE / "one_pixel_operand.npu")
    with irc.Session(stored) as session:
        session.run(random_inputs(stored.inputs))
    with pytest.raises(irc.IrcError, match="compile the model again"):
        irc.Session(stored, "auto")
    assert not board.jobs


def test_a_stored_addend_before_the_lut_is_only_disputed_and_still_runs_on_a_board(board):
    stored = irc.Program.load(HERE / "lut_addend.npu")
    assert "lut-addend" in stored.summary()["unproven_modes"]
    inputs = random_inputs(stored.inputs)
    with irc.Session(stored, "auto") as session:
        y = session.run(inputs)["y"]
    assert relative_error(y, np.exp(np.minimum(inputs["x"], 2).astype(float) - 2)) < 2e-3
