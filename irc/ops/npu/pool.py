"""The lowered pooling operator that code generation handles."""

import numpy as np

from irc.ops.base import Floats, Ints, constraint, operator
from irc.ops.npu.geometry import Slides
from irc.tensor import Array, Format, Tensor, TensorType


@operator
class Pool(Slides):
    """The maximum of each window. If `divisors` has an entry for each axis, it is instead the
    window's sum divided by their product.
    """

    taps: Ints
    divisors: Floats = ()

    @constraint("pool-window")
    def window_fits(self, x: TensorType) -> str | None:
        """x must be static, the window must be valid for it, and any divisors positive, one an
        axis.
        """
        if x.rank not in (4, 5) or not x.is_static or self.upsampling:
            return f"x is {x}"
        if len(self.divisors) not in (0, x.rank - 2) or not all(d > 0 for d in self.divisors):
            return f"divisors is {list(self.divisors)}"
        return self.misfit(x.shape[2:], self.taps)

    def infer(self, x: TensorType) -> TensorType:
        sizes = (axis.outputs for axis in self.slidings(x.shape[2:], self.taps))
        return TensorType(x.dtype, (*x.shape[:2], *sizes), Format.channels_first(x.rank))

    def reference(self, x: Tensor) -> Array:
        combine, start = (np.add, 0.0) if self.divisors else (np.maximum, x.type.dtype.bounds[0])
        values = x.values
        for index, axis in enumerate(self.slidings(x.type.shape[2:], self.taps)):
            source = np.moveaxis(values, 2 + index, 0)
            result = np.full_like(source, start, shape=(axis.outputs, *source.shape[1:]))
            reaches = (axis.reach(tap, len(source)) for tap in range(self.taps[index]))
            for outputs, inputs in filter(None, reaches):
                combine(result[outputs], source[inputs], out=result[outputs])
            values = np.moveaxis(result, 0, 2 + index)
        return values / float(np.prod(self.divisors)) if self.divisors else values
