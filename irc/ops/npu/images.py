"""The operator that shrinks a frame of integer pixels while it converts it."""

from dataclasses import fields, replace

import numpy as np

from irc.ops.base import Floats, Ints, constraint, operator
from irc.ops.interval import Interval
from irc.ops.resize import Resize, Sampling
from irc.ops.shapes import along
from irc.ops.traits import Bounded, Conversion, Operand
from irc.tensor import Array, DType, Tensor, TensorType


@operator
class ResizePixels(Sampling, Conversion, Bounded):
    """`(Resize(x) - mean) / std` for integers, of which only those that are read become floats.

    `mean` and `std` have one entry, or one for each place of the last axis.
    """

    sizes: Ints | None = None
    scales: Floats | None = None
    mean: Floats = (0.0,)
    std: Floats = (1.0,)
    dtype: DType

    @property
    def resize(self) -> Resize:
        return Resize(**{field.name: getattr(self, field.name) for field in fields(Resize)})

    @constraint("resize-target")
    def resize_fits(self, x: TensorType) -> str | None:
        """The attributes must suit a Resize of x, and mean and std its last axis."""
        fits = x.is_static and x.rank and not self.resize.violations([x.with_dtype(self.dtype)])
        if fits and {len(self.mean), len(self.std)} <= {1, self.infer(x).shape[-1]}:
            return None
        return f"x is {x} and the attributes are {self.attributes()}"

    @constraint("x-dtype")
    def only_floats_are_blended(self, x: TensorType) -> str | None:
        """x must hold integers, and dtype must be float32."""
        return None if x.dtype.is_integer and self.dtype is DType.FLOAT32 else f"x is {x}"

    def infer(self, x: TensorType) -> TensorType:
        return self.resize.infer(x).with_dtype(self.dtype)

    def taps(self, x: TensorType) -> dict[int, list[tuple[Array, Array]]]:
        """Return each resized axis's taps, without those whose weights are all zero."""
        resize = self.resize
        axes = sorted(resize.named_axes(x))
        return {axis: [tap for tap in resize.taps(x, axis) if tap[1].any()] for axis in axes}

    def reference(self, x: Tensor) -> Array:
        y = x.array
        for axis, taps in self.taps(x.type).items():
            if len(taps) == 1:  # A whole, odd factor only picks pixels, which can stay integers.
                y = y.take(taps[0][0], axis)
            else:
                shape = along(axis, -1, y.ndim)
                terms = (y.take(i, axis) * weights.reshape(shape) for i, weights in taps)
                y = sum(terms, next(terms))
        # Rows of whole pixels make numpy's loops long.
        rows = y.astype(np.float32, copy=False).reshape(-1, np.prod(y.shape[-2:]))
        mean, std = (
            np.tile(np.array(each, np.float32), rows.shape[1] // len(each))
            for each in (self.mean, self.std)
        )
        return ((rows - mean) / std).reshape(y.shape)

    def bounds(self, x: Operand) -> Interval:
        if self.mode == "cubic":  # Its weights can be negative, so that it overshoots.
            return Interval()
        ends = np.array([[x.range.low], [x.range.high]])
        return replace(Interval.of((ends - self.mean) / self.std), whole=False)
