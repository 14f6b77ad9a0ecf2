"""The compiler avoids what boards were seen to get wrong, and allows for how they round."""

import numpy as np
import pytest

import irc
from irc.data.arrays import random_inputs
from irc.npu.cubes import Grid
from irc.npu.decode import decode
from irc.npu.pipeline import Combine, Operation, Pipeline
from irc.npu.split_task import Along, cuts
from irc.npu.tasks import ConvSpec, WindowSpec
from irc.npu.weights import compensated_for_tf32
from irc.tensor import DType
from tests.compiling import matching_program, relative_error, run

SAME = 'strides=[1, 1, 1, 1], padding="SAME", data_format="NCHW"'


def bodies(program):
    return [decode(task.words).body for task in program.tasks]


def operand_pixels(program):
    """The output pixels of each convolution that takes a tensor operand."""
    return [b.dpu.output.area for b in bodies(program) if b.conv and b.dpu.ew.operand]


def residual_layer(shape, kernel=1):
    channels = shape[1]
    return irc.parse(f"""graph g(x: float32{list(shape)} NCHW, r: float32{list(shape)} NCHW) {{
        w = Const(seed=1) : float32[{channels}, {channels}, {kernel}, {kernel}] NCHW
        b = Const(seed=2) : float32[{channels}]
        c = Conv2D(x, w, b, {SAME})
        s = Add(c, r)
        y = Relu(s)
        return y
    }}""")


@pytest.mark.parametrize("shape", [(1, 256, 1, 1), (3, 64, 1, 1), (1, 64, 1, 2)])
def test_a_convolution_of_a_few_pixels_adds_its_residual_in_a_second_task(shape):
    program = matching_program(residual_layer(shape))
    assert program.tasks and not operand_pixels(program)


def test_partial_sums_of_one_pixel_are_added_in_tasks_of_their_own():
    program = matching_program("""graph g(x: float16[1, 40000]) {
        w = Const(seed=1) : float16[40000, 32]
        y = MatMul(x, w)
        return y
    }""")
    assert sum(bool(b.conv) for b in bodies(program)) > 1 and not operand_pixels(program)


def test_an_int8_product_of_one_row_leaves_its_residual_to_a_second_task():
    graph = residual_layer((1, 256, 1, 1))
    samples = [random_inputs(graph.inputs, 1)]
    program = matching_program(graph, 0.05, precision="int8", calibration=samples)
    assert not operand_pixels(program)
    assert any(b.dpu.source and b.dpu.ew.operand for b in bodies(program))


@pytest.mark.parametrize(("width", "allowed"), [(1, [4]), (2, [2, 4, 6]), (4, [*range(1, 9)])])
def test_a_task_with_a_residual_is_cut_into_pieces_of_four_pixels_or_more(width, allowed):
    grid, window = Grid.dense(DType.FLOAT16, 4, 9, width), WindowSpec()
    adding = Pipeline(ew=Combine(Operation.ADD, grid))
    assert list(cuts(ConvSpec(grid, grid, window, window, 1, adding), Along.ROWS)) == allowed


@pytest.mark.parametrize(
    "statements",
    [
        "y = npu.ExpTable(x, low=-30.3, high=1.7)",
        "y = npu.PowerTable(x, low=0.25, high=4, exponent=-0.5)",
        f"""w = Const(seed=1) : float16[32, 32, 1, 1] NCHW
            k = Const(value=0.7) : float16[]
            a = Conv2D(x, w, {SAME}) c = Mul(a, k) s = Add(c, k) y = Sigmoid(s)""",
        """m = Const(seed=1) : float16[32, 1, 1]
           k = Const(seed=2) : float16[32, 1, 1]
           a = Mul(x, m) s = Add(a, k) y = Sigmoid(s)""",
    ],
    ids=["exp", "power", "number", "table"],
)
def test_bn_adds_nothing_before_the_lut(statements):
    program = matching_program(
        f"graph g(x: float16[1, 32, 32, 32] NCHW) {{ {statements} return y }}"
    )
    addends = [b.dpu.bn.alu.bits for b in bodies(program) if b.dpu.ew.lut]
    assert addends and set(addends) == {(0,)}


def test_proven_only_keeps_an_exponential_on_the_npu_with_a_table_that_is_not_moved():
    source = "graph g(x: float16[1, 32, 16, 16]) { y = npu.ExpTable(x, low=-15, high=1) return y }"
    for proven_only in (False, True):
        program = matching_program(source, proven_only=proven_only)
        middles = {b.dpu.ew.lut.middle for b in bodies(program) if b.dpu and b.dpu.ew.lut}
        assert middles and (middles == {0}) == proven_only


def test_twenty_tf32_layers_do_not_shrink_their_values():
    layers = "".join(
        f"""w{i} = Const(seed={i}) : float32[32, 32, 3, 3] NCHW
            c{i} = Conv2D(v{i}, w{i}, {SAME}) v{i + 1} = Relu(c{i})
        """
        for i in range(20)
    )
    graph = irc.parse(f"graph g(v0: float32[1, 32, 8, 8] NCHW) {{ {layers} return v20 }}")
    inputs = random_inputs(graph.inputs)
    got, expected = run(graph, inputs, precision="tf32")[1], irc.evaluate(graph, inputs)
    assert relative_error(got["v20"], expected["v20"]) < 0.003
    assert abs(np.linalg.norm(got["v20"]) / np.linalg.norm(expected["v20"]) - 1) < 0.0015


def test_tf32_weights_that_are_short_or_not_finite_are_stored_as_they_are():
    kept = np.float32([0, 1, -3, 31, 0.75, np.inf, -np.inf, np.nan, np.finfo("f").max])
    np.testing.assert_array_equal(compensated_for_tf32(kept), kept)
    assert compensated_for_tf32(np.float32([0.1, -0.1])).tolist() == [1639 / 2**14, -1639 / 2**14]
