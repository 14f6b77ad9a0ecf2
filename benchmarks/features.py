"""Times each feature from the command line and from Python, on a small job and on ten times that.

The model is a video network as an exporter would write it. No two of its blocks have the same
width, so that nothing which was computed for one block can be reused for another.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import irc
from benchmarks.models import best_cpu_seconds, in_new_process
from benchmarks.tables import table

_CHANNELS, _CLIP, _SIDE = 24, 4, 20
_BLOCK = """
  a{n} = Conv<pads = [0, 1, 1, 0, 1, 1]>(h{n}, spatial{n})
  gate{n} = Sigmoid(a{n})
  b{n} = Mul(a{n}, gate{n})
  c{n} = Conv<pads = [1, 0, 0, 1, 0, 0], group = {width}>(b{n}, temporal{n})
  tokens{n} = Transpose<perm = [0, 2, 3, 4, 1]>(c{n})
  normed{n} = LayerNormalization(tokens{n}, gamma{n})
  mixed{n} = MatMul(normed{n}, linear{n})
  d{n} = Transpose<perm = [0, 4, 1, 2, 3]>(mixed{n})
  h{next} = Add(h{n}, d{n})
"""


class Job(NamedTuple):
    blocks: int = 3  # the length of the model
    clips: int = 5  # how many clips a stream or a feed is given


def network(blocks: int, side: int = _SIDE) -> onnx.ModelProto:
    rng, widths = np.random.default_rng(0), [33 + n for n in range(blocks)]
    body = "".join(_BLOCK.format(n=n, next=n + 1, width=width) for n, width in enumerate(widths))
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> video (float[1, {_CHANNELS}, {_CLIP}, {side}, '
        f"{side}] h0) => (float[] h{blocks}) {{ {body} }}"
    )
    for n, width in enumerate(widths):
        for name, shape, terms in (
            ("spatial", (width, _CHANNELS, 1, 3, 3), 9 * _CHANNELS),
            ("temporal", (width, 1, 3, 1, 1), 3),
            ("gamma", (width,), 1),
            ("linear", (width, _CHANNELS), 16 * width),
        ):
            weights = rng.normal(0, terms**-0.5, shape).astype(np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"{name}{n}"))
    return model


def _prepare(job: Job, folder: Path) -> None:
    """Write the files that the features start from."""
    onnx.save(network(job.blocks), folder / "model.onnx")
    graph = irc.load(folder / "model.onnx")
    irc.compile(graph, max_error=np.inf).save(folder / "clip.npu")
    irc.compile(graph, max_error=np.inf, step=1).save(folder / "step.npu")
    clips = np.random.default_rng(1).normal(size=(job.clips, 1, _CHANNELS, _CLIP, _SIDE, _SIDE))
    np.save(folder / "clips.npy", clips.astype(np.float32))
    np.save(folder / "video.npy", np.concatenate(clips, 2).astype(np.float32))


def _model() -> irc.Graph:
    return irc.load("model.onnx")


def _clips() -> list[dict[str, np.ndarray]]:
    return [{"h0": clip} for clip in np.load("clips.npy")]


def _stream() -> None:
    with irc.Session(irc.Program.load("clip.npu")) as session:
        list(session.stream(_clips()))


def _feed() -> None:
    with irc.Session(irc.Program.load("step.npu")) as session, session.feed() as feed:
        feed.push({"h0": np.load("video.npy")})
        feed.finish()


class Feature(NamedTuple):
    command: str
    call: Callable[[], object] | None  # the same work from Python, if that has it
    larger: Job = Job(blocks=30)


_COMPILE = "compile model.onnx -o out.npu"
FEATURES = {
    "Import": Feature("check model.onnx", _model),
    "Compile": Feature(_COMPILE, lambda: irc.compile(_model()).save("out.npu")),
    "Compile for 3 cores": Feature(
        f"{_COMPILE} --cores 3", lambda: irc.compile(_model(), cores=3).save("out.npu")
    ),
    "Compile to int8": Feature(
        f"{_COMPILE} --precision int8 --calibration clips.npy",
        lambda: irc.compile(_model(), precision="int8", calibration=_clips()).save("out.npu"),
    ),
    "Compile a step": Feature(
        f"{_COMPILE} --step 1", lambda: irc.compile(_model(), step=1).save("out.npu")
    ),
    "Compile, with a report": Feature(f"{_COMPILE} --report out.html", None),
    "Compile, run and verify": Feature(
        "run model.onnx --verify", lambda: irc.testing.assert_matches_reference(_model())
    ),
    "Load and summarize": Feature(
        "inspect clip.npu", lambda: irc.Program.load("clip.npu").summary()
    ),
    "Stream, or `--repeat`": Feature("run clip.npu --repeat {clips}", _stream, Job(clips=50)),
    "Feed": Feature("run step.npu -i h0=video.npy", _feed, Job(clips=50)),
}


def _command_seconds(command: str, folder: Path) -> float:
    before = os.times()
    arguments = [sys.executable, "-m", "irc", *command.split()]
    subprocess.run(arguments, cwd=folder, check=True, capture_output=True)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])  # the children's user and system times


def _call_seconds(name: str, folder: Path) -> float:
    """Time one call, in a process that has done the imports but has compiled nothing."""
    import irc.compiler
    import irc.frontend.onnx
    import irc.testing  # noqa: F401

    os.chdir(folder)
    return best_cpu_seconds(FEATURES[name].call, 1)


def _growth(small: float, large: float) -> list[str]:
    return [f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}"]


def sweep() -> str:
    """Tabulate CPU seconds. A command's include starting Python, and a call's do not."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {Job(), *(feature.larger for feature in FEATURES.values())}
        folders = {job: Path(tempfile.mkdtemp(dir=scratch)) for job in jobs}
        for job, folder in folders.items():
            _prepare(job, folder)
        for name, (command, call, larger) in FEATURES.items():
            sizes = [(job, folders[job]) for job in (Job(), larger)]
            commands = [_command_seconds(command.format(**j._asdict()), at) for j, at in sizes]
            calls = [in_new_process(_call_seconds, name, at) for _, at in sizes if call]
            rows.append([name, *_growth(*commands), *(_growth(*calls) if calls else [""] * 3)])
    header = ("Feature", "Command s", "10 times", "Ratio", "Python s", "10 times", "Ratio")
    return table(header, rows)
