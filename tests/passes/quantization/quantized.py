"""Compiling to int8 in tests, and small networks to do it with."""

import warnings
from typing import NamedTuple

import numpy as np

import irc
from irc.compiler import bound, compile_once, options_of
from irc.data.arrays import random_inputs
from irc.program.checks import check
from tests.compiling import relative_error


class Compiled(NamedTuple):
    source: irc.Graph
    program: irc.Program
    records: list
    warnings: list

    @property
    def lowered(self):
        return self.records[-1].after

    @property
    def convolutions(self):
        """The dtype that each multiplies in, by the name of the user's node."""
        nodes = (node for node in self.lowered if node.op.name == "npu.Conv2D")
        return {node.origin: str(self.lowered[node.operands[0]].type.dtype) for node in nodes}

    @property
    def host_ops(self):
        return self.program.summary()["host_ops"]

    def run(self, inputs):
        with irc.Session(self.program) as session:
            return session.run(inputs)

    def error(self, inputs):
        """The worst relative L2 of an output, against the source graph."""
        outputs, expected = self.run(inputs), irc.evaluate(self.source, inputs)
        return max(relative_error(outputs[name], expected[name]) for name in expected)

    def assert_bit_exact(self, inputs):
        outputs = self.run(inputs)
        for name, expected in irc.evaluate(self.lowered, inputs).items():
            np.testing.assert_array_equal(outputs[name], expected, str(self.lowered), strict=True)


def compiled(source, **options):
    graph, records = irc.parse(source) if isinstance(source, str) else source, []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        checked = options_of(options)  # irc.compile would take float16 for many such small graphs.
        program = compile_once(bound(graph, checked), checked, observe=records.append)
    check(program)
    assert all(warning.category is irc.IrcWarning for warning in caught), caught[0]
    return Compiled(graph, program, records, [str(warning.message) for warning in caught])


def samples(graph, count=4):
    """Off centre, so that zero points are not 0."""
    drawn = (random_inputs(graph.inputs, seed) for seed in range(count))
    return [{name: array + 0.4 for name, array in inputs.items()} for inputs in drawn]


def calibrated(source, **options):
    """The compilation, and one of the inputs that it was calibrated on."""
    graph = irc.parse(source) if isinstance(source, str) else source
    data = samples(graph)
    return compiled(graph, precision="int8", calibration=data, **options), data[0]


def conv(name, x, channels, kernels, taps=(3, 3), stride=1):
    """The text of a convolution with a bias that keeps the size, but for its stride."""
    format = "NCDHW" if len(taps) == 3 else "NCHW"
    seed, strides = sum(name.encode()), [1, 1] + [stride] * len(taps)
    return f"""
        {name}_w = Const(seed={seed}) : float32{[kernels, channels, *taps]} {format}
        {name}_b = Const(seed={seed + 1}) : float32[{kernels}]
        {name} = Conv{len(taps)}D({x}, {name}_w, {name}_b, strides={strides},
                                  padding="SAME", data_format="{format}")
    """


def network(shape, *statements, outputs="y"):
    format = {4: "NCHW", 5: "NCDHW"}.get(len(shape), "")
    return (
        f"graph g(x: float32{list(shape)} {format}) {{ {' '.join(statements)} return {outputs} }}"
    )


CHAIN = network(
    (1, 8, 12, 12),
    *(conv("first", "x", 8, 16), "r1 = Relu(first)", conv("second", "r1", 16, 16)),
    *("sum = Add(second, r1)", "r2 = Relu(sum)", conv("third", "r2", 16, 8), "y = Relu(third)"),
)
