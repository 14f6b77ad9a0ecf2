"""A state of which each step replaces a few elements, at positions known only at run time.

    k_next = IndexPut(k, new, position)     places = npu.Places(position)
                                            k_next = npu.Cache(new, places, clock)

`npu.Places` checks the position and numbers the elements to replace. It is an operator of its own
so that it runs as soon as the position is known, before the step has changed any state.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from irc.diagnostics import error
from irc.index_map import IndexMap
from irc.ops.base import Ints, Op, attributes, constraint, operator
from irc.ops.common_constraints import listed
from irc.ops.indexing import Index, check_indices
from irc.ops.npu.state import Stateful
from irc.ops.traits import Types
from irc.tensor import Array, DType, Format, Shape, Tensor, TensorType


@attributes
class ReorderedState(Op):
    """An operator that views a state in `shape`, permuted by the loops `sizes` and `steps`."""

    shape: Ints
    sizes: Ints
    steps: Ints

    @staticmethod
    def ordered(map: IndexMap, shape: Shape) -> dict[str, Any]:
        """Return the attributes for a view of `shape` that reads the state through `map`."""
        sizes, steps = ([loop[part] for loop in map.loops] for part in (0, 1))
        return {"shape": shape, "sizes": sizes, "steps": steps}

    @constraint("state-order")
    def loops_are_a_permutation(self) -> str | None:
        """The loops must visit each element of the shape once."""
        counts = len(self.sizes) == len(self.steps) and min((*self.sizes, *self.shape, 1)) > 0
        fits = counts and self.map.inverse(math.prod(self.shape))
        return None if fits else f"they are {self.sizes} and {self.steps} for {list(self.shape)}"

    @property
    def map(self) -> IndexMap:
        return IndexMap.of(zip(self.sizes, self.steps, strict=True))


@operator
class Places(ReorderedState):
    """The flat indices, in the state, of the elements that `x[indices]` picks from x of `shape`.

    An index outside its axis is the error `gather-index`. A negative one counts from the end only
    with `from_end`.
    """

    from_end: bool = True

    @constraint("indices-dtype", needs=["state-order"])
    def indices_fit(self, indices: Types) -> str | None:
        """The indices must suit an x of the shape, as in Index."""
        return listed(indices) if Index().violations([self._numbers, *indices]) else None

    @property
    def _numbers(self) -> TensorType:
        return TensorType(DType.INT64, self.shape)

    def infer(self, *indices: TensorType) -> TensorType:
        return Index().infer(self._numbers, *indices)

    def reference(self, *indices: Tensor) -> Array:
        indexed, rest = self.shape[: len(indices)], self.shape[len(indices) :]
        for index, size in zip(indices, indexed, strict=True):
            if (
                stray := index.array[(index.array < -size * self.from_end) | (index.array >= size)]
            ).size:
                raise error("gather-index", f"the position {stray[0]} is outside a cache of {size}")
        rows = np.ravel_multi_index([index.array for index in indices], indexed, mode="wrap")
        return self.map.at(
            np.add.outer(rows * math.prod(rest), np.arange(math.prod(rest)).reshape(rest))
        )


@operator
class Cache(ReorderedState, Stateful):
    """Writes `updates` into the state at the flat indices `places`, and returns the state. The
    state starts as zeros.
    """

    format: Format = Format.ND

    @constraint("cache-updates")
    def each_update_has_a_place(self, updates: TensorType, places: TensorType) -> str | None:
        """The places must be int64, and as many as the updates."""
        fit = places.dtype is DType.INT64 and places.is_static and places.size == updates.size
        return None if fit else listed([updates, places])

    def infer(self, updates: TensorType, places: TensorType, clock: TensorType) -> TensorType:
        return TensorType(updates.dtype, self.shape, self.format)

    def in_result(self, places: Array) -> Array:
        """Convert flat indices into the state to flat indices into this operator's result."""
        back = self.map.inverse(size := math.prod(self.shape))
        assert back
        check_indices(self.name, places, size)
        return back.at(places.ravel())

    def advance(self, held: Array | None, *operands: Any) -> tuple[Array, Array | None]:
        updates, places, _ = operands
        cache = np.zeros(self.shape, updates.array.dtype) if held is None else held.copy()
        cache.put(self.in_result(places.array), updates.array)
        return cache, cache
