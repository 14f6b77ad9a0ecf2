"""How the compiler's time and memory grow with the length of a graph and the depth of a volume."""

import tracemalloc
from typing import NamedTuple

import irc
from benchmarks.models import best_cpu_seconds, in_new_process


class Cost(NamedTuple):
    check_seconds: float
    compile_seconds: float
    peak_bytes: int
    weight_bytes: int


def chain(length: int) -> str:
    steps = (
        'Conv2D({}, w, strides=[1, 1, 1, 1], pads=[1], data_format="NCHW")',
        "Relu({})",
        "Add({}, h0)",
        "Sigmoid({})",
    )
    body = "\n".join(f"h{n + 1} = {steps[n % 4].format(f'h{n}')}" for n in range(length))
    return f"""graph chain(h0: float16[1, 16, 8, 8] NCHW) {{
      w = Const(seed=1) : float16[16, 16, 3, 3] NCHW
      {body}
      return h{length}
    }}"""


def layer_3x3x3(depth: int) -> str:
    return f"""graph layer(x: float32[1, 64, {depth}, 56, 56] NCDHW) {{
      w = Const(seed=1) : float32[64, 64, 3, 3, 3] NCDHW
      b = Const(seed=2) : float32[64]
      y = Conv3D(x, w, b, strides=[1, 1, 1, 1, 1], pads=[1], data_format="NCDHW")
      return y
    }}"""


def cost(source: str, traced: bool = False) -> Cost:
    """Warm, so that what a process pays only once does not flatter the ratio of two sizes."""
    return in_new_process(_cost, source, traced)


def _cost(source: str, traced: bool) -> Cost:
    graph = irc.parse(source)
    checking = best_cpu_seconds(lambda: irc.parse(source), 2)
    compiling = best_cpu_seconds(lambda: irc.compile(graph), 5 if traced else 2)
    if not traced:
        return Cost(checking, compiling, 0, 0)
    tracemalloc.start()
    program = irc.compile(graph)
    peak = tracemalloc.get_traced_memory()[1]
    return Cost(checking, compiling, peak, program.summary()["weight_bytes"])
