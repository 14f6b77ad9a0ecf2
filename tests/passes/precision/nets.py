"""Small ONNX models, and how irc's results for them compare with onnxruntime's."""

import warnings
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

import irc
from irc.data.arrays import relative_error
from irc.frontend.onnx import from_model
from tests.compiling import run
from tests.frontend.onnx.models import model_of, node, onnxruntime_results

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
LOWEST = float(np.finfo(np.float32).min)


class Outcome(NamedTuple):
    error: float  # of the worst output; any wrong integer makes it 1
    summary: dict
    warnings: list[str]

    @property
    def wide(self):
        return {layer["name"]: layer["reason"] for layer in self.summary["wide_layers"]}


class Net:
    """`net.Add(x, 1.0)` adds a node, and gives its name. Numbers and arrays become constants."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants = [], {}, {}

    def normal(self, *shape, scale=1.0, mean=0.0):
        return self.rng.normal(mean, scale, shape).astype(np.float32)

    def input(self, array):
        self.inputs[name := f"x{len(self.inputs)}"] = array
        return name

    def conv(self, x, gain=1.0, channels=16):
        return self.Conv(x, self.normal(channels, channels, 1, 1, scale=gain * channels**-0.5))

    def _named(self, value):
        if isinstance(value, str):
            return value
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value, np.float32 if isinstance(value, float) else None)
        return name

    def __getattr__(self, op_type):
        def add(*operands, **attributes):
            name = f"{op_type.lower()}{len(self.nodes)}"
            self.nodes.append(node(op_type, map(self._named, operands), [name], name, **attributes))
            return name

        return add

    def outcome(self, *outputs, samples=False, **options):
        model = model_of(self.nodes, self.inputs, self.constants, outputs, opset=17)
        options |= {"calibration": [self.inputs]} if samples else {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", irc.IrcWarning)
            program, results = run(from_model(model), self.inputs, **options)
        errors = [
            relative_error(results[name], expected)
            if expected.dtype.kind == "f"
            else float((results[name] != expected).any())
            for name, expected in onnxruntime_results(model, self.inputs).items()
        ]
        return Outcome(max(errors), program.summary(), [str(w.message) for w in caught])
