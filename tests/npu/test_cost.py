import numpy as np
import pytest

import irc
from benchmarks import calibration
from benchmarks.board_times import VALIDATION
from irc.npu.cost import planned_work
from irc.npu.encoder import encode
from irc.npu.measure import work_of
from tests.codegen.test_cores import GRAPHS


def test_the_constants_are_those_of_the_fit():
    assert calibration.in_use() == calibration.fit()


def test_the_model_holds_on_rows_that_it_was_not_fitted_to():
    assert np.median(abs(calibration.errors(VALIDATION, calibration.in_use()))) < 1 / 3


@pytest.mark.parametrize("name", GRAPHS)
def test_the_words_cost_what_their_description_promised(monkeypatch, name):
    specs = []
    monkeypatch.setattr("irc.codegen.assemble.encode", lambda s: specs.append(s) or encode(s))
    program = irc.compile(irc.parse(GRAPHS[name]), cores=3)
    assert [work_of(task.words) for task in program.tasks] == list(map(planned_work, specs))


def test_stock_rocket_is_estimated_at_its_own_clock():
    summary = irc.compile(irc.parse(GRAPHS["conv3d"]), target="rocket").summary()
    assert summary["estimated_us"] > summary["mac_cycles"] / 198
