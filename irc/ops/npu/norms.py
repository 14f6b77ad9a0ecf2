"""A layer norm over a single axis, which layout assignment can move to any position."""

from irc.ops.base import constraint, operator
from irc.ops.common_constraints import AlongAxis
from irc.ops.norms import MaybeType, Standardization
from irc.ops.shapes import along
from irc.ops.traits import AlongOneAxis
from irc.tensor import Array, Tensor, TensorType


@operator
class AxisNorm(Standardization, AlongAxis, AlongOneAxis):
    """Normalizes x along `axis` to mean 0 and variance 1, then multiplies by the vector gamma and
    adds the vector beta.
    """

    along_channels = True

    @constraint("norm-parameters", needs=["axis-range"])
    def parameters_fit(self, x: TensorType, gamma: MaybeType, beta: MaybeType) -> str | None:
        """Each parameter must be a vector of floats, as long as the axis."""
        for given in filter(None, (gamma, beta)):
            if not (given.dtype.is_float and x.has_rank and given.shape == (x.shape[self.axis],)):
                return f"x is {x} and a parameter is {given}"
        return None

    def reference(
        self, x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None
    ) -> Array:
        axis = self.axis % x.type.rank
        y, shape = self.standardized(x.values, (axis,)), along(axis, -1, x.type.rank)
        y = y * gamma.values.reshape(shape) if gamma else y
        return y + beta.values.reshape(shape) if beta else y
