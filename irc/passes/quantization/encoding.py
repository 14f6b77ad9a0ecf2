"""The scale and zero point with which a tensor's int8 values represent real numbers."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from irc.ir.graph import AnyNode, Graph
from irc.ops import Dequantize, Quantize
from irc.tensor import DType, Tensor

LEAST, GREATEST = -128, 127
LEAST_SCALE = float(np.finfo(np.float32).tiny)


class Encoding(NamedTuple):
    """An integer q stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int

    @staticmethod
    def covering(low: float, high: float, symmetric: bool = False) -> Encoding:
        """The finest encoding that covers this range and holds zero exactly, as padding needs."""
        low, high = min(low, 0.0), max(high, 0.0)
        step = max(-low, high) / GREATEST if symmetric else (high - low) / (GREATEST - LEAST)
        scale = float(np.float32(max(step or 1 / GREATEST, LEAST_SCALE)))
        return Encoding(scale, 0 if symmetric else LEAST - round(low / scale))

    @staticmethod
    def of(op: Quantize | Dequantize, integers: DType) -> Encoding | None:
        """Return the operator's encoding, if it is int8 with a single scale and zero point."""
        if integers is not DType.INT8 or len({*op.scale}) > 1 or len({*op.zero_point}) > 1:
            return None
        scale = float(np.float32(op.scale[0]))
        return Encoding(scale, op.zero_point[0]) if 0 < scale < math.inf else None

    def quantize(self) -> Quantize:
        return Quantize(scale=(self.scale,), zero_point=(self.zero_point,))

    def dequantize(self, dtype: DType) -> Dequantize:
        return Dequantize(scale=(self.scale,), zero_point=(self.zero_point,), dtype=dtype)

    def round(self, x: Tensor) -> Tensor:
        """Return x as it is after a Quantize and a Dequantize."""
        scale, zero_point = np.float32(self.scale), self.zero_point
        steps = np.rint(x.values / scale).clip(LEAST - zero_point, GREATEST - zero_point)
        return Tensor(x.type, x.type.dtype.narrow(steps * scale))

    def saturates_at(self, low: float | None, high: float | None) -> bool:
        """Whether saturation to int8 already clamps to these bounds, so that no Clip is needed."""
        below = low is None or low / self.scale + self.zero_point < LEAST + 0.5
        return below and (high is None or high / self.scale + self.zero_point > GREATEST - 0.5)


class Quantized(NamedTuple):
    """A node of int8 values, with their encoding."""

    node: AnyNode
    encoding: Encoding


def has_quantized_values(graph: Graph) -> bool:
    """Whether the graph came quantized, and so needs no calibration."""
    return any(isinstance(node.op, Quantize) and not graph.is_constant(node.name) for node in graph)
