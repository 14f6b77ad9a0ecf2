"""Pad, BroadcastTo and Tile, which enlarge a tensor with a border or with copies of itself."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from irc.index_map import IndexMap, row_major_steps
from irc.ops.base import Ints, Op, attributes, choice, constraint, operator
from irc.ops.common_constraints import not_an_element
from irc.ops.interval import Interval
from irc.ops.shapes import broadcast, with_dims
from irc.ops.traits import Bounded, Move, Operand, Permutable, Reach, Types
from irc.tensor import Array, Format, Shape, Tensor, TensorType


@attributes
class Bordering(Op):
    """`mode` sets what the border holds: `value` ("constant"), the outermost element ("edge"), a
    mirror image about that element ("reflect"), or the opposite end of x ("wrap").
    """

    mode: str = choice("pad-mode", "constant", "edge", "reflect", "wrap", default="constant")
    value: float = 0.0

    @constraint("pad-value")
    def value_fits(self, x: TensorType) -> str | None:
        """Unless x holds floats, the value of a constant border must be one of its dtype."""
        return not_an_element(self.value, x) if self.mode == "constant" else None


@operator
class Pad(Bordering, Move, Permutable, Bounded):
    """Adds a border to x. `pads` gives the amounts before and after the first axis, then those of
    the second, and so on.
    """

    pads: Ints

    @constraint("pads-length", otherwise="pads is {pads} and x is {x}")
    def each_axis_has_two_pads(self, x: TensorType) -> bool:
        """pads must have two entries, before and after, for each axis of x."""
        return len(self.pads) == 2 * x.rank if x.has_rank else len(self.pads) % 2 == 0

    @constraint("pads-nonnegative", otherwise="pads is {pads}")
    def pads_are_not_negative(self) -> bool:
        """No pad may be negative; Slice crops."""
        return min(self.pads, default=0) >= 0

    @constraint("pad-empty", needs=["pads-length"], otherwise="x is {x}")
    def border_has_a_source(self, x: TensorType) -> bool:
        """Only a constant can pad an empty axis."""
        return self.fills or all(
            dim or not any(p) for dim, p in zip(x.shape, self.pairs, strict=False)
        )

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(self.pads[::2], self.pads[1::2], strict=True))

    @property
    def fills(self) -> bool:
        return self.mode == "constant"

    def index_map(self, x: TensorType) -> IndexMap | None:
        return None if any(self.pads) else IndexMap.identity(x.size)

    def named_axes(self, x: TensorType) -> Shape:
        return tuple(axis for axis, pair in enumerate(self.pairs) if any(pair))

    def renumbered(self, x: TensorType, axes: Mapping[int, int], rank: int) -> Op:
        pairs = {new: self.pairs[old] for old, new in axes.items()}
        return replace(self, pads=sum((pairs.get(axis, (0, 0)) for axis in range(rank)), ()))

    def infer(self, x: TensorType) -> TensorType:
        if not x.has_rank:
            return x
        dims = zip(x.shape, self.pairs, strict=True)
        return x.with_shape(tuple(dim if dim < 0 else dim + sum(pair) for dim, pair in dims))

    def reference(self, x: Tensor) -> Array:
        if not any(self.pads):
            return x.array
        options: dict[str, Any] = {"mode": self.mode}
        if self.mode == "constant":
            options["constant_values"] = x.type.dtype.narrow(np.array(self.value))
        return np.pad(x.array, self.pairs, **options)

    def bounds(self, x: Operand) -> Interval:
        return x.range | Interval.of([self.value]) if self.fills else x.range

    def reach(self, axis: int, types: Types) -> Reach | None:
        before, after = self.pairs[axis]
        reach = Reach(before=before, after=after, border=self.mode, value=self.value)
        return None if self.mode == "wrap" else reach

    def on_window(self, axis: int, types: Types, cut: Reach, frames: int) -> list[Op]:
        rest = replace(self, pads=(*self.pads[: 2 * axis], 0, 0, *self.pads[2 * axis + 2 :]))
        return [rest] if any(rest.pads) else []


@operator
class BroadcastTo(Move):
    """Broadcasts x and `shape` against each other, as ONNX's Expand does."""

    shape: Ints

    @constraint("broadcast", otherwise="x is {x} and shape is {shape}")
    def shapes_broadcast(self, x: TensorType) -> bool:
        """Counting from the last axis, x's dims and shape's must be equal or 1."""
        return min(self.shape, default=0) >= 0 and broadcast([x.shape, self.shape]) is not None

    def index_map(self, x: TensorType) -> IndexMap:
        return IndexMap.broadcasting(x.shape, self.infer(x).shape)

    def infer(self, x: TensorType) -> TensorType:
        shape = broadcast([x.shape, self.shape]) or ()
        return TensorType(x.dtype, shape, x.format if len(shape) == x.rank else Format.ND)

    def reference(self, x: Tensor) -> Array:
        return np.broadcast_to(x.array, self.infer(x.type).shape)

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return axis + self.infer(types[0]).rank - types[0].rank

    def resized(self, axis: int, size: int, types: Types) -> Op:
        return replace(self, shape=with_dims(self.infer(types[0]), [(axis, size)]).shape)


@operator
class Tile(Move):
    """Repeats the whole of x `multiples[i]` times along axis `i`."""

    multiples: Ints

    @constraint("tile-multiples", otherwise="multiples is {multiples} and x is {x}")
    def each_axis_has_a_count(self, x: TensorType) -> bool:
        """multiples must have one count, 0 or more, for each axis of x."""
        one_each = not x.has_rank or len(self.multiples) == x.rank
        return one_each and min(self.multiples, default=0) >= 0

    def index_map(self, x: TensorType) -> IndexMap:
        axes = zip(self.multiples, x.shape, row_major_steps(x.shape), strict=True)
        return IndexMap.of(loop for count, dim, step in axes for loop in ((count, 0), (dim, step)))

    def infer(self, x: TensorType) -> TensorType:
        if not x.has_rank:
            return x
        dims = zip(x.shape, self.multiples, strict=True)
        return x.with_shape(tuple(dim if dim < 0 else dim * count for dim, count in dims))

    def reference(self, x: Tensor) -> Array:
        return np.tile(x.array, self.multiples)

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return axis if self.multiples[axis] == 1 else None
