"""Measures how compile time and memory grow with a graph's length, its depth and the core count."""

import time
import tracemalloc
from typing import NamedTuple

import irc
from benchmarks.models import best_cpu_seconds, in_new_process
from benchmarks.tables import MIB, table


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


def unet(side: int) -> str:
    """Return the text of nnU-Net's two outer levels, which have most of its tasks, without
    norms.
    """

    def layer(n: int, x: str, channels: int, kernels: int, stride: int = 1) -> str:
        geometry = f'strides=[1, 1, {stride}, {stride}, {stride}], pads=[1], data_format="NCDHW"'
        return f"""w{n} = Const(seed={n}) : float16[{kernels}, {channels}, 3, 3, 3] NCDHW
          c{n} = Conv3D({x}, w{n}, {geometry})
          h{n} = LeakyRelu(c{n})"""

    return f"""graph unet(x: float16[1, 1, {side}, {side}, {side}] NCDHW) {{
      {layer(1, "x", 1, 32)}
      {layer(2, "h1", 32, 32)}
      {layer(3, "h2", 32, 64, stride=2)}
      {layer(4, "h3", 64, 64)}
      w = Const(seed=7) : float16[64, 32, 2, 2, 2] NCDHW
      up = Conv3DTranspose(h4, w, strides=[1, 1, 2, 2, 2], pads=[0])
      joined = Concat(up, h2, axis=1)
      {layer(5, "joined", 64, 32)}
      {layer(6, "h5", 32, 32)}
      return h6
    }}"""


def cold_compile(source: str, cores: int) -> tuple[int, float]:
    """Compile `source`, and return its number of tasks and the CPU seconds that compiling took.

    Call this in a new process, so that no layer is cached.
    """
    graph = irc.parse(source)
    irc.compile(irc.parse(chain(4)), cores=cores)  # This warm-up does the imports.
    start, program = time.process_time(), irc.compile(graph, cores=cores)
    return len(program.tasks), time.process_time() - start


def cost(source: str, traced: bool = False) -> Cost:
    """Measure checking and compiling `source` in a new process, after a warm-up.

    Otherwise one-time costs would make the ratio between two sizes look better than it is.
    """
    return in_new_process(_cost, source, traced)


def _cost(source: str, traced: bool) -> Cost:
    graph = irc.parse(source)
    irc.compile(irc.parse(chain(8)))  # The warm-up has every kind of layer that a longer chain has.
    checking = best_cpu_seconds(lambda: irc.parse(source), 1)
    compiling = best_cpu_seconds(lambda: irc.compile(graph), 5 if traced else 1)
    if not traced:
        return Cost(checking, compiling, 0, 0)
    tracemalloc.start()
    program = irc.compile(graph)
    peak = tracemalloc.get_traced_memory()[1]
    return Cost(checking, compiling, peak, program.summary()["weight_bytes"])


def growth() -> str:
    short, long = (cost(chain(length)) for length in (1000, 10_000))
    thin, deep = (cost(layer_3x3x3(depth), traced=True) for depth in (16, 160))
    line, layer = "Chain of 1,000 and 10,000 operators", "3x3x3 layer, 16 and 160 frames"
    rows = [
        (f"{line}: check, s", short.check_seconds, long.check_seconds),
        (f"{line}: compile, s", short.compile_seconds, long.compile_seconds),
        (f"{layer}: compile, ms", thin.compile_seconds * 1e3, deep.compile_seconds * 1e3),
        (f"{layer}: memory, MiB", thin.peak_bytes / MIB, deep.peak_bytes / MIB),
        (f"{layer}: weights, MiB", thin.weight_bytes / MIB, deep.weight_bytes / MIB),
    ]
    return table(
        ("Growth", "Small", "Large", "Ratio"),
        [(what, f"{a:.2f}", f"{b:.2f}", f"{b / a:.1f}") for what, a, b in rows],
    )


def compile_time_by_cores() -> str:
    source = unet(128)
    results = {cores: in_new_process(cold_compile, source, cores) for cores in (1, 3)}
    rows = [
        (f"`--cores {cores}`", tasks, f"{seconds:.1f}", f"{seconds / results[1][1]:.1f}")
        for cores, (tasks, seconds) in results.items()
    ]
    return table(("nnU-Net's outer levels at 128 cubed", "Tasks", "Compile s", "Ratio"), rows)
