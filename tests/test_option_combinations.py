"""Random small graphs under random options, each saved, loaded and run against the reference.

A seed draws a chain of layers, a way to run it (as a clip, in steps, or with a state) and the
compiler's other options. Faults hide where features meet, so every option is drawn independently.
"""

import numpy as np
import pytest

import irc
from irc.compiler import compile_with
from irc.data.arrays import random_inputs
from irc.options import checked_options
from tests.compiling import relative_error

TOLERANCES = {"float16": 0.01, "tf32": 0.01, "bfloat16": 0.05, "int8": 0.15}
# A board that fails one of these leaves the fewest routes.
FAILING = ["memory-float16", "memory-int8", "memory-strided-output", "output-notch", "lut"]
FAILING += ["conv-operand", "depthwise-float16", "deconv-tile", "row-major-input", "conv-bias"]
FRAMES = 4


def convolution(filter, pads, groups=1):
    sliding = f'strides=[1, 1, 1, 1, 1], pads={pads}, groups={groups}, data_format="NCDHW"'
    return f"w# = Const(seed=#) : float32{filter} NCDHW\nc# = Conv3D(IN, w#, {sliding})\n"


def layers(c):
    """Statements from IN to OUT that keep the shape. Each # becomes the layer's number."""
    return [
        convolution([c, c, 1, 1, 1], [0]) + "OUT = Add(c#, IN)",
        convolution([c, c, 3, 3, 3], [1]) + "OUT = Relu(c#)",
        convolution([c, 1, 3, 3, 3], [1], c) + "OUT = SiLU(c#)",
        convolution([c, c, 1, 1, 1], [0])
        + f"j# = Concat(c#, IN, axis=1)\nOUT = Slice(j#, starts=[1], ends=[{c + 1}], axes=[1])",
        f"k# = Const(seed=#) : float32[{c}, 1, 1, 1]\ns# = Add(IN, k#)\nOUT = Tanh(s#)",
        'OUT = MaxPool3D(IN, ksize=[1, 1, 1, 3, 3], strides=[1, 1, 1, 1, 1], padding="SAME")',
        "OUT = Softmax(IN, axis=1)",
    ]


def draw(seed):
    """A graph, the way to run it, and the options."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    way, channels = pick("clip", "steps", "state"), pick(5, 16, 24)
    type = f"float32{[pick(1, 2), channels, FRAMES, *pick((1, 1), (6, 1), (5, 7))]} NCDHW"
    body = [
        pick(*layers(channels))
        .replace("#", f"{n}")
        .replace("IN", f"v{n}")
        .replace("OUT", f"v{n + 1}")
        for n in range(3)
    ]
    inputs, ending = f"v0: {type}", "y = Identity(v3)\nreturn y"
    options = {
        "precision": pick("float16", "float16", *TOLERANCES),
        "target": pick("rknpu", "rocket"),
        "cores": pick(1, 3),
        "proven_only": pick(False, False, True),
        "board_modes": pick({}, {pick(*FAILING): False, pick(*FAILING): False}),
    }
    if way == "state":
        inputs, ending = (
            f"{inputs}, h: {type}",
            "s = Add(v3, h)\nnext = Tanh(s)\ny = Neg(s)\nreturn y, next",
        )
        options["states"] = {"h": "next"}
    elif way == "steps":
        options |= {"step": pick(1, 2), "time_axis": 2}
    elif pick(False, True):
        options["address_window"] = 1 << 17
    return irc.parse("\n".join([f"graph g({inputs}) {{", *body, ending, "}"])), way, options


def check(seed, folder):
    graph, way, options = draw(seed)
    x = random_inputs({"v0": graph.inputs["v0"]}, seed)
    if options["precision"] == "int8":
        options["calibration"] = [x]
    compile_with(graph, checked_options(**options)).save(folder / "g.npu")
    state = {"h": np.zeros_like(x["v0"])} if way == "state" else {}
    expected = irc.evaluate(graph, x | state)
    with irc.Session(irc.Program.load(folder / "g.npu")) as session:
        if way == "clip":
            y = session.run(x)["y"]
        elif way == "steps":
            feed = session.feed()
            y = np.concatenate([feed.push(x)["y"], feed.finish()["y"]], 2)
        else:
            feed = session.feed()
            y = [feed.push(x)["y"] for _ in range(2)][-1]
            expected = irc.evaluate(graph, x | {"h": expected["next"]})
    assert relative_error(y, expected["y"]) <= TOLERANCES[options["precision"]], options


@pytest.mark.filterwarnings("ignore::irc.IrcWarning")
@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 160))]
)
def test_what_compiles_also_saves_loads_and_runs(seed, tmp_path):
    check(seed, tmp_path)
