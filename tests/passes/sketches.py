"""Graphs that are built node by node, for tests that draw them at random."""

import itertools

import numpy as np

import irc
from irc import ops
from irc.ir.graph import Graph
from irc.ops import window
from irc.ops.sources import Data
from irc.tensor import DType, Format, TensorType


class Sketch:
    def __init__(self, shape, dtype=DType.FLOAT32):
        self.graph = Graph("g")
        self._numbers = itertools.count()
        self.x = self.graph.add("x", Data(type=TensorType(dtype, tuple(shape))), [])

    def add(self, op, *inputs):
        return self.graph.add(f"v{next(self._numbers)}", op, [node.name for node in inputs])

    def const(self, values, dtype=DType.FLOAT32, format=Format.ND):
        return self.add(ops.Const.of(dtype.narrow(np.asarray(values)), format, dtype))

    def weights(self, *shape, format=Format.ND):
        values = np.random.default_rng(shape).standard_normal(shape) / np.sqrt(np.prod(shape))
        return self.const(values, format=format)

    def reshape(self, x, *shape, format=Format.ND):
        return self.add(ops.Reshape(shape=shape, format=format), x)

    def transpose(self, x, *perm, format=Format.ND):
        return self.add(ops.Transpose(perm=perm, format=format), x)

    def slice(self, x, axis, start, end, step=1):
        return self.add(ops.Slice(starts=(start,), ends=(end,), axes=(axis,), steps=(step,)), x)

    def conv(self, x, kernels, taps=1, stride=1, dilation=1, pads=(0,)):
        """A convolution of a channels-last map, between transposes as TensorFlow exports it."""
        rank = x.type.rank
        first = Format.channels_first(rank)
        op = (ops.Conv3D if rank == 5 else ops.Conv2D)(
            strides=window.arranged(first, [stride] * (rank - 2)),
            dilations=window.arranged(first, [dilation] * (rank - 2)),
            pads=pads,
            data_format=first.value,
        )
        filter = self.weights(kernels, x.type.shape[-1], *[taps] * (rank - 2), format=first)
        x = self.transpose(x, 0, rank - 1, *range(1, rank - 1), format=first)
        return self.transpose(self.add(op, x, filter), 0, *range(2, rank), 1)

    def returning(self, *results):
        self.graph.set_outputs(node.name for node in results)
        return self.graph.pruned()


def host_operators(graph, **options):
    return [step["operator"] for step in irc.compile(graph, **options).summary()["host_steps"]]
