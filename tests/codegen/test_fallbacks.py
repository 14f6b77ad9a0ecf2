"""Whatever compiles also saves, loads and runs: late refusals fall back, and faults are caught."""

from dataclasses import replace

import numpy as np
import pytest

import irc
from irc.codegen import assemble, lower
from irc.codegen.routes import Declined
from irc.compiler import compile_with
from irc.data.arrays import random_inputs
from irc.npu.pipeline import Combine, Operation
from irc.npu.tasks import Port
from irc.options import Options
from tests.compiling import matching_program, relative_error
from tests.refusals import rules
from tests.stepping.test_states import BUFFERED, CONV_LSTM, GRU, assert_follows_the_loop, states_of

UNIT = 'strides=[1, 1, 1, 1, 1], data_format="NCDHW"'
TWO_LAYERS = f"""graph g(x: float32[1, 32, 3, 4, 4] NCDHW) {{
    w = Const(seed=1) : float32[32, 32, 3, 3, 3] NCDHW
    a = Conv3D(x, w, pads=[1], {UNIT})
    b = Conv3D(a, w, pads=[1], {UNIT})
    y = Concat(a, b, axis=1)
    return y
}}"""


def test_a_view_that_lies_in_its_concat_already_is_not_copied_onto_itself():
    inputs = "x: float32[2, 16, 40, 3, 1] NCDHW, z: float32[2, 5, 40, 3, 1] NCDHW"
    matching_program(f"""graph g({inputs}) {{
        w = Const(seed=1) : float32[5, 16, 1, 1, 1] NCDHW
        c = Conv3D(x, w, pads=[0], {UNIT})
        y = Concat(c, z, axis=1)
        return y
    }}""")


def test_an_output_of_six_axes_is_unpacked():
    matching_program(f"""graph g(x: float32[1, 16, 4, 6, 6] NCDHW) {{
        w = Const(seed=1) : float32[16, 16, 1, 1, 1] NCDHW
        c = Conv3D(x, w, pads=[0], {UNIT})
        y = Reshape(c, shape=[1, 16, 4, 1, 6, 6])
        return y
    }}""")


def test_a_proven_route_for_dense_frames_is_given_them_through_a_window():
    source = f"""graph g(x: float32[1, 32, 2, 4, 4] NCDHW) {{
        v = Const(seed=1) : float32[32, 32, 1, 1, 1] NCDHW
        w = Const(seed=2) : float32[32, 1, 1, 1, 1] NCDHW
        c = Conv3D(x, v, pads=[0], {UNIT})
        y = Conv3DTranspose(c, w, strides=[1, 1, 2, 2, 2], pads=[0])
        return y
    }}"""
    summary = matching_program(source, proven_only=True).summary()
    assert (summary["unproven_modes"], summary["host_ops"]) == ({}, [])


@pytest.mark.parametrize("origin", ["a", "b"])
def test_a_convolution_that_is_declined_late_runs_on_the_host(origin, monkeypatch):
    def lowered(ctx, node, real=lower.lowered):
        if node.origin == origin and node.op.name == "npu.Conv2D":
            raise Declined("the test declines it")
        return real(ctx, node)

    monkeypatch.setattr(lower, "lowered", lowered)
    program = matching_program(TWO_LAYERS)
    assert program.tasks
    assert "the test declines it" in [step["reason"] for step in program.summary()["host_steps"]]


def test_a_view_that_the_board_cannot_copy_out_is_made_on_the_host():
    graph = irc.parse("""graph g(x: float32[3, 6, 64], q: float32[3, 1, 6, 16]) {
        w = Const(seed=1) : float32[64, 16]
        p = MatMul(x, w)
        r = Reshape(p, shape=[3, 6, 1, 16])
        k = Transpose(r, perm=[0, 2, 3, 1])
        y = MatMul(q, k)
        return y
    }""")
    program = compile_with(graph, Options(board_modes={"memory-float16": False}))
    inputs = random_inputs(graph.inputs)
    with irc.Session(program) as session:
        assert relative_error(session.run(inputs)["y"], irc.evaluate(graph, inputs)["y"]) < 3e-3


@pytest.mark.parametrize("source", [CONV_LSTM, GRU, BUFFERED], ids=["lstm", "gru", "buffer"])
def test_states_run_on_a_board_that_cannot_copy_float16(source):
    graph = irc.parse(source)
    options = Options(states=states_of(graph), board_modes={"memory-float16": False})
    assert_follows_the_loop(graph, compile_with(graph, options), 4, 5e-3)


@pytest.mark.parametrize("again", ["float16", pytest.param("tf32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("source", [CONV_LSTM, BUFFERED], ids=["lstm", "buffer"])
def test_the_dump_of_a_tf32_state_compiles_again(source, again, tmp_path):
    graph = irc.parse(source)
    irc.compile(graph, "tf32", states=states_of(graph), dump_dir=tmp_path, dump_changed=True)
    dumps = sorted(tmp_path.glob("*.ir"))
    for dump in (*tmp_path.glob("*carry-states.ir"), dumps[-1]):
        irc.compile(irc.load(dump), again).save(tmp_path / "again.npu")
        assert_follows_the_loop(graph, irc.Program.load(tmp_path / "again.npu"), 3, 2e-2)


@pytest.mark.filterwarnings("ignore::irc.IrcWarning")
def test_int8_steps_after_a_pad_of_minus_infinity():
    graph = irc.parse(f"""graph g(x: float32[1, 16, 6, 6, 6] NCDHW) {{
        w = Const(seed=1) : float32[16, 16, 3, 3, 3] NCDHW
        c = Conv3D(x, w, pads=[1], {UNIT})
        p = Pad(c, pads=[0, 0, 0, 0, 1, 1, 0, 0, 0, 0], value=-inf)
        y = MaxPool3D(p, ksize=[1, 1, 3, 1, 1], strides=[1, 1, 1, 1, 1], padding="VALID")
        return y
    }}""")
    inputs = random_inputs(graph.inputs)
    with irc.Session(irc.compile(graph, "int8", calibration=[inputs], step=1)) as session:
        feed = session.feed()
        y = np.concatenate([feed.push(inputs)["y"], feed.finish()["y"]], 2)
    assert relative_error(y, irc.evaluate(graph, inputs)["y"]) < 0.05


def writing_its_input(task):
    return task._replace(refs=task.refs | {Port.OUTPUT: task.refs[Port.INPUT]})


def reusing_nothing(task):
    return task._replace(spec=task.spec._replace(reuse=Port.WEIGHTS))


def adding_one_pixel(task):
    pipeline = task.spec.pipeline._replace(ew=Combine(Operation.ADD, task.spec.input))
    refs = task.refs | {Port.OPERAND: task.refs[Port.INPUT]}
    return task._replace(spec=task.spec._replace(pipeline=pipeline), refs=refs)


@pytest.mark.parametrize(
    ("spoil", "rule"),
    [
        (writing_its_input, "output-overlap"),
        (reusing_nothing, "reuse-not-resident"),
        (adding_one_pixel, "one-pixel-operand"),
    ],
)
def test_the_compiler_refuses_its_own_task_that_breaks_a_strict_rule(spoil, rule, monkeypatch):
    def choose(*arguments, real=lower.choose):
        choice = real(*arguments)
        return choice._replace(phases=[[[*map(spoil, c)] for c in p] for p in choice.phases])

    monkeypatch.setattr(lower, "choose", choose)
    monkeypatch.setattr(assemble, "prove_dataflow", lambda *_: None)
    graph = irc.parse("""graph g(x: float16[1, 32]) {
        w = Const(seed=1) : float16[32, 32]
        y = MatMul(x, w)
        return y
    }""")
    assert rules(irc.compile, graph) == [rule]


def test_the_compiler_refuses_its_own_program_that_would_not_load(monkeypatch):
    monkeypatch.setattr(
        assemble, "folded", lambda program: replace(program, steps=program.steps[:-1])
    )
    with pytest.raises(irc.IrcError, match=r"invalid-program.*fault of the compiler"):
        irc.compile(irc.parse(TWO_LAYERS))


def test_a_route_whose_task_breaks_a_strict_rule_is_declined(monkeypatch):
    monkeypatch.setattr("irc.codegen.tiles.MIN_OPERAND_PIXELS", 0)
    program = matching_program("""graph g(x: float16[1, 32]) {
        w = Const(seed=1) : float16[32, 32]
        p = MatMul(x, w)
        y = Add(p, x)
        return y
    }""")
    assert any("one-pixel-operand" in layer.reason for layer in program.layers)


def test_a_step_keeps_the_format_that_only_its_border_had():
    graph = irc.parse("""graph g(x: float32[1, 16, 6, 4]) {
        later = Slice(x, starts=[1], ends=[2147483647], axes=[2])
        border = Const(value=0.0) : float32[1, 16, 1, 4] NCHW
        shifted = Concat(later, border, axis=2)
        mean = ReduceMean(shifted, axes=[2, 3], keep_dims=true)
        w = Const(seed=1) : float32[16, 16, 1, 1] NCHW
        gate = Conv2D(mean, w, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW")
        y = Add(shifted, gate)
        return y
    }""")
    inputs = random_inputs(graph.inputs)
    with irc.Session(irc.compile(graph, step=1, time_axis=2, sliding=True)) as session:
        feed = session.feed()
        y = np.concatenate([feed.push(inputs)["y"], feed.finish()["y"]], 2)
    # The last frame's sliding mean is that of the whole clip.
    expected = irc.evaluate(graph, inputs)["y"]
    assert y.shape == expected.shape and np.abs(y[:, :, -1] - expected[:, :, -1]).max() < 3e-3
