"""A model of the chip's rounding in int8, computed on floats."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from irc.ir.graph import AnyNode
from irc.passes.precision.rounding import Rounding
from irc.passes.quantization.encoding import GREATEST, LEAST, Encoding
from irc.passes.quantization.forms import Form
from irc.passes.quantization.marking import Encodings
from irc.passes.quantization.weights import RoundedLayer
from irc.tensor import DType, Tensor, TensorType


def on_grid(x: Tensor, encoding: Encoding) -> Tensor:
    """Return x as it is after a Quantize and a Dequantize."""
    scale, zero_point = np.float32(encoding.scale), encoding.zero_point
    steps = np.rint(x.values / scale).clip(LEAST - zero_point, GREATEST - zero_point)
    return Tensor(x.type, x.type.dtype.narrow(steps * scale))


@dataclass(frozen=True)
class IntegerRounding:
    """Models the nodes in `forms` in int8, and leaves all other nodes to the model `floats`."""

    floats: Rounding
    forms: Mapping[str, Form]
    encodings: Encodings
    layers: Mapping[str, RoundedLayer]

    @cached_property
    def lossy(self) -> set[str]:
        return {*self.forms, *self.floats.lossy}

    def evaluate(
        self, node: AnyNode, operands: Sequence[Tensor | None], active: Container[str]
    ) -> Tensor:
        if not (form := self.forms.get(node.name)):
            return self.floats.evaluate(node, operands, active)
        grids = self.encodings.by_value
        given = [
            on_grid(x, grids[name])
            if x and name in form.activations and not (name in self.forms and name in active)
            else x
            for name, x in zip(node.inputs, operands, strict=True)
        ]
        if (layer := self.layers.get(node.name)) and (filter := given[1]):
            bias = TensorType(DType.FLOAT32, layer.bias.shape)
            real = filter.type.dtype.narrow(layer.weights.real)
            given[1:3] = Tensor(filter.type, real), Tensor(bias, layer.bias)
        result: Tensor = node.op.evaluate(given)
        return on_grid(result, grids[node.name]) if node.name in grids else result
