"""The attributes and rules that pools and transposed convolutions share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from irc.data.limits import MAX_WINDOW
from irc.diagnostics import listing
from irc.ops import window
from irc.ops.base import Ints, attributes, constraint
from irc.ops.traits import ChannelsFirst
from irc.tensor import Format, TensorType

Self = TypeVar("Self", bound="Windowed")

WINDOW_RULES = (
    "x-format",
    "data-format-matches-x",
    "window-lists",
    "pads-length",
    "pads-nonnegative",
    "padding-value",
)


@attributes
class Windowed(ChannelsFirst):
    """The attributes have the same names as Conv3D's, but all have defaults, and `data_format`
    defaults to x's format. `padding` overrides `pads`. "SAME_LOWER" is like "SAME", but puts an odd
    pad at the start.
    """

    strides: Ints = (1,)
    pads: Ints = (0,)
    dilations: Ints = (1,)
    padding: str | None = None
    data_format: str | None = None

    axes: ClassVar[str]  # The letters of the spatial axes, such as "DHW".
    # The attributes that have an entry for each axis, with the smallest value allowed in each.
    lists: ClassVar[dict[str, int]]

    @classmethod
    def formats(cls) -> tuple[Format, Format]:
        return Format(f"NC{cls.axes}"), Format(f"N{cls.axes}C")

    @classmethod
    def terms(cls) -> Mapping[str, object]:
        return {
            "rank": len(cls.axes) + 2,
            "axes": listing(cls.axes, "and"),
            "formats": listing(cls.formats()),
            "lists": listing(cls.lists, "and"),
            "most": MAX_WINDOW,
            "pad_lengths": listing(window.pad_lengths(len(cls.axes))),
        }

    def spatial(self, entries: Ints, x: TensorType) -> Ints:
        """Expand a list attribute, such as `strides`, to one entry for each spatial axis."""
        if len(entries) > len(self.axes):
            return window.spatial(entries, x.format)
        return entries * (len(self.axes) // len(entries))

    def channels_first(self: Self, x: TensorType) -> Self:
        """Return the equivalent operator for `x` transposed to a channels-first format."""
        first = self.formats()[0]
        changes: dict[str, Any] = {"data_format": first.value}
        for name in self.lists:
            if len(entries := getattr(self, name)) == len(first):
                changes[name] = tuple(entries[axis] for axis in x.format.permutation_to(first))
        return replace(self, **changes)

    @constraint("x-format", otherwise="x is {x}")
    def x_has_a_format(self, x: TensorType) -> bool:
        """x must have $rank dims and the format $formats, written after the dims of its type."""
        return x.format in self.formats() and (x.rank == len(self.axes) + 2 or not x.has_rank)

    @constraint(
        "data-format-matches-x",
        needs=["x-format"],
        otherwise='x is {x.format} and data_format is "{data_format}"',
    )
    def data_format_matches_x(self, x: TensorType) -> bool:
        """data_format, if it is given, must be the format of x."""
        return self.data_format in (None, x.format)

    @constraint("window-lists", needs=["data-format-matches-x"])
    def lists_fit(self, x: TensorType) -> str | None:
        """$lists must each have $rank entries in the order of x's format, or one for each of
        $axes, or one for all of those. They cannot act on N or C, and none may exceed $most."""
        for name, least in self.lists.items():
            entries = getattr(self, name)
            if len(entries) not in (1, len(self.axes), len(self.axes) + 2):
                return f"{name} is {list(entries)}"
            spatial = self.spatial(entries, x)
            if min(spatial) < least or max(spatial) > MAX_WINDOW:
                return f"{name} is {list(entries)}, but each must be from {least} to {MAX_WINDOW}"
            in_full = window.arranged(x.format, spatial, least, least)
            if len(entries) == len(in_full) and entries != in_full:
                return f"x is {x.format} and {name} is {list(entries)}: N and C must be {least}"
        return None

    @constraint("pads-length", otherwise="pads is {pads}")
    def pads_fit(self) -> bool:
        """pads must have $pad_lengths entries: one for all sides, one for each of $axes, or a
        before and an after for each."""
        return len(self.pads) in window.pad_lengths(len(self.axes))

    @constraint("pads-nonnegative", otherwise="pads is {pads}")
    def pads_are_not_negative(self) -> bool:
        """No pad may be negative."""
        return min(self.pads, default=0) >= 0

    @constraint("padding-value", otherwise='it is "{padding}"')
    def padding_is_known(self) -> bool:
        """padding, if it is set, must be "SAME", "SAME_LOWER" or "VALID"."""
        return not self.padding or self.padding in (window.SAME, window.SAME_LOWER, window.VALID)
