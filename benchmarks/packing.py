"""Measure the host's time in a whole run, as a multiple of one plain copy of the run's data."""

import math
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

import irc
from benchmarks.models import best_cpu_seconds
from benchmarks.tables import table
from irc.data.arrays import random_inputs
from irc.tensor import DType, TensorType

# Each model, and whether it runs in int8 from uint8 frames. The others take and give float32.
MODELS = {"yolov8n_headless": True, "r3d_18": True, "layer_3x3x3": False, "layer_stem": False}
_IMAGE = irc.ImageInput((123.7, 116.3, 103.5), (58.4, 57.1, 57.4))
_RUNS = 5


def _from_frames(graph: irc.Graph) -> irc.Program:
    ((name, declared),) = graph.inputs.items()
    batch, channels, *sizes = declared.shape
    sample = random_inputs({name: TensorType(DType.UINT8, (batch, *sizes, channels))})
    options = {"calibration": [sample], "images": {name: _IMAGE}, "max_error": math.inf}
    return irc.compile(graph, "int8", **options)


def row(name: str, path: Path) -> list[str]:
    """The simulator runs between packing and unpacking, so both start with cold caches."""
    graph = irc.load(path)
    program = _from_frames(graph) if MODELS[name] else irc.compile(graph)
    inputs = random_inputs(program.inputs)
    # The profile reads the CPU's clock here, which other work on the machine disturbs less.
    with irc.Session(program) as session, patch("time.perf_counter", time.process_time):
        runs = [session.profile(inputs).layers for _ in range(_RUNS)]
    host_ms = min(sum(x.host_us + x.packing_us for x in layers) for layers in runs) / 1e3
    types = (*program.inputs.values(), *program.outputs.values())
    arrays = [np.ones(type.shape, np.float32) for type in types]
    copy_ms = best_cpu_seconds(lambda: [array.copy() for array in arrays], 30) * 1e3
    times = (host_ms, program.summary()["estimated_host_us"] / 1e3, copy_ms)
    label = f"{name}, int8 from uint8" if MODELS[name] else name
    return [label, *(f"{ms:.2f}" for ms in times), f"{host_ms / copy_ms:.1f}"]


def measure(files: dict[str, Path]) -> str:
    rows = [row(name, path) for name, path in files.items()]
    return table(["Model", "Host ms", "Estimated ms", "One copy ms", "Ratio"], rows)
