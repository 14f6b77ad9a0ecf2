"""The proof finds faults seeded in the scheduler, the allocator and finished programs."""

import random
from dataclasses import replace

import pytest

import irc
from irc.codegen import allocate, schedule
from irc.program.dataflow import _Labels, _Use, prove_dataflow
from irc.program.steps import Batch
from irc.testing import refused

CONV = 'strides=[1, 1, 1, 1, 1], padding="SAME", data_format="NCDHW"'
GRAPH = irc.parse(f"""graph g(x: float16[1, 32, 6, 20, 20] NCDHW) {{
  w = Const(seed=1) : float16[32, 32, 3, 3, 3] NCDHW
  a = Conv3D(x, w, {CONV})
  b = Conv3D(a, w, {CONV})
  c = Conv3D(b, w, {CONV})
  d = Conv3D(c, w, {CONV})
  y = Mul(a, d)
  return y
}}""")


def test_a_missing_barrier_is_a_race(monkeypatch):
    monkeypatch.setattr(schedule._Touched, "meets", lambda self, task: False)
    with refused("core-race"):
        irc.compile(GRAPH, cores=3)


def test_each_barrier_of_a_program_is_needed():
    program = irc.compile(GRAPH, cores=3)
    steps = program.steps
    barriers = [n for n in range(len(steps) - 1) if {*map(type, steps[n : n + 2])} == {Batch}]
    assert len(barriers) >= 3
    for n in barriers:
        joined = Batch(steps[n].tasks + steps[n + 1].tasks)
        with refused("core-race"):
            prove_dataflow(replace(program, steps=(*steps[:n], joined, *steps[n + 2 :])))


@pytest.mark.parametrize("window", [1 << 30, 1 << 18])
def test_a_buffer_freed_before_its_last_read_is_found(monkeypatch, window):
    share = allocate._assign_offsets

    def forgetful(lives, cores):
        for life in lives:
            life.last = min(life.last, life.first + 1)
        share(lives, cores)

    monkeypatch.setattr(allocate, "_assign_offsets", forgetful)
    with refused("live-overlap"):
        irc.compile(GRAPH, address_window=window)


def test_a_missing_task_leaves_bytes_unwritten():
    program = irc.compile(GRAPH)
    steps = [Batch(step.tasks[1:]) if isinstance(step, Batch) else step for step in program.steps]
    with refused("unwritten"):
        prove_dataflow(replace(program, steps=tuple(steps)))


@pytest.mark.parametrize("many_runs", [1, 100])
def test_labels_agree_with_a_list_of_bytes(many_runs, monkeypatch):
    monkeypatch.setattr("irc.program.dataflow._MANY_RUNS", many_runs)
    rng, labels, plain = random.Random(0), _Labels(), [None] * 80
    for _ in range(1500):
        base, run, label = rng.randrange(50), rng.randint(1, 8), rng.choice([None, 0, 1, 1, 1])
        starts = sorted(rng.sample(range(20), rng.randrange(4)))
        labels.mark(_Use(0, base, starts, run, True), label)
        for start in starts:
            plain[base + start : base + start + run] = [label] * run
        low = rng.randrange(70)
        high = low + rng.randint(1, 10)
        found = [label for a, b, label in labels.stretches(low, high) for _ in range(a, b)]
        assert found == plain[low:high]


def test_interleaved_writes_are_painted_as_one_run(monkeypatch):
    labels, painted = _Labels(), []
    monkeypatch.setattr(labels._painted, "paint", lambda *run: painted.append(run))
    for lane in (0, 32, 16, 48):
        labels.mark(_Use(0, lane, range(0, 6400, 64), 16, True), "a")
    labels.stretches(0, 1)
    assert painted == [(0, 6400, "a")]
