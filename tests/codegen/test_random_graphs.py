"""Seeded graphs of the NPU's operators, with branches and values that are used again."""

import numpy as np
import pytest

import irc
from irc import ops
from tests.compiling import matching_program, uses_ppu
from tests.tiers import seeds

UNARY = [
    *(ops.Relu(), ops.Relu6(), ops.Clip(min=-0.5, max=1), ops.LeakyRelu(negative_slope=0.2)),
    *(ops.Sigmoid(), ops.Tanh(), ops.SiLU(), ops.HardSigmoid(), ops.HardSwish(), ops.Gelu()),
]
BINARY = [ops.Add(), ops.Add(), ops.Sub(), ops.Mul(), ops.Maximum(), ops.Minimum()]


class RandomGraph:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.axes = "DHW"[seed % 2 :]
        self.last = seed % 3 == 0
        self.format = f"N{self.axes}C" if self.last else f"NC{self.axes}"
        self.dtype = self.pick(["float16", "float32"])
        self.b, self.count = irc.Builder("random"), 0
        sizes = self.rng.integers(3, 11, len(self.axes)).tolist()
        shape = self.arranged(sizes, self.pick([1, 2]), self.pick([3, 16, 20]))
        self.values = [self.b.input("x", self.dtype, shape, self.format)]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def arranged(self, spatial, batch=1, channels=1):
        return [batch, *spatial, channels] if self.last else [batch, channels, *spatial]

    def channels(self, x):
        return x.type.shape[self.format.index("C")]

    def const(self, shape, scale=1.0, format="ND"):
        self.count += 1
        values = self.rng.normal(0, scale, shape).astype(self.dtype)
        return self.b.const(f"k{self.count}", values, format)

    def like(self, x):
        return self.pick([value for value in self.values if value.type == x.type])

    def convolution(self, x):
        taps = [self.pick([1, 3]) for _ in self.axes]
        depthwise, channels = self.rng.random() < 0.25, self.channels(x)
        kernels = channels if depthwise else self.pick([channels, channels, 16, 24])
        inputs = 1 if depthwise else channels
        shape = [*taps, inputs, kernels] if self.last else [kernels, inputs, *taps]
        format = f"{self.axes}CN" if self.last else self.format
        filter = self.const(shape, (inputs * np.prod(taps)) ** -0.5, format)
        conv = ops.Conv3D if len(self.axes) == 3 else ops.Conv2D
        op = conv(strides=self.arranged([1] * len(taps)), padding="SAME", data_format=self.format)
        return self.b.add(op, x, filter, self.const([kernels]))

    def unary(self, x):
        return self.b.add(self.pick(UNARY), x)

    def binary(self, x):
        per_channel = self.arranged([1] * len(self.axes), channels=self.channels(x))
        other = (
            self.like(x) if self.rng.random() < 0.6 else self.const(self.pick([[], per_channel]))
        )
        return self.b.add(self.pick(BINARY), *self.pick([(x, other), (other, x)]))

    def prelu(self, x):
        return self.b.add(ops.PRelu(), x, self.const([self.channels(x)]))

    def larger(self, x):
        other = self.like(x)
        return self.b.add(ops.Select(), self.b.add(ops.Greater(), x, other), x, other)

    def pool(self, x):
        kinds = (
            [ops.MaxPool3D, ops.AvgPool3D] if len(self.axes) == 3 else [ops.MaxPool, ops.AvgPool]
        )
        return self.b.add(self.pick(kinds)(ksize=[3], strides=[self.pick([1, 2])], pads=[1]), x)

    def excite(self, x):
        return self.b.add(
            ops.Mul(), x, self.b.add(ops.Sigmoid(), self.b.add(ops.GlobalAveragePool(), x))
        )

    def concat(self, x):
        return self.b.add(ops.Concat(axis=self.format.index("C")), x, self.like(x))

    def build(self):
        steps = [self.convolution, self.unary, self.binary] * 3
        steps += [self.prelu, self.larger, self.pool, self.pool, self.excite, self.concat]
        for _ in range(12):
            self.values.append(self.pick(steps)(self.pick(self.values[-3:])))
        return self.b.build(self.values[-1], self.pick(self.values[1:-1]))


@pytest.mark.parametrize("target", ["rknpu", "rocket"])
@pytest.mark.parametrize("seed", seeds(50, quick=12))
def test_random_graphs_match_the_reference(seed, target):
    program = matching_program(
        RandomGraph(seed).build(), 5e-3, target=target, cores=1 + seed // 2 % 3
    )
    summary = program.summary()
    assert summary["host_ops"] == []
    assert "inferred" not in {mode["evidence"] for mode in summary["unproven_modes"].values()}
    assert not (target == "rocket" and uses_ppu(program))
