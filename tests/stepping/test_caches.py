"""States that are written at a run-time position, against onnxruntime fed its own outputs."""

from dataclasses import replace

import numpy as np
import pytest

import irc
from irc.data.arrays import relative_error
from irc.frontend.onnx import from_model
from irc.program.checks import check
from irc.program.dataflow import prove_dataflow
from irc.program.steps import Batch, Compute, Relocation
from irc.testing import refused
from tests.frontend.onnx.models import (
    model_of,
    needs_new_onnxruntime,
    node,
    onnxruntime_results,
    random,
)
from tests.refusals import refusal

HEADS, LENGTH, SIZE = 2, 96, 32
STATES = {"k": "k_next", "v": "v_next"}


def by_elements(old, new, result):
    return [
        node("Expand", ["at", "row_shape"], [f"{old}_at"]),
        node("ScatterElements", [old, f"{old}_at", new], [result], axis=2),
    ]


def by_index_copy(old, new, result):
    """As PyTorch exports it."""
    return [
        node("Unsqueeze", ["at", "one"], [f"{old}_at"]),
        *(node("Transpose", [x], [f"{x}_t"], perm=[2, 0, 1, 3]) for x in (old, new)),
        node("ScatterND", [f"{old}_t", f"{old}_at", f"{new}_t"], [f"{result}_t"]),
        node("Transpose", [f"{result}_t"], [result], perm=[1, 2, 0, 3]),
    ]


def by_tensor_scatter(old, new, result):
    return [node("TensorScatter", [old, new, "at"], [result])]


def by_where(old, new, result):
    return [
        node("Equal", ["places", "at"], [f"{old}_is"]),
        node("Unsqueeze", [f"{old}_is", "one"], [f"{old}_at"]),
        node("Where", [f"{old}_at", new, old], [result]),
    ]


WRITES = [
    by_elements,
    by_index_copy,
    by_where,
    pytest.param(by_tensor_scatter, marks=needs_new_onnxruntime),
]


def decoder(write, group=1):
    """One masked attention over a cache. Each head of the cache serves `group` heads of queries."""
    width, nodes = HEADS * SIZE, []
    constants = {
        "row_shape": np.int64([1, HEADS, 1, SIZE]),
        "q_shape": np.int64([1, HEADS * group, 1, SIZE]),
        "copies": np.int64([1, HEADS, group, LENGTH, SIZE]),
        "all_heads": np.int64([1, HEADS * group, LENGTH, SIZE]),
        "one": np.int64([1]),
        "two": np.int64([2]),
        "places": np.arange(LENGTH),
        "scale": np.float32(SIZE**-0.5),
        "lowest": np.finfo(np.float32).min,
        "zero": np.float32(0),
        "wq": random(width, width * group) / 8,
        "wk": random(width, width).T / 8,
        "wv": random(width, width)[::-1] / 8,
    }
    for x in "qkv":
        nodes.append(node("MatMul", ["x", f"w{x}"], [f"{x}_flat"]))
        shape = "q_shape" if x == "q" else "row_shape"
        nodes.append(node("Reshape", [f"{x}_flat", shape], [f"{x}_new"]))
    for x in "kv":
        nodes += write(x, f"{x}_new", f"{x}_next")
        nodes.append(node("Unsqueeze", [f"{x}_next", "two"], [f"{x}_apart"]))
        nodes.append(node("Expand", [f"{x}_apart", "copies"], [f"{x}_copies"]))
        nodes.append(node("Reshape", [f"{x}_copies", "all_heads"], [f"{x}_all"]))
    nodes += [
        node("Transpose", ["k_all"], ["keys"], perm=[0, 1, 3, 2]),
        node("Mul", ["keys", "scale"], ["scaled"]),
        node("MatMul", ["q_new", "scaled"], ["scores"]),
        node("Greater", ["places", "at"], ["is_later"]),
        node("Where", ["is_later", "lowest", "zero"], ["mask"]),
        node("Add", ["scores", "mask"], ["masked"]),
        node("Softmax", ["masked"], ["p"]),
        node("MatMul", ["p", "v_all"], ["y"]),
    ]
    return model_of(nodes, push(0) | empty(), constants, ["y", *STATES.values()], opset=24)


def empty():
    return {name: np.zeros((1, HEADS, LENGTH, SIZE), np.float32) for name in STATES}


def push(at):
    x = np.random.default_rng(abs(at)).standard_normal((1, HEADS * SIZE), np.float32)
    return {"x": x, "at": np.int64([at])}


def updates(program):
    return [step for step in program.steps if isinstance(step, Compute) and step.address]


def assert_follows_onnxruntime(model, feed, states, positions):
    for at in positions:
        expected = onnxruntime_results(model, push(at) | states)
        states = {name: expected[output] for name, output in STATES.items()}
        assert relative_error(feed.push(push(at))["y"], expected["y"]) < 5e-3
    assert all(relative_error(x, states[name]) < 2e-3 for name, x in feed.state().items())
    return states


@pytest.fixture(scope="module")
def program():
    return irc.compile(from_model(decoder(by_index_copy)), states=STATES)


@pytest.mark.parametrize("write", WRITES)
def test_a_cache_is_updated_in_place_and_a_stray_position_changes_nothing(write, tmp_path):
    model = decoder(write)
    irc.compile(from_model(model), states=STATES).save(tmp_path / "decoder.npu")
    program = irc.Program.load(tmp_path / "decoder.npu")
    assert len(updates(program)) == 2 and not program.rings
    assert not {"IndexPut", "npu.MatMul"} & set(program.summary()["host_ops"])
    strays = [LENGTH, -LENGTH - 1, 1 << 40] + [-1] * (write in (by_where, by_tensor_scatter))
    with irc.Session(program) as session:
        feed = session.feed()
        states = assert_follows_onnxruntime(model, feed, empty(), [0, 1, 17])
        for at in strays:
            (found,) = refusal(feed.push, push(at))
            assert found.rule == "gather-index" and f"a cache of {LENGTH}" in found.message
        assert_follows_onnxruntime(model, feed, states, [1, LENGTH - 1])
        feed.reset()
        assert not any(x.any() for x in feed.state().values())


def test_grouped_queries_on_either_driver_from_a_given_cache(board):
    model, first = decoder(by_elements, group=2), {k: random(*x.shape) for k, x in empty().items()}
    program = irc.compile(from_model(model), states=STATES, target=board.name, cores=3)
    with irc.Session(program, board.name) as session:
        assert_follows_onnxruntime(model, session.feed(state=first), first, [40, 41])


def test_in_float32_the_host_keeps_the_cache():
    model, first = decoder(by_where), {name: random(*x.shape) for name, x in empty().items()}
    program = irc.compile(from_model(model), states=STATES, precision="tf32")
    with irc.Session(program) as session:
        assert_follows_onnxruntime(model, session.feed(state=first), first, [40, 3])


def test_a_state_that_is_also_read_before_its_write_is_no_cache():
    graph = irc.parse("""graph g(x: float32[1, 4], at: int64[1], k: float32[3, 4]) {
      k_next = IndexPut(k, x, at)
      y = Sub(k_next, k)
      return y, k_next
    }""")
    with irc.Session(irc.compile(graph, states={"k": "k_next"})) as session:
        feed = session.feed()
        results = [feed.push({"x": np.full((1, 4), x, np.float32), "at": [1]}) for x in (2, 5)]
    assert results[1]["y"][:, 0].tolist() == [0, 3, 0]


def test_the_proof_finds_a_read_before_the_update(program):
    late = updates(program)[0]
    steps = (*(step for step in program.steps if step is not late), late)
    with refused("unwritten"):
        prove_dataflow(replace(program, steps=steps))


def test_the_proof_finds_a_task_that_writes_to_a_cache(program):
    at, batch = next((at, s) for at, s in enumerate(program.steps) if isinstance(s, Batch))
    task, region = batch.tasks[0], updates(program)[0].address.region
    kinds = [(word, old, program.regions[old].kind) for word, old in task.relocations]
    moved = [
        Relocation(w, old if kind in ("constants", "inputs") else region) for w, old, kind in kinds
    ]
    batch = Batch((replace(task, relocations=tuple(moved)), *batch.tasks[1:]))
    with refused("state-lost"):
        prove_dataflow(
            replace(program, steps=(*program.steps[:at], batch, *program.steps[at + 1 :]))
        )


@pytest.mark.parametrize("fault", [{"offset": 16}, {"region": 0}])
def test_the_loader_refuses_a_cache_outside_its_region(program, fault):
    first = updates(program)[0]
    moved = replace(first, address=first.address._replace(**fault))
    with refused("invalid-program"):
        check(replace(program, steps=tuple(moved if s is first else s for s in program.steps)))
