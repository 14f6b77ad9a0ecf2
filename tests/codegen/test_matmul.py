import numpy as np
import pytest

import irc
from irc.program.steps import Pack, PackWeights, Unpack
from irc.tensor import DType
from tests.compiling import matching_program, relative_error, run

PRECISIONS = {
    "float16": (None, 1e-3),
    "bfloat16": (None, 2**-8),
    "float32": ("tf32", 1e-3),
    "int8": (None, 0),
}


def product(left, right, dtype="float16", constant=True, **transposes):
    """The program, the NPU's product and numpy's."""
    rng, kind = np.random.default_rng(0), DType(dtype)
    a, b = (kind.narrow(rng.normal(0, 30 if dtype == "int8" else 1, s)) for s in (left, right))
    builder = irc.Builder("g")
    x1 = builder.input("a", dtype, left)
    x2 = builder.const("b", b) if constant else builder.input("b", dtype, right)
    graph = builder.build(builder.add(irc.ops.MatMul(**transposes), x1, x2, name="y"))
    inputs = {"a": a} if constant else {"a": a, "b": b}
    program, outputs = run(graph, inputs, precision=PRECISIONS[dtype][0])
    a, b = (
        (x.mT if transposes.get(name) else x).astype(np.float64)
        for x, name in ((a, "transpose_x1"), (b, "transpose_x2"))
    )
    assert outputs["y"].shape == (a @ b).shape
    assert relative_error(outputs["y"], a @ b) <= PRECISIONS[dtype][1]
    return program


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(
    ("left", "right", "transposes"),
    [
        ([5, 70], [70, 33], {}),
        ([70, 5], [33, 70], {"transpose_x1": True, "transpose_x2": True}),
        ([70], [70, 3], {}),
        ([14, 70], [70], {}),
        ([2, 3, 5, 20], [20, 6], {}),
        ([3, 5, 20], [3, 6, 20], {"transpose_x2": True}),
        ([2, 1, 5, 20], [3, 20, 6], {}),
        ([1500, 8], [8, 9], {}),
        ([2, 17000], [17000, 3], {}),
    ],
)
def test_products_agree_with_numpy(left, right, transposes, constant, dtype):
    program = product(left, right, dtype, constant, **transposes)
    assert program.summary()["host_ops"] == []
    assert program.summary()["mac_cycles"]


def test_matrices_stay_row_major_and_constants_are_packed_ahead():
    program = product([512, 512], [512, 512])
    pack, unpack = (step for step in program.steps if isinstance(step, Pack | Unpack | PackWeights))
    matrix = np.arange(512 * 512).astype(np.int16).view(np.float16)
    for step in (pack, unpack):
        memory = np.empty(step.layout.nbytes, np.uint8)
        step.layout.pack(matrix, memory)
        assert memory.tobytes() == matrix.tobytes()


def test_packing_a_run_time_operand_shows_apart_from_the_compute():
    fixed, given = (product([2, 32], [32, 25600], constant=c).summary() for c in (True, False))
    assert fixed["mac_cycles"] == given["mac_cycles"]
    assert given["estimated_host_us"] > 5 * fixed["estimated_host_us"]
    assert (fixed["weight_bytes"], given["weight_bytes"]) == (32 * 25600 * 2, 0)


def test_floats_fed_to_an_int8_operand_are_refused():
    with (
        irc.Session(product([2, 32], [32, 8], "int8")) as session,
        pytest.raises(irc.IrcError, match="int8"),
    ):
        session.run({"a": np.ones((2, 32), np.float32)})


@pytest.mark.parametrize(
    "flatten",
    ["f = Flatten(r)", "t = Transpose(r, perm=[0, 4, 2, 1, 3])  f = Reshape(t, shape=[2, -1])"],
)
def test_a_flatten_before_a_product_stays_on_the_npu(flatten):
    program = matching_program(f"""graph g(x: float32[2, 5, 2, 3, 4] NCDHW) {{
        w = Const(seed=1) : float32[120, 7]
        r = Relu(x)
        {flatten}
        y = MatMul(f, w)
        return y
    }}""")
    assert program.summary()["host_ops"] == []


@pytest.mark.parametrize("start", ["t = Transpose(r, perm=[0, 2, 3, 1])", "t = Identity(x)"])
def test_a_perceptron_over_the_last_axis_stays_on_the_npu(start):
    program = matching_program(f"""graph g(x: float32[2, 6, 5, 6]) {{
        w1 = Const(seed=1) : float32[6, 20]
        b1 = Const(seed=2) : float32[20]
        w2 = Const(seed=3) : float32[20, 6]
        r = Relu(x)
        {start}
        h = MatMul(t, w1)
        biased = Add(h, b1)
        g = Gelu(biased)
        m = MatMul(g, w2)
        y = Add(m, t)
        return y
    }}""")
    assert program.summary()["host_ops"] == []
