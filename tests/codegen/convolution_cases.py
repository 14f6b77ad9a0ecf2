"""Seeded convolutions, and references for them that share no code with irc."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

import irc
from irc.tensor import DType

BIAS = {"hifloat8": "float32", "int8": "int32"}


@dataclass
class Case:
    """Arrays are channels-first, whatever the graph's format."""

    x_shape: tuple
    filter_shape: tuple
    strides: tuple = (1, 1, 1)
    dilations: tuple = (1, 1, 1)
    pads: tuple = (0,) * 6
    dtype: str = "float16"
    channels_last: bool = False
    bias: bool = True
    relu: bool = False
    runtime_weights: bool = False
    explicit_groups: bool = False
    interior: bool = False  # behind another convolution, out of reach of the input's packing

    def __post_init__(self):
        rng = np.random.default_rng(0)
        dtype, bias_dtype = DType(self.dtype), DType(BIAS.get(self.dtype, self.dtype))
        shapes = self.x_shape, self.filter_shape, self.filter_shape[:1]
        if self.dtype == "int8":
            x, filter, bias = (rng.integers(-128, 128, shape) for shape in shapes)
        else:
            x, filter, bias = (rng.standard_normal(shape) for shape in shapes)
            filter /= math.sqrt(filter[0].size)
        self.x, self.filter = dtype.narrow(x), dtype.narrow(filter)
        self.offsets = bias_dtype.narrow(bias * self.bias)
        self.numbers = dtype.widen(self.x), dtype.widen(self.filter), bias_dtype.widen(self.offsets)
        self.groups = self.x_shape[1] // self.filter_shape[1]

    def build(self):
        """The graph and its inputs."""
        axes = "DHW"[5 - len(self.x_shape) :]
        first = f"NC{axes}"
        format, filter_format = (f"N{axes}C", f"{axes}CN") if self.channels_last else (first, first)
        self.to_first = [format.index(axis) for axis in first]
        b, inputs = irc.Builder("case"), {}

        def operand(name, array, dtype, format, runtime):
            if format != "ND":
                array = array.transpose([first.index(axis) for axis in format])
            if not runtime:
                return b.const(name, array, format, dtype=dtype)
            inputs[name] = array
            return b.input(name, dtype, list(array.shape), format)

        def listed(entries):
            return [dict(zip(axes, entries, strict=True)).get(axis, 1) for axis in format]

        conv = irc.ops.Conv3D if len(axes) == 3 else irc.ops.Conv2D
        x = operand("x", self.x, self.dtype, format, True)
        if self.interior:
            ones = DType(self.dtype).narrow(np.ones((self.x_shape[1], 1, *[1] * len(axes))))
            copy = conv(strides=[1] * len(first), pads=[0], data_format=format)
            x = b.add(copy, x, operand("ones", ones, self.dtype, filter_format, False))
        operands = [x, operand("w", self.filter, self.dtype, filter_format, self.runtime_weights)]
        if self.bias:
            dtype = BIAS.get(self.dtype, self.dtype)
            operands.append(operand("b", self.offsets, dtype, "ND", self.runtime_weights))
        op = conv(
            strides=listed(self.strides),
            dilations=listed(self.dilations),
            pads=self.pads,
            groups=self.groups if self.explicit_groups else 1,
            data_format=format,
        )
        y = b.add(op, *operands, name="sums" if self.relu else "y")
        return b.build(b.add(irc.ops.Relu(), y, name="y") if self.relu else y), inputs

    def expected(self):
        sums = self._integer_sums() if self.dtype == "int8" else self._onnxruntime_sums()
        return np.maximum(sums, 0) if self.relu else sums

    def _onnxruntime_sums(self):
        names = ["x", "w", "b"]
        node = helper.make_node(
            "Conv",
            names,
            ["y"],
            strides=self.strides,
            dilations=self.dilations,
            pads=self.pads[::2] + self.pads[1::2],
            group=self.groups,
        )
        *inputs, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in "xwby")
        model = helper.make_model(
            helper.make_graph([node], "conv", inputs, [y]),
            opset_imports=[helper.make_opsetid("", 17)],
            ir_version=8,
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return session.run(None, dict(zip(names, self.numbers, strict=True)))[0]

    def _integer_sums(self):
        x, filter, bias = self.numbers
        x = np.pad(x, [(0, 0), (0, 0), *zip(self.pads[::2], self.pads[1::2], strict=True)])
        geometry = list(
            zip(x.shape[2:], filter.shape[2:], self.strides, self.dilations, strict=True)
        )
        sizes = [(size - (taps - 1) * d - 1) // s + 1 for size, taps, s, d in geometry]
        kernels = filter.reshape(self.groups, -1, *filter.shape[1:])
        y = np.zeros((len(x), *kernels.shape[:2], *sizes), np.int64)
        for tap in itertools.product(*map(range, filter.shape[2:])):
            steps = zip(tap, sizes, self.strides, self.dilations, strict=True)
            seen = x[(..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in steps))]
            seen = seen.reshape(len(x), self.groups, -1, *sizes)
            y += np.einsum("ngc...,gkc->ngk...", seen, kernels[(..., *tap)])
        return y.reshape(len(x), -1, *sizes) + bias.reshape(-1, *[1] * len(sizes))


def ordinary_case(seed):
    """Every axis has its own size, kernel and stride, so that no swap can pass."""
    rng = np.random.default_rng(seed)
    count = 3 if seed % 4 else 2
    sizes, taps, strides = (
        rng.permutation(n)[:count].tolist() for n in ([5, 7, 10, 13], [1, 2, 3, 4], [1, 2, 3])
    )
    channels, kernels = rng.integers(1, 70, 2).tolist()
    return Case(
        (int(rng.integers(1, 4)), channels, *sizes),
        (kernels, channels, *taps),
        tuple(strides),
        (1,) * count,
        tuple(rng.integers(0, 3, 2 * count).tolist()),
        dtype=["float16", "int8", "float32"][seed % 3],
        channels_last=bool(rng.integers(2)),
        bias=bool(rng.integers(2)),
        relu=bool(rng.integers(2)),
    )


ROWS = [
    (dtype, channels_last)
    for dtype in ("float16", "bfloat16", "float32", "hifloat8", "int8")
    for channels_last in (False, True)
    if (dtype, channels_last) != ("hifloat8", True)
]


def extreme_case(seed):
    """One of the nine rows, with groups of any kind and one axis past the registers' ranges."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    wild, axes = rng.integers(3), []
    for axis in range(3):
        if axis == wild:
            taps, stride = pick(1, 2, 3, 5, 33), pick(1, 1, 2, 7, 8, 50)
            dilation = pick(1, 2, 20, 33, 255) if taps < 6 else pick(1, 2)
            pads = [pick(0, 1, 7, 16, 40) for _ in range(2)]
        else:
            taps, stride, dilation = pick(1, 2, 3), pick(1, 1, 2, 3), pick(1, 1, 2)
            pads = [pick(0, 0, 1, 4) for _ in range(2)]
        size = max(1, (taps - 1) * dilation + 1 - sum(pads)) + int(rng.integers(2 * stride + 3))
        axes.append((size, taps, stride, dilation, pads))
    sizes, taps, strides, dilations, pads = zip(*axes, strict=True)
    groups, channels, kernels = pick(
        (1, pick(1, 3, 20, 40), pick(1, 17, 33)),
        (pick(2, 3, 4), pick(2, 5, 16, 24), pick(1, 6, 16)),
        (pick(3, 32, 48, 70), 1, pick(1, 1, 2, 3)),
    )
    dtype, channels_last = ROWS[seed % len(ROWS)]
    return Case(
        (pick(1, 1, 2), groups * channels, *sizes),
        (groups * kernels, channels, *taps),
        strides,
        dilations,
        tuple(pad for pair in pads for pad in pair),
        dtype,
        channels_last,
        *(bool(rng.integers(2)) for _ in range(4)),
        interior=dtype != "int8" and bool(rng.integers(2)),
    )
