"""Measures one model: its compilation, its code, and its runs on the simulator and onnxruntime."""

import multiprocessing
import runpy
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import onnx
import onnxruntime

import irc
from benchmarks.reference_model import modelled_us
from benchmarks.roofline import roofline_us
from irc.data.arrays import random_inputs

Result = TypeVar("Result")


class Compilation(NamedTuple):
    seconds: float
    peak_bytes: int  # the peak resident memory of the whole process


class Code(NamedTuple):
    """The figures of a compiled program that do not depend on the measuring machine."""

    summary: dict
    file_bytes: int
    modelled_us: float
    modelled_us_on_three: float
    roofline_us: float


class Times(NamedTuple):
    compilation: Compilation
    simulated_seconds: float
    host_seconds: float  # the part of the simulated run that is spent in packing and host operators
    onnxruntime_seconds: float | None


class Figures(NamedTuple):
    code: Code
    times: Times | None = None


def found_in(folder: Path) -> dict[str, Path]:
    """Return the folder's .ir and .onnx files, keyed by model name."""
    paths = sorted([*folder.glob("*.ir"), *folder.glob("*.onnx")])
    return {path.stem.removesuffix(".skeleton"): path for path in paths}


def with_weights(path: Path, folder: Path, scratch: Path) -> Path:
    """Return the path of the model with its weights.

    A `.skeleton` model has no weights, so the folder's `fill` script adds them, and the result is
    kept in `scratch`.
    """
    if not path.stem.endswith(".skeleton"):
        return path
    if not (filled := scratch / path.name).exists():
        onnx.save(runpy.run_path(str(folder / "fill.py"))["fill"](path), filled)
    return filled


def best_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    return min(timeit.repeat(work, "gc.enable()", number=1, repeat=repeats))


def best_cpu_seconds(work: Callable[[], object], repeats: int) -> float:
    """Return the best CPU time of single-threaded work. Load disturbs it less than wall time."""
    return min(timeit.repeat(work, "gc.enable()", time.process_time, repeats, number=1))


def in_new_process(work: Callable[..., Result], *arguments: object) -> Result:
    """Call `work` in a new process, so that caches are cold and the peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def figures(path: Path) -> Figures:
    graph = irc.load(path)
    return Figures(_code(graph, irc.compile(graph)))


def timed_figures(path: Path) -> Figures:
    """Measure a model's code and times. The program comes from the compilation that is timed."""
    graph = irc.load(path)
    inputs = random_inputs(graph.inputs)
    with tempfile.TemporaryDirectory() as scratch:
        compilation = in_new_process(_compilation, path, file := Path(scratch, "m.npu"))
        program = irc.Program.load(file)
        with irc.Session(program) as session:
            simulated = best_seconds(lambda: session.run(inputs))
            layers = session.profile(inputs).layers
        host = sum(layer.host_us + layer.packing_us for layer in layers) / 1e6
        reference = _onnxruntime_seconds(path, inputs) if path.suffix == ".onnx" else None
        return Figures(_code(graph, program), Times(compilation, simulated, host, reference))


def _compilation(path: Path, file: Path) -> Compilation:
    """Time one load, compile and save of a model, excluding the imports."""
    import irc.compiler
    import irc.frontend.onnx
    import irc.program.writer

    irc.parse("graph g(x: float16[1]) { return x }")
    seconds = best_cpu_seconds(lambda: irc.compile(irc.load(path)).save(file), 1)
    # Read the peak from /proc, because getrusage would report the parent's peak, which survives
    # exec.
    status = Path("/proc/self/status").read_text()
    return Compilation(seconds, int(status.split("VmHWM:")[1].split()[0]) * 1024)


def _code(graph: irc.Graph, program: irc.Program) -> Code:
    with tempfile.TemporaryDirectory() as scratch:
        program.save(file := Path(scratch, "m.npu"))
        size = file.stat().st_size
    on_three = modelled_us(irc.compile(graph, cores=3))
    return Code(program.summary(), size, modelled_us(program), on_three, roofline_us(graph))


def _onnxruntime_seconds(path: Path, inputs: dict[str, np.ndarray]) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # The vendor's baseline was also measured against two threads.
    session = onnxruntime.InferenceSession(path, options)
    return best_seconds(lambda: session.run(None, inputs))
