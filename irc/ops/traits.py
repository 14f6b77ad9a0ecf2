"""What kind of operator one is, for the passes that treat a whole kind alike.

`Elementwise`, in its own file, is one more trait.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

from irc.index_map import IndexMap
from irc.ops.base import Op
from irc.ops.interval import Interval
from irc.tensor import Shape, TensorType

Types: TypeAlias = Sequence[TensorType]  # of the operands that are given, in order


class Reach(NamedTuple):
    """The frames that each result reads along an axis, whatever the length of that axis.

    Result `o` reads `span` places from `o * stride - before` on, where the frames stand
    `upsampling` places apart. A negative pad crops.
    """

    span: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0
    upsampling: int = 1
    border: str = "constant"  # what the pads hold: `value`, or "edge" or "reflect" as in Pad
    value: float = 0.0
    spacing: int = 1  # "edge" repeats the outermost so many frames, in turn

    def results(self, frames: int) -> int:
        places = self.before + (frames - 1) * self.upsampling + 1 + self.after
        return (places - self.span) // self.stride + 1


class Steppable(Op):
    """It says how it behaves along an axis, so that a long one can pass through it in steps.

    Along an axis with neither a `result_axis` nor a `reach`, it needs all the frames at once.
    """

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        """Where an axis of the operand at `position` goes, if each frame is treated by itself."""
        return None

    def resized(self, axis: int, size: int, types: Types) -> Op:
        """The operator for results with `size` frames on such an axis."""
        return self

    def reach(self, axis: int, types: Types) -> Reach | None:
        """How it slides along an axis of its first operand, which stays in its place."""
        return None

    def on_window(self, axis: int, types: Types, cut: Reach, frames: int) -> list[Op]:
        """The operators that, in turn, slide over just `frames` frames with the pads of `cut`."""
        raise NotImplementedError


class Move(Steppable):
    """It computes nothing: each result is an element of an operand, or a fixed filling."""

    @property
    def only_moves(self) -> bool:
        """False for attributes with which it computes after all, as a linear Resize does."""
        return True

    @property
    def fills(self) -> bool:
        """Whether some results are a number of its own, as a constant border is."""
        return False

    def moved_inputs(self, count: int) -> range:
        """The positions, among `count` inputs, of those whose elements it moves."""
        return range(1)

    def index_map(self, x: TensorType) -> IndexMap | None:
        """How it reads its one input, which is static and not empty, if that is regular."""
        return None


class View(Move):
    """A move that keeps every element once, so that a strided view of its input can be it."""


class Conversion(Steppable):
    """It gives each element again, in another dtype or encoding."""


class ChannelsFirst(Steppable):
    """Its meaning fixes the layout: the channels are axis 1, once formats are canonical."""

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return 0 if (axis, position) == (0, 0) else None


class Permutable(Steppable):
    """It works in any order of its input's axes, once its attributes are renumbered."""

    along_channels: ClassVar[bool] = False  # the NPU needs its one named axis to be the channels

    def named_axes(self, x: TensorType) -> Shape:
        """The axes that it treats specially. Any others may be split or merged."""
        raise NotImplementedError

    def renumbered(self, x: TensorType, axes: Mapping[int, int], rank: int) -> Op:
        """The operator for x in `rank` other axes, with each named axis at `axes[axis]`.

        Its result has that rank too.
        """
        raise NotImplementedError

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return None if position or axis in self.named_axes(types[0]) else axis


class AlongOneAxis(Permutable):
    """A permutable operator whose attribute `axis` names its axis, if it has one."""

    axis: int | None

    def named_axes(self, x: TensorType) -> Shape:
        return () if self.axis is None else (self.axis % x.rank,)

    def renumbered(self, x: TensorType, axes: Mapping[int, int], rank: int) -> Op:
        return self if self.axis is None else replace(self, axis=axes[self.axis % x.rank])


class Operand(NamedTuple):
    type: TensorType
    range: Interval


class Bounded(Op):
    """It declares bounds on its result, for the range analysis. A plain move needs none."""

    def bounds(self, *operands: Any, **named: Any) -> Interval:
        """Given an `Operand` for each input. A value that is given twice is the same object."""
        raise NotImplementedError


class Selecting(Bounded):
    """Each result is one of x's elements, chosen by its value."""

    def bounds(self, x: Operand) -> Interval:
        return x.range


class Averaging(Bounded):
    """Each result is a mean of x's elements, and perhaps of zeros that pad it."""

    def bounds(self, x: Operand) -> Interval:
        return x.range.summed(1) | Interval(0, 0)


class Product(Op):
    """It sums products of its first two operands, as a layer with weights does."""


def is_move(op: Op) -> bool:
    return isinstance(op, Move) and op.only_moves
