"""Measuring one model: its compilation, its code, and runs on the simulator and on onnxruntime."""

import multiprocessing
import runpy
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import onnx
import onnxruntime

import irc
from benchmarks.reference_model import modelled_us
from irc.arrays import random_inputs

Result = TypeVar("Result")


class Compilation(NamedTuple):
    seconds: float
    peak_bytes: int  # of the whole process


class Code(NamedTuple):
    """The figures that are the same on any machine."""

    summary: dict
    file_bytes: int
    modelled_us: float
    modelled_us_on_three: float


class Figures(NamedTuple):
    compilation: Compilation
    code: Code
    simulated_seconds: float
    host_seconds: float  # of the simulated run: packing and host operators
    onnxruntime_seconds: float | None


def name_of(path: Path) -> str:
    return path.stem.removesuffix(".skeleton")


def models_in(folder: Path, scratch: Path) -> Iterator[Path]:
    """The .ir and .onnx files. A skeleton gets its weights from the folder's fill.py."""
    for path in sorted([*folder.glob("*.ir"), *folder.glob("*.onnx")]):
        yield filled(path, scratch) if path.stem.endswith(".skeleton") else path


def filled(skeleton: Path, scratch: Path) -> Path:
    fill = runpy.run_path(str(skeleton.with_name("fill.py")))["fill"]
    onnx.save(fill(skeleton), path := scratch / f"{name_of(skeleton)}.onnx")
    return path


def best_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    return min(timeit.repeat(work, "gc.enable()", number=1, repeat=repeats))


def best_cpu_seconds(work: Callable[[], object], repeats: int) -> float:
    """For work on one thread, whose CPU time other programs disturb less than its wall time."""
    return min(timeit.repeat(work, "gc.enable()", time.process_time, repeats, number=1))


def in_new_process(work: Callable[..., Result], *arguments: object) -> Result:
    """With cold caches, and a peak of memory that is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def compilation(path: Path) -> Compilation:
    """Load, compile and save, once, with the imports done."""
    import irc.compiler
    import irc.frontend.onnx
    import irc.program.writer

    irc.parse("graph g(x: float16[1]) { return x }")
    with tempfile.TemporaryDirectory() as scratch:
        seconds = best_cpu_seconds(lambda: irc.compile(irc.load(path)).save(f"{scratch}/m.npu"), 1)
    # getrusage would report the parent's peak, which survives exec.
    status = Path("/proc/self/status").read_text()
    return Compilation(seconds, int(status.split("VmHWM:")[1].split()[0]) * 1024)


def code_of(graph: irc.Graph, program: irc.Program) -> Code:
    with tempfile.TemporaryDirectory() as scratch:
        program.save(file := Path(scratch, "m.npu"))
        size = file.stat().st_size
    on_three = modelled_us(irc.compile(graph, cores=3))
    return Code(program.summary(), size, modelled_us(program), on_three)


def figures(path: Path) -> Figures:
    graph = irc.load(path)
    program, inputs = irc.compile(graph), random_inputs(graph.inputs)
    with irc.Session(program) as session:
        session.run(inputs)
        simulated = best_seconds(lambda: session.run(inputs), 2)
        host = (
            sum(layer.host_us + layer.packing_us for layer in session.profile(inputs).layers) / 1e6
        )
    reference = _onnxruntime_seconds(path, inputs) if path.suffix == ".onnx" else None
    return Figures(
        in_new_process(compilation, path), code_of(graph, program), simulated, host, reference
    )


def _onnxruntime_seconds(path: Path, inputs: dict[str, np.ndarray]) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # as for the vendor's baseline
    session = onnxruntime.InferenceSession(path, options)
    return best_seconds(lambda: session.run(None, inputs))
