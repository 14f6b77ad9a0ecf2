"""Times the host's kernels and transfers. Run it with `python -m benchmarks.host`.

Each case has about a million float32 values. Its time is compared with onnxruntime's on one thread,
and with the cost model's estimate.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # This must be set before numpy is imported.

import numpy as np
import onnx
import onnxruntime

import irc
from benchmarks.models import best_cpu_seconds
from benchmarks.tables import table
from irc import ops
from irc.data.arrays import random_inputs
from irc.ops.base import Op
from irc.program.estimate import step_us
from irc.program.steps import Compute, Pack, Unpack
from irc.runtime import kernels
from irc.runtime.transfers import Transfer
from irc.tensor import DType, Shape, TensorType


class Case(NamedTuple):
    op: Op
    shapes: list[Shape]
    onnx: str
    attributes: dict[str, Any]


_SQUARE, _MAP = (1024, 1024), (1, 64, 128, 128)
CASES = [
    *(Case(ops.Softmax(), [shape], "Softmax", {}) for shape in (_SQUARE, (5350, 196))),
    Case(ops.Softmax(axis=1), [(4, 16, 16384)], "Softmax", {"axis": 1}),
    *(
        Case(ops.LayerNorm(), [shape, shape[1:], shape[1:]], "LayerNormalization", {})
        for shape in (_SQUARE, (10923, 96))
    ),
    Case(ops.InstanceNorm(), [_MAP, (64,), (64,)], "InstanceNormalization", {}),
    Case(ops.Gelu(), [_SQUARE], "Gelu", {}),
    Case(ops.Sigmoid(), [_SQUARE], "Sigmoid", {}),
    Case(ops.Add(), [_SQUARE, _SQUARE], "Add", {}),
    Case(ops.ArgMax(axis=1), [_SQUARE], "ArgMax", {"axis": 1}),
    Case(ops.MatMul(), [_SQUARE, _SQUARE], "MatMul", {}),
]
_STEM = """graph stem(x: float32[1, 3, 640, 640] NCHW) {
  w = Const(seed=1) : float32[16, 3, 3, 3] NCHW
  y = Conv2D(x, w, strides=[1, 1, 2, 2], pads=[1], data_format="NCHW")
  return y
}"""
_LAYER = "graph layer(x: float32[{}] {}) {{ y = MaxPool(x, ksize=[2], strides=[1]) return y }}"


def _milliseconds(*works: Callable[[], object]) -> list[float]:
    """Return the best time of each function. They run in turns, so that load affects all alike."""
    rounds = [[best_cpu_seconds(work, 2) for work in works] for _ in range(30)]
    return [min(seconds) * 1e3 for seconds in zip(*rounds, strict=True)]


def _onnxruntime(case: Case, inputs: dict[str, np.ndarray]) -> Callable[[], object]:
    make = onnx.helper
    node = make.make_node(case.onnx, list(inputs), ["y"], **case.attributes)
    given = [make.make_tensor_value_info(name, 1, x.shape) for name, x in inputs.items()]
    graph = make.make_graph([node], "case", given, [make.make_empty_tensor_value_info("y")])
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 20)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, inputs)


def _kernel_row(case: Case) -> list[str]:
    types = {f"x{n}": TensorType(DType.FLOAT32, shape) for n, shape in enumerate(case.shapes)}
    inputs = {name: 8 * array for name, array in random_inputs(types).items()}
    step = Compute("y", case.op, tuple(types), tuple(types.values()), 0)
    ours, theirs = _milliseconds(lambda: kernels.run(step, inputs), _onnxruntime(case, inputs))
    figures = (ours, step_us(step) / 1e3, theirs, ours / theirs)
    return [f"{case.op.name} {list(case.shapes[0])}", *(f"{figure:.1f}" for figure in figures)]


def _transfer_rows(name: str, source: str, **options: Any) -> Iterator[list[str]]:
    program = irc.compile(irc.parse(source), **options)
    (x,) = random_inputs(program.inputs).values()
    for step in program.steps:
        if isinstance(step, Pack) or (isinstance(step, Unpack) and not options):
            label = f"{type(step).__name__}, {name}"
            yield [label, f"{_transfer_ms(step, x):.1f}", f"{step_us(step) / 1e3:.1f}", "", ""]


def _transfer_ms(step: Pack | Unpack, x: np.ndarray) -> float:
    memory = np.full(step.layout.nbytes, 0x3C, np.uint8)
    transfer = Transfer(step)
    if isinstance(step, Pack):
        return _milliseconds(lambda: transfer.pack(x, memory))[0]
    return _milliseconds(lambda: transfer.unpack(memory))[0]


def measure() -> str:
    pixels = {"x": irc.ImageInput((124, 116, 104), (58, 57, 57))}
    rows = [
        *map(_kernel_row, CASES),
        *_transfer_rows("NCHW", _LAYER.format("1, 64, 128, 128", "NCHW")),
        *_transfer_rows("NHWC", _LAYER.format("1, 128, 128, 64", "NHWC")),
        *_transfer_rows("a stem at 640 x 640", _STEM),
        *_transfer_rows("that stem's pixels", _STEM, images=pixels),
    ]
    return table(["Step", "Measured ms", "Estimated ms", "onnxruntime ms", "Ratio"], rows)


if __name__ == "__main__":
    print(measure())
