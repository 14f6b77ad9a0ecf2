"""Traits: base classes through which passes handle a whole kind of operator alike.

`Elementwise`, in elementwise.py, is also a trait.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

from irc.index_map import IndexMap
from irc.ops.base import Op
from irc.ops.interval import Interval
from irc.tensor import Shape, TensorType

Types: TypeAlias = Sequence[TensorType]  # The types of the operands that are present, in order.


class Reach(NamedTuple):
    """The sliding window of input frames that each output reads along one axis.

    The input frames are first spread `upsampling` positions apart. Output `o` then reads `span`
    positions, starting at `o * stride - before`. A negative pad crops.
    """

    span: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0
    upsampling: int = 1
    # What the padding holds: "constant" (`value`), "edge" or "reflect", as in Pad.
    border: str = "constant"
    value: float = 0.0
    # An "edge" border cycles through this many outermost frames, to suit a dilated window.
    spacing: int = 1

    def results(self, frames: int) -> int:
        places = self.before + (frames - 1) * self.upsampling + 1 + self.after
        return (places - self.span) // self.stride + 1


class Steppable(Op):
    """An operator that can run a few frames at a time, by describing how it acts along an axis.

    If both `result_axis` and `reach` return None for an axis, the operator needs all of that axis
    at once.
    """

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        """Return the result axis that `axis` of operand number `position` becomes.

        Returns None unless the operator treats each frame along that axis independently.
        """
        return None

    def resized(self, axis: int, size: int, types: Types) -> Op:
        """Return this operator adjusted to give `size` frames on the result's `axis`.

        Only operators whose attributes hold the output shape need to override this.
        """
        return self

    def reach(self, axis: int, types: Types) -> Reach | None:
        """Return the window with which the operator slides along `axis` of its first operand.

        The axis keeps its position in the result. Returns None if the operator does not slide.
        """
        return None

    def on_window(self, axis: int, types: Types, cut: Reach, frames: int) -> list[Op]:
        """Return operators that, applied in order, compute this one on a slice of a long axis.

        The slice has `frames` frames along `axis`, and is padded as `cut` says.
        """
        raise NotImplementedError


class Move(Steppable):
    """A data-movement operator: each output element is an input element, or a constant fill."""

    @property
    def only_moves(self) -> bool:
        """Whether these attributes only move data. A linear Resize, for example, computes."""
        return True

    @property
    def fills(self) -> bool:
        """Whether some outputs are a constant instead of an input element, as Pad's border is."""
        return False

    def moved_inputs(self, count: int) -> range:
        """Return the positions of the inputs that supply data, as opposed to indices."""
        return range(1)

    def index_map(self, x: TensorType) -> IndexMap | None:
        """Return the strided pattern in which the result reads `x`, or None if there is none.

        `x` must be static and not empty.
        """
        return None


class View(Move):
    """A move that uses each input element exactly once, so that it can be a strided view."""


class Conversion(Steppable):
    """An operator that converts each element to another dtype or encoding, such as Cast."""


class ChannelsFirst(Steppable):
    """An operator that requires its channels on axis 1, once formats have been canonicalized."""

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return 0 if (axis, position) == (0, 0) else None


class Permutable(Steppable):
    """An operator that works on any permutation of its input, if its attributes are renumbered."""

    # Whether the NPU needs the operator's one named axis to be laid out as the channels.
    along_channels: ClassVar[bool] = False

    def named_axes(self, x: TensorType) -> Shape:
        """Return the axes that the operator acts along. Others may be split or merged."""
        raise NotImplementedError

    def renumbered(self, x: TensorType, axes: Mapping[int, int], rank: int) -> Op:
        """Return this operator for `x` rearranged into `rank` axes.

        `axes` maps each named axis to its new position. The new operator's result also has `rank`
        axes.
        """
        raise NotImplementedError

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return None if position or axis in self.named_axes(types[0]) else axis


class AlongOneAxis(Permutable):
    """A permutable operator that acts along the one axis in its `axis` attribute, if set."""

    axis: int | None

    def named_axes(self, x: TensorType) -> Shape:
        return () if self.axis is None else (self.axis % x.rank,)

    def renumbered(self, x: TensorType, axes: Mapping[int, int], rank: int) -> Op:
        return self if self.axis is None else replace(self, axis=axes[self.axis % x.rank])


class Operand(NamedTuple):
    type: TensorType
    range: Interval


class Bounded(Op):
    """An operator that can bound its result for range analysis. Plain moves do not need this."""

    def bounds(self, *operands: Any, **named: Any) -> Interval:
        """Return the range of the result, given an `Operand` for each input.

        If one value is used for two inputs, as in x * x, both get the same `Operand` object.
        """
        raise NotImplementedError


class Selecting(Bounded):
    """An operator, such as a maximum, each of whose outputs is one of x's elements."""

    def bounds(self, x: Operand) -> Interval:
        return x.range


class Averaging(Bounded):
    """An operator each of whose outputs is a mean of x's elements, possibly with zero padding."""

    def bounds(self, x: Operand) -> Interval:
        return x.range.summed(1) | Interval(0, 0)


class Product(Op):
    """An operator that sums products of its first two operands: a convolution or a MatMul."""


def is_move(op: Op) -> bool:
    return isinstance(op, Move) and op.only_moves
