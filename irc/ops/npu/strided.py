"""One operator that represents any chain of reshapes, transposes, slices and broadcasts."""

import math

from irc.index_map import IndexMap
from irc.ops.base import Ints, constraint, operator
from irc.ops.traits import Move
from irc.tensor import Array, Format, Shape, Tensor, TensorType


@operator
class Strided(Move):
    """Reads x by nested loops of `sizes`, with strides `steps` from `offset`, into `shape`."""

    shape: Ints
    sizes: Ints
    steps: Ints
    offset: int = 0
    format: Format = Format.ND

    @staticmethod
    def of(map: IndexMap, shape: Shape, format: Format = Format.ND) -> "Strided":
        sizes, steps = (tuple(loop[part] for loop in map.loops) for part in (0, 1))
        return Strided(shape=shape, sizes=sizes, steps=steps, offset=map.offset, format=format)

    @constraint("strided-loops")
    def loops_fit(self, x: TensorType) -> str | None:
        """The loops must stay within x, which is static, and fill the shape."""
        counts = len(self.sizes) == len(self.steps) and min((*self.sizes, *self.shape, 1)) > 0
        if not (counts and x.is_static and math.prod(self.sizes) == math.prod(self.shape)):
            return f"x is {x}, shape is {list(self.shape)} and sizes is {list(self.sizes)}"
        first, last = self.index_map(x).reach
        return None if first >= 0 and last < x.size else f"they read from {first} to {last} of {x}"

    def index_map(self, x: TensorType) -> IndexMap:
        return IndexMap.of(zip(self.sizes, self.steps, strict=True), self.offset)

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, self.shape, self.format)

    def reference(self, x: Tensor) -> Array:
        return self.index_map(x.type).view(x.array).reshape(self.shape)
