"""The order that passes declare, and the conditions of their stages."""

from dataclasses import replace

import irc
from irc.compiler import pass_context
from irc.ir.graph import Graph
from irc.options import Options
from irc.passes.manager import passes_of, run_passes, select
from irc.passes.pipeline import PIPELINE
from irc.passes.rewrite import Pass, Stage

FIRST = Pass("first", "", lambda graph, _: graph)
SECOND = replace(FIRST, name="second", requires=(FIRST,))
THIRD = replace(FIRST, name="third", requires=(SECOND,))
LAST = replace(FIRST, name="last", after=("third",))


def test_the_pipeline_meets_what_its_passes_declare():
    done = set()
    for step in passes_of(PIPELINE):
        assert {*(required.name for required in step.requires), *step.after} <= done, step.name
        done.add(step.name)


def test_selecting_adds_what_is_required_once_and_nothing_weaker():
    stage = Stage("all", lambda *_: True, [FIRST, SECOND, THIRD, LAST])
    chosen = select(["last", "third", "second"], [stage])
    assert passes_of(chosen) == [LAST, FIRST, SECOND, THIRD, SECOND]


def test_a_selected_pass_keeps_the_condition_of_its_stage():
    graph = irc.parse("graph g(x: float32[-1, 4]) { y = Relu(x) return y }")
    records = run_passes(graph, select(["place"], PIPELINE), pass_context(Options()))
    assert [record.changed for record in records] == [False]


def test_passes_that_change_nothing_copy_nothing(monkeypatch):
    graph = irc.parse("graph g(x: float32[1, 8]) { a = Mul(x, x) y = Add(a, x) return y }")
    monkeypatch.setattr(Graph, "append", None)
    stages = [stage for stage in PIPELINE if stage.name in ("resolve", "recognize", "simplify")]
    assert not any(r.changed for r in run_passes(graph, stages, pass_context(Options())))
