"""The list of the host's kernels is closed, documented, and charged for its arithmetic."""

import irc
from irc import ops
from irc.ops.base import OPERATORS
from irc.ops.deferred import Deferred
from irc.program.kernels import Kernel, kernel_of, kernel_us
from irc.program.steps import Compute
from irc.tensor import DType, TensorType
from tests.reference_data import ROOT


def test_every_operator_that_can_reach_the_host_has_a_kernel():
    own = [op for op in OPERATORS.values() if op.__module__.startswith("irc.")]
    unlisted = {op for op in own if kernel_of(op) is Kernel.PYTHON and not issubclass(op, Deferred)}
    assert {op.name for op in unlisted} == {"Const", "Data"}


def test_the_page_puts_each_function_under_its_kernel():
    page = (ROOT / "docs/reference/format.md").read_text()
    page = page.split("### Host kernels")[1].split("\n## ")[0]
    rows = [line.split("`")[1::2] for line in page.splitlines() if line.startswith("| `")]
    assert {row[0] for row in rows} == set(Kernel) - {Kernel.PYTHON}
    for kernel, *names in rows:
        assert {kernel_of(OPERATORS[name]) for name in names} == {kernel}


def test_regular_moves_are_one_function():
    graph = irc.parse("""graph g(x: int64[1, 8, 2, 3] NCHW) {
        a = Transpose(x, perm=[3, 1, 2, 0])
        b = Slice(x, starts=[1], ends=[5], axes=[1])
        c = Tile(x, multiples=[1, 2, 1, 1])
        d = DepthToSpace(x, block_size=2)
        return a, b, c, d
    }""")
    steps = irc.compile(graph).steps
    assert {step.op.name for step in steps if isinstance(step, Compute)} == {"npu.Strided"}


def test_arithmetic_costs_more_than_the_same_bytes_moved():
    x = TensorType(DType.FLOAT32, (512, 512))
    by_work = [(ops.Identity(), 1), (ops.Add(), 2), (ops.Exp(), 1), (ops.Softmax(), 1)]
    times = [kernel_us(op, [x] * count, x) for op, count in [*by_work, (ops.MatMul(), 2)]]
    assert times == sorted(set(times))
