"""Record the file format as it is now: `python -m tests.program.stored.make`.

A stored file is made once, when its version is new, and then never again: the point of it is that
later releases still run it. The list of operators only grows.
"""

import dataclasses
import json
from importlib import import_module
from pathlib import Path

import numpy as np

import irc
from irc.compiler import bound, compile_once, options_of
from irc.data.arrays import random_inputs
from irc.ops.base import OPERATORS
from irc.ops.values import plain
from irc.program.container import FORMAT_VERSION

HERE = Path(__file__).parent

# A filter that is an input, an operator that stays on the host, more than fits the window, and
# pixels that are packed through a table and a border.
GRAPH = """
graph stored(
  x: float32[1, 10, 16, 16, 16] NDHWC,
  w: float32[3, 3, 3, 16, 16] DHWCN,
  image: float32[1, 3, 48, 48] NCHW
) {
  b = Const(seed=1) : float32[16]
  c = Conv3D(x, w, b, strides=[1, 1, 1, 1, 1], padding="SAME")
  r = Relu(c)
  p = MaxPool3D(r, ksize=[1, 1, 8, 8, 1], strides=[1, 1, 8, 8, 1], padding="VALID")
  k = Const(seed=2) : float32[16]
  s = Softmax(p, axis=4)
  y = Div(k, s)
  v = Const(seed=3) : float32[16, 3, 3, 3] NCHW
  stem = Conv2D(image, v, strides=[1, 1, 2, 2], pads=[1], data_format="NCHW")
  z = ReduceMax(stem, axes=[2, 3])
  return p, y, z
}
"""
WINDOW = 1 << 17

# Rings with a repeated and with a constant border; and states, one of them a sum.
FEEDS = {
    "steps": (
        """graph steps(x: float32[1, 8, 7, 4, 4] NCDHW) {
          w = Const(seed=1) : float32[8, 8, 3, 3, 3] NCDHW
          a = Conv3D(x, w, strides=[1, 1, 1, 1, 1], pads=[1], data_format="NCDHW")
          p = Pad(a, pads=[0, 0, 0, 0, 1, 1, 0, 0, 0, 0], mode="edge")
          y = Conv3D(p, w, strides=[1, 1, 1, 1, 1], pads=[0], data_format="NCDHW")
          return y
        }""",
        {"step": 1},
    ),
    "states": (
        """graph states(x: float32[1, 16], h: float32[1, 16], total: float32[1, 16]) {
          a = Add(x, h)
          h_next = Tanh(a)
          total_next = Add(total, h_next)
          y = Tanh(total_next)
          return y, h_next, total_next
        }""",
        {"states": {"h": "h_next", "total": "total_next"}},
    ),
}
# New in version 3: a cache in the NPU's memory, and a recurrent layer in the host's kernel.
CACHE = """graph cache(x: float32[1, 16], at: int64[1], k: float32[16, 16]) {
  w = Const(seed=1) : float32[16, 16]
  new = MatMul(x, w)
  k_next = IndexPut(k, new, at)
  y = MatMul(new, k_next, transpose_x2=true)
  return y, k_next
}"""
RECURRENT = """graph recurrent(x: float32[9, 2, 8]) {
  w = Const(seed=1) : float32[2, 16, 8]
  r = Const(seed=2) : float32[2, 16, 4]
  b = Const(seed=3) : float32[2, 16]
  y = LSTM(x, w, r, b, b, direction="bidirectional", cell_states=true)
  return y
}"""
# New in version 3 too: pixels that are shrunk as they are converted, and an overflow check.
PIXELS = """graph pixels(x: float32[1, 3, 20, 30] NCHW) {
  small = Resize(x, sizes=[8, 12], mode="cubic")
  w = Const(seed=1) : float32[16, 3, 1, 1] NCHW
  a = Conv2D(small, w, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW")
  v = Const(seed=2) : float32[16, 16, 1, 1] NCHW
  f = Conv2D(a, v, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW")
  y = Sigmoid(f)
  return y
}"""
# And an int8 first layer that reads a frame's own bytes, inside a border of the mean colour.
FRAME = """graph frame(x: float32[1, 3, 20, 30] NCHW) {
  w = Const(seed=1) : float32[32, 3, 3, 3] NCHW
  y = Conv2D(x, w, strides=[1, 1, 2, 2], pads=[1], data_format="NCHW")
  return y
}"""
POSITIONS = [3, 0, 15]

# Two shapes that share weights and a host constant, BGR pixels, and an antialiased resize.
SHAPES = """graph shapes(x: float32[1, 3, -1, 8] NCHW, ids: int32[2]) {
  w = Const(seed=1) : float32[8, 3, 3, 3] NCHW
  y = Conv2D(x, w, strides=[1, 1, 1, 1], pads=[1], data_format="NCHW")
  table = Const(seed=2) : float32[4, 9]
  rows = Gather(table, ids)
  z = Resize(rows, sizes=[2, 4], mode="linear", antialias=true)
  return y, z
}"""
# Also new in version 3: the measured error, and a remedy.
MEASURED = """graph measured(x: float32[4, 16]) {
  mean = Const(value=1000) : float32[]
  w = Const(seed=1) : float32[16, 16]
  centred = Sub(x, mean)
  y = MatMul(centred, w)
  return y
}"""
MEAN, STD = (120, 110, 100), (60, 50, 40)


def operator_facts():
    """A line for each input and each attribute of each operator that a file may hold."""
    import_module("irc.ops.npu")
    for name, op in OPERATORS.items():
        if name not in ("Const", "Data") and op.__module__.startswith("irc."):
            signature = op.signature
            for position, input in enumerate(filter(None, (*signature.names, signature.variadic))):
                yield f"{name} input {position}" + " required" * (input in signature.required)
            for field in dataclasses.fields(op):
                required = field.default is dataclasses.MISSING
                default = "required" if required else f"= {json.dumps(plain(field.default))}"
                yield f"{name} {field.name} {default}"


def fed(program, pushes):
    with irc.Session(program) as session:
        feed = session.feed()
        results = [*(feed.push({"x": x}) for x in pushes), feed.finish()]
    return np.concatenate([each["y"].ravel() for each in results if "y" in each])


def store_feeds():
    for name, (text, options) in FEEDS.items():
        if not (path := HERE / f"version{FORMAT_VERSION}_{name}.npu").exists():
            graph = irc.parse(text)
            (program := irc.compile(graph, **options)).save(path)
            pushes = np.stack([random_inputs(graph.inputs, seed)["x"] for seed in range(3)])
            np.savez(path.with_suffix(".npz"), x=pushes, y=fed(program, pushes))


def store_shapes():
    if not (path := HERE / f"version{FORMAT_VERSION}_shapes.npu").exists():
        graph, image = irc.parse(SHAPES), irc.ImageInput(MEAN, STD, order="BGR")
        shapes = [{"x": [1, 3, rows, 8]} for rows in (4, 6)]
        (program := irc.compile(graph, shapes=shapes, images={"x": image})).save(path)
        arrays = {"ids": np.int32([3, 1])}
        for n, each in enumerate([program, *program.variants]):
            pixels = arrays[f"x{n}"] = random_inputs(each.inputs)["x"]
            x = ((pixels[..., ::-1] - np.float32(MEAN)) / np.float32(STD)).transpose(0, 3, 1, 2)
            results = irc.evaluate(graph, {"x": x, "ids": arrays["ids"]})
            arrays |= {f"{name}{n}": array for name, array in results.items()}
        np.savez(path.with_suffix(".npz"), **arrays)


def store_measurement():
    if not (path := HERE / "version3_measured.npu").exists():
        irc.compile(graph := irc.parse(MEASURED)).save(path)
        inputs = {"x": random_inputs(graph.inputs)["x"] + 1000}
        np.savez(path.with_suffix(".npz"), **inputs, **irc.evaluate(graph, inputs))


def store_cache():
    if not (path := HERE / "version3_cache.npu").exists():
        graph, k, ys = irc.parse(CACHE), np.zeros((16, 16), np.float32), []
        irc.compile(graph, states={"k": "k_next"}).save(path)
        xs = [random_inputs(graph.inputs, seed)["x"] for seed in range(3)]
        for x, at in zip(xs, POSITIONS, strict=True):
            y, k = irc.evaluate(graph, {"x": x, "at": [at], "k": k}).values()
            ys.append(y)
        np.savez(path.with_suffix(".npz"), x=xs, y=ys, k=k)


def store_recurrent():
    if not (path := HERE / "version3_recurrent.npu").exists():
        irc.compile(graph := irc.parse(RECURRENT), target="rocket").save(path)
        inputs = random_inputs(graph.inputs)
        np.savez(path.with_suffix(".npz"), **inputs, **irc.evaluate(graph, inputs))


def store_pixels():
    if not (path := HERE / "version3_pixels.npu").exists():
        graph = irc.parse(PIXELS)
        (program := irc.compile(graph, images={"x": irc.ImageInput(MEAN, STD)})).save(path)
        x = random_inputs(program.inputs)["x"]
        normalized = ((x - np.float32(MEAN)) / np.float32(STD)).transpose(0, 3, 1, 2)
        np.savez(path.with_suffix(".npz"), x=x, **irc.evaluate(graph, {"x": normalized}))


def store_frame():
    if not (path := HERE / "version3_frame.npu").exists():
        graph, images = irc.parse(FRAME), {"x": irc.ImageInput(MEAN, STD)}
        x = np.random.default_rng(0).integers(0, 256, (1, 20, 30, 3), np.uint8)
        options = options_of({"precision": "int8", "images": images, "calibration": [{"x": x}]})
        compile_once(bound(graph, options), options).save(path)
        normalized = ((x - np.float32(MEAN)) / np.float32(STD)).transpose(0, 3, 1, 2)
        np.savez(path.with_suffix(".npz"), x=x, **irc.evaluate(graph, {"x": normalized}))


def main():
    store_frame()
    store_pixels()
    store_cache()
    store_recurrent()
    store_feeds()
    store_shapes()
    store_measurement()
    listed = HERE / "operators.txt"
    known = listed.read_text().splitlines() if listed.exists() else []
    listed.write_text("".join(f"{line}\n" for line in sorted({*known, *operator_facts()})))
    path = HERE / f"version{FORMAT_VERSION}.npu"
    if not path.exists():
        graph = irc.parse(GRAPH)
        program = irc.compile(
            graph, address_window=WINDOW, images={"image": irc.ImageInput(MEAN, STD)}
        )
        program.save(path)
        # Few distinct values, so that the inputs compress.
        inputs = {name: np.sign(array) / 4 for name, array in random_inputs(graph.inputs).items()}
        pixels = random_inputs(program.inputs)["image"]
        image = ((pixels - np.float32(MEAN)) / np.float32(STD)).transpose(0, 3, 1, 2)
        arrays = inputs | irc.evaluate(graph, inputs | {"image": image}) | {"image": pixels}
        np.savez_compressed(path.with_suffix(".npz"), **arrays)


if __name__ == "__main__":
    main()
