"""Prepares the packed weights and the per-channel tables of an int8 convolution."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from irc.codegen.tiles import Bias, Filter
from irc.npu.cubes import Buffer, Ref
from irc.npu.pipeline import PER_CHANNEL, Stage, requantization_table
from irc.npu.weights import WeightBlock
from irc.tensor import Array


class Quantization(NamedTuple):
    """The zero points of an int8 convolution, and the `multipliers / 2**shift` of its sums.

    The sequences have a value for each kernel, or one for all.
    Without a shift, the sums stay int32.
    """

    x_zero_point: int
    multipliers: Array | tuple[int, ...]
    shift: int | None
    filter_zero_points: Array | tuple[int, ...] = (0,)

    def packed(
        self, name: str, weights: Callable[[], Array], bias: Callable[[], Array] | None = None
    ) -> tuple[Filter, Bias]:
        """Return the packed weights and the bias tables, with the zero points folded in.

        A task multiplies x without subtracting its zero point. So each task's bias subtracts the
        zero point times the sum of the weights that this particular task uses.
        """
        centres = any(self.filter_zero_points)
        stage = Stage(add=PER_CHANNEL)
        if self.shift is not None:
            stage = Stage(PER_CHANNEL, PER_CHANNEL, shift=self.shift, centres_weights=centres)

        def centred(block: WeightBlock) -> Array:
            kernels = weights().reshape(block.filter_shape[0], -1)
            zero_points = np.array(self.filter_zero_points, np.int16)[:, None]
            return block.select(kernels - zero_points if centres else kernels)

        def fill_weights(block: WeightBlock, memory: Array) -> None:
            # Padding weights must equal the zero point, so that they count as zero.
            zero_points = _for_kernels(self.filter_zero_points, block).astype(np.int8)
            block.arrange(centred(block) + zero_points.reshape(-1, 1, 1, 1), memory)

        def fill_table(block: WeightBlock, is_first: bool, memory: Array) -> None:
            addends = _for_kernels(bias() if bias and is_first else (0,), block)
            if self.x_zero_point and block.channels:
                addends -= self.x_zero_point * centred(block).sum((1, 2, 3), np.int64)
            if self.shift is None:
                memory.view(np.int32)[:] = addends
            else:
                columns = (
                    _for_kernels(x, block) for x in (self.filter_zero_points, self.multipliers)
                )
                memory[:] = requantization_table(addends, *columns)

        def filter(block: WeightBlock) -> Ref:
            return Ref(Buffer(name, block.nbytes, partial(fill_weights, block)))

        def table(block: WeightBlock, is_first: bool) -> Ref:
            size = block.kernels * stage.table_bytes
            return Ref(Buffer(f"{name} table", size, partial(fill_table, block, is_first)))

        return cache(filter), Bias(stage, cache(table))


def _for_kernels(values: Array | tuple[int, ...], block: WeightBlock) -> Array:
    """Return the per-kernel values of a block's kernels. The padding kernels get 0."""
    real = np.broadcast_to(values, block.filter_shape[0])[block.first_kernel :][: block.kernels]
    return np.pad(real, (0, block.kernels - len(real))).astype(np.int64)
