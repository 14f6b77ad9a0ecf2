"""Task shapes that are allowed, but exceed any reported from a board or lie at a limit's edge.

These are not modes, and do not affect any mode's evidence. The self-test probes them as well.
"""

from collections.abc import Callable
from functools import lru_cache

from numpy.typing import ArrayLike

from irc.npu.decode import Conv, Cube, Dpu, Element, KernelAxis, Operand, Ppu, TaskBody, decode
from irc.npu.decode.conv import BANK_BYTES, ENTRY_BYTES, MAX_ROW_OFFSET
from irc.npu.decode.dpu import MIN_OPERAND_PIXELS

_LARGEST_POOL = 8


def _on_an_axis(holds: Callable[[KernelAxis], bool]) -> Callable[[Conv | Ppu], bool]:
    return lambda unit: holds(unit.y) or holds(unit.x)


def _has_large_kernel(conv: Conv) -> bool:
    is_direct_float16 = conv.element is Element.FLOAT16 and not conv.filter.depthwise
    return max(conv.y.kernel, conv.x.kernel) > (11 if is_direct_float16 else 7)


def _has_widest_row(conv: Conv) -> bool:
    """Whether the row is so wide that one more pixel would break the rule `wide-row`."""
    return conv.row_offset + conv.pixel_entries - 1 > MAX_ROW_OFFSET


def _fills_data_banks(conv: Conv) -> bool:
    """Whether the features fill their CBUF banks to the last entry."""
    filled = conv.y.size * conv.row_entries * ENTRY_BYTES
    return isinstance(conv.features, Cube) and filled == conv.data_banks * BANK_BYTES


def _has_fewest_weight_banks(conv: Conv) -> bool:
    return not conv.weights_resident and conv.weight_banks == conv.filter.least_banks


def _is_widest(outputs: int) -> Callable[[Ppu], bool]:
    return lambda pool: pool.x.outputs == pool.widest_output == outputs


_OF_CONVOLUTIONS: dict[str, Callable[[Conv], bool]] = {
    "long-stride": _on_an_axis(lambda w: w.stride > 2),
    "long-dilation": _on_an_axis(lambda w: w.dilation > 2),
    "large-kernel": _has_large_kernel,
    "strided-large-kernel": _on_an_axis(lambda w: w.stride > 1 and w.kernel > 5),
    "widest-row": lambda conv: _has_widest_row(conv) and not conv.filter.depthwise,
    "widest-depthwise-row": lambda conv: _has_widest_row(conv) and conv.filter.depthwise,
    "full-data-banks": _fills_data_banks,
    "fewest-weight-banks": _has_fewest_weight_banks,
    "one-tf32-group": lambda conv: conv.element is Element.TF32 and conv.filter.kernels == 16,
}
_OF_POOLS: dict[str, Callable[[Ppu], bool]] = {
    **{f"pool-{outputs}-wide": _is_widest(outputs) for outputs in (64, 32, 16)},
    "pool-int8-64-wide": lambda pool: pool.element is Element.INT8 and pool.x.outputs >= 64,
    "pool-last-row": lambda pool: (
        pool.y.kernel > pool.y.stride > 1 and pool.y.span - pool.y.pad == pool.y.size
    ),
    "pool-longest-stride": _on_an_axis(lambda w: w.stride == _LARGEST_POOL and w.outputs > 1),
    "pool-one-pixel-window": _on_an_axis(
        lambda w: max(w.pad, w.span - w.pad - w.size) == w.kernel - 1 > 0
    ),
}
_OF_TENSOR_OPERANDS: dict[str, Callable[[Dpu], bool]] = {
    "one-pixel-second-task": lambda dpu: dpu.source is not None and dpu.output.area == 1,
    "four-pixel-operand": lambda dpu: dpu.source is None and dpu.output.area == MIN_OPERAND_PIXELS,
}
SHAPES = (*_OF_CONVOLUTIONS, *_OF_POOLS, *_OF_TENSOR_OPERANDS)


def shapes_of(words: ArrayLike) -> frozenset[str]:
    """Return the names of the probed shapes that a task has."""
    return _shapes(decode(words).body)


@lru_cache(maxsize=4096)
def _shapes(body: TaskBody) -> frozenset[str]:
    found = []
    if body.pool:
        found += [name for name, holds in _OF_POOLS.items() if holds(body.pool)]
    if body.conv:
        found += [name for name, holds in _OF_CONVOLUTIONS.items() if holds(body.conv)]
    if (dpu := body.dpu) and dpu.ew.step and dpu.ew.step.source is Operand.TENSOR:
        found += [name for name, holds in _OF_TENSOR_OPERANDS.items() if holds(dpu)]
    return frozenset(found)
