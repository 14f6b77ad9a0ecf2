"""Prepares the packed weights and the per-channel tables of an int8 convolution."""

from collections.abc import Callable
from functools import cache

import numpy as np

from irc.codegen.tiles import Bias, Filter
from irc.npu.cubes import Buffer, Ref
from irc.npu.pipeline import PER_CHANNEL, Stage, requantization_table
from irc.npu.weights import WeightBlock
from irc.ops import npu
from irc.tensor import Array, DType


def for_kernels(values: Array | tuple[int, ...], total: int, first: int, count: int) -> Array:
    """Return the per-kernel values of `count` kernels from `first`.

    The layer has `total` real kernels, and the padding kernels after them get 0.
    """
    real = np.broadcast_to(values, total)[first : first + count]
    return np.pad(real, (0, count - len(real))).astype(np.int64)


class QuantizedWeights:
    """An int8 convolution's packed weights and bias tables, with the zero points folded in.

    A task multiplies x without subtracting its zero point. So each task's bias subtracts the zero
    point times the sum of the weights that this particular task uses.
    """

    def __init__(
        self,
        name: str,
        op: npu.Conv,
        weights: Callable[[], Array],
        bias: Callable[[], Array] | None,
        plain: Filter,
    ) -> None:
        """`plain` packs the weights unchanged, which suffices if they have no zero point."""
        self._name, self._op = name, op
        self._weights, self._bias, self._plain = weights, bias, plain
        stage = Stage(add=PER_CHANNEL)
        if op.dtype is DType.INT8:
            centres = any(op.filter_zero_points)
            stage = Stage(PER_CHANNEL, PER_CHANNEL, shift=op.shift, centres_weights=centres)
        self.bias = Bias(stage, cache(self._table))
        self.filter: Filter = cache(self._packed)

    def _of(self, values: Array | tuple[int, ...], block: WeightBlock) -> Array:
        return for_kernels(values, block.filter_shape[0], block.first_kernel, block.kernels)

    def _centred(self, block: WeightBlock) -> Array:
        weights = self._weights()
        if any(zero_points := self._op.filter_zero_points):
            weights = weights.reshape(len(weights), -1) - np.array(zero_points, np.int16)[:, None]
        return block.select(weights)

    def _packed(self, block: WeightBlock) -> Ref:
        if not any(self._op.filter_zero_points):
            return self._plain(block)

        # Padding weights must equal the zero point, so that they count as zero.
        def fill(memory: Array) -> None:
            zero_points = self._of(self._op.filter_zero_points, block).reshape(-1, 1, 1, 1)
            block.arrange(self._centred(block) + zero_points, memory)

        return Ref(Buffer(self._name, block.nbytes, fill))

    def _table(self, block: WeightBlock, is_first: bool) -> Ref:
        def fill(memory: Array) -> None:
            addends = self._of(self._bias() if self._bias and is_first else (0,), block)
            if self._op.x_zero_point and block.channels:
                sums = self._centred(block).sum((1, 2, 3), np.int64)
                addends -= self._op.x_zero_point * sums
            if self.bias.stage.multiply is None:
                memory.view(np.int32)[:] = addends
            else:
                zero_points = self._of(self._op.filter_zero_points, block)
                multipliers = self._of(self._op.multipliers, block)
                memory[:] = requantization_table(addends, zero_points, multipliers)

        return Ref(Buffer(f"{self._name} table", block.kernels * self.bias.stage.table_bytes, fill))
