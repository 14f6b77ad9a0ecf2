"""Conv3D, which follows the CANN operator of that name, and its 2-D counterpart, Conv2D."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from irc.diagnostics import Diagnostic, listing, suggestion
from irc.ops import window
from irc.ops.base import Ints, Op, Unreadable, attributes, constraint, operator
from irc.ops.correlate import correlate
from irc.ops.traits import ChannelsFirst, Product, Reach, Types
from irc.ops.window import SAME, VALID, Window
from irc.tensor import INT64_MAX, UNKNOWN_DIM, Array, DType, Format, Tensor, TensorType

BIAS_DTYPES = {
    DType.FLOAT16: DType.FLOAT16,
    DType.BFLOAT16: DType.BFLOAT16,
    DType.FLOAT32: DType.FLOAT32,
    DType.HIFLOAT8: DType.FLOAT32,
    DType.INT8: DType.INT32,
}
MAX_DILATIONS = {"D": 1_000_000, "H": 255, "W": 255}  # These are CANN's limits for Conv3D.
_WINDOW_RULES = ("strides-positive", "dilations-range", "pads-nonnegative", "data-format-matches-x")
_GEOMETRY_RULES = (
    "x-rank",
    "filter-rank",
    "dim-value",
    "filter-format",
    "kernel-size",
    "int64-overflow",
)


@attributes
class Convolution(Product, ChannelsFirst):
    """Output channel `j` reads only the input channels of its group. If `groups` is 1, the group
    count is the channels of x divided by the filter's. `padding` overrides `pads`. `offset_w`,
    `offset_x`, and the N and C entries of `strides` and `dilations` have no effect. int8 inputs
    give an int32 result.
    """

    strides: Ints | None = None
    pads: Ints | None = None
    dilations: Ints = ()
    groups: int = 1
    data_format: str = ""
    offset_x: int = 0
    padding: str | None = None

    axes: ClassVar[str]  # The letters of the spatial axes, such as "DHW".
    max_dilations: ClassVar[Mapping[str, int]]
    judges_malformed_types = True  # The constraints below report invalid dims and ranks themselves.

    @classmethod
    @functools.cache
    def formats(cls) -> tuple[Format, Format, Format]:
        """Return three formats: channels-first, channels-last, and the filter's, as in DHWCN."""
        return Format(f"NC{cls.axes}"), Format(f"N{cls.axes}C"), Format(f"{cls.axes}CN")

    @classmethod
    def terms(cls) -> Mapping[str, object]:
        first, last, kernels_last = cls.formats()
        return {
            "rank": len(cls.axes) + 2,
            "axes": listing(cls.axes, "and"),
            "first": first,
            "last": last,
            "kernels_last": kernels_last,
            "pad_lengths": listing(window.pad_lengths(len(cls.axes))),
            "dilation_ranges": ", ".join(f"{a} in 1..{n}" for a, n in cls.max_dilations.items()),
        }

    @property
    def rank(self) -> int:
        return len(self.axes) + 2

    @property
    def spatial_strides(self) -> Ints:
        return window.spatial(self.strides or (), self.data_format)

    @property
    def spatial_dilations(self) -> Ints:
        return window.spatial(self.dilations, self.data_format)

    def windows(self, x: TensorType, filter: TensorType) -> list[Window]:
        """Return the sliding window of each spatial axis, with its pads resolved."""
        sizes, taps = ([self._dim(type, axis) for axis in self.axes] for type in (x, filter))
        strides, dilations = self.spatial_strides, self.spatial_dilations
        return window.windows(sizes, taps, strides, dilations, self.pads, self.padding)

    def resolved_pads(self, x: TensorType, filter: TensorType) -> Ints:
        """Return the pads before and after each spatial axis. SAME gives -1 for an unknown dim."""
        return window.pads_of(self.windows(x, filter))

    def effective_groups(self, x: TensorType, filter: TensorType) -> int:
        """Return x's channels divided by the filter's, or `groups` if either is unknown or zero."""
        channels = self._channels(x, filter)
        return channels[0] // channels[1] if channels else self.groups

    def infer(
        self,
        x: TensorType,
        filter: TensorType,
        bias: TensorType | None = None,
        offset_w: TensorType | None = None,
    ) -> TensorType:
        sizes = [axis.outputs for axis in self.windows(x, filter)]
        shape = window.arranged(x.format, sizes, x.dim("N"), filter.dim("N"))
        return TensorType(x.dtype.of_products, shape, x.format)

    def reference(
        self, x: Tensor, filter: Tensor, bias: Tensor | None = None, offset_w: Tensor | None = None
    ) -> Array:
        first = Format.channels_first(self.rank)
        maps, kernels = (
            t.values.transpose(t.type.format.permutation_to(first)) for t in (x, filter)
        )
        axes = [axis.sliding for axis in self.windows(x.type, filter.type)]
        groups = self.effective_groups(x.type, filter.type)
        y = correlate(maps, kernels, bias.values if bias else None, axes, groups)
        return y.transpose(first.permutation_to(x.type.format))

    def warnings(self, x: TensorType, filter: TensorType, *_: object) -> Iterator[Diagnostic]:
        """Report attribute values that the specification accepts and then ignores."""
        for name, entries in (("strides", self.strides or ()), ("dilations", self.dilations)):
            by_axis = zip(self.data_format, entries, strict=True)
            if ignored := [f"{n} on {axis}" for axis, n in by_axis if axis in "NC" and n != 1]:
                message = (
                    f"{name} has {listing(ignored, 'and')}, but its N and C entries have no "
                    f'effect; the entries are in the order of data_format, "{self.data_format}"'
                )
                yield Diagnostic(f"{name}-ignored", message, subjects=(name,), severity="warning")
        groups = self.effective_groups(x, filter)
        if "groups" in self.written and groups != self.groups:
            message = (
                f"groups is 1, but x has {x.dim('C')} channels and the filter takes "
                f"{filter.dim('C')}, so {groups} groups are used; write groups={groups}, or give "
                f"the filter {x.dim('C')} input channels"
            )
            yield Diagnostic("groups-inferred", message, subjects=("groups",), severity="warning")

    def reach(self, axis: int, types: Types) -> Reach | None:
        index = window.spatial_index(axis, types[0].format)
        return None if index is None else self.windows(*types[:2])[index].reach

    def on_window(self, axis: int, types: Types, cut: Reach, frames: int) -> list[Op]:
        index = window.spatial_index(axis, types[0].format)
        pads = window.repadded(self.windows(*types[:2]), index, cut.before, cut.after)
        return [replace(self, pads=pads, padding=None)]

    def _dim(self, type: TensorType, axis: str) -> int:
        """Return the size of `axis`, or -1 if the type's rank, format or dim is invalid."""
        readable = type.rank == self.rank and type.format in self.formats()
        return max(type.dim(axis), UNKNOWN_DIM) if readable else UNKNOWN_DIM

    def _channels(self, x: TensorType, filter: TensorType) -> tuple[int, int] | None:
        """Return the input channels of x and of the filter, or None unless both are positive."""
        channels = self._x_dim(x, "C"), self._dim(filter, "C")
        return channels if min(channels) > 0 else None

    def _x_dim(self, x: TensorType, axis: str) -> int:
        return self._dim(x, axis) if x.format in self.formats()[:2] else UNKNOWN_DIM

    def _by_axis(self, x: TensorType, entries: Ints) -> Iterable[tuple[str, int]]:
        """Pair each spatial axis with its entry of `strides` or `dilations`.

        Returns nothing if x's format contradicts `data_format`, since the order is then unclear.
        """
        with contextlib.suppress(Unreadable):  # If x itself is invalid, `data_format` is trusted.
            if x.format in self.formats()[:2] and x.format != self.data_format:
                return ()
        return zip(self.axes, window.spatial(entries, self.data_format), strict=True)

    def _is_empty(self, x: TensorType, filter: TensorType) -> bool:
        return 0 in (*x.shape, filter.dim("N"), filter.dim("C"))

    @constraint("x-rank", otherwise="x is {x}")
    def x_rank(self, x: TensorType) -> bool:
        """x must have $rank dims, or be [-2] for an unknown rank."""
        return not x.has_rank or x.rank == self.rank

    @constraint("filter-rank", otherwise="the filter is {filter}")
    def filter_rank(self, filter: TensorType) -> bool:
        """The filter must have $rank dims, each of which may be -1."""
        return filter.rank == self.rank

    @constraint("dim-value")
    def dim_value(self, x: TensorType, filter: TensorType) -> str | None:
        """Each dim of x and the filter must be a size, or -1 for an unknown one."""
        return " and ".join(
            f"{name} is {type}"
            for name, type in (("x", x), ("the filter", filter))
            if type.rank == self.rank and min(type.shape) < UNKNOWN_DIM
        )

    @constraint("x-format")
    def x_format(self, x: TensorType) -> str | None:
        """The format of x must be $first or $last."""
        return None if x.format in self.formats()[:2] else _wrong_format(x)

    @constraint("filter-format")
    def filter_format(self, filter: TensorType) -> str | None:
        """The format of the filter must be $first, $last or $kernels_last."""
        return None if filter.format in self.formats() else _wrong_format(filter)

    @constraint("x-dtype", otherwise="it is {x.dtype}; Cast it first")
    def x_dtype(self, x: TensorType) -> bool:
        """x must be float16, bfloat16, float32, hifloat8 or int8."""
        return x.dtype in BIAS_DTYPES

    @constraint(
        "filter-dtype",
        needs=["x-dtype"],
        otherwise="x is {x.dtype} and the filter is {filter.dtype}",
    )
    def filter_dtype(self, x: TensorType, filter: TensorType) -> bool:
        """The filter must have the dtype of x."""
        return filter.dtype is x.dtype

    @constraint("dtype-format-row", needs=["x-format", "filter-format", "x-dtype"])
    def dtype_format_row(self, x: TensorType, filter: TensorType) -> str | None:
        """An $first x takes an $first filter; an $last x takes a $kernels_last or $last filter,
        and cannot be hifloat8."""
        first = self.formats()[0]
        if x.dtype is DType.HIFLOAT8 and x.format is not first:
            return f"x is hifloat8 in {x.format}; use {first} for x and the filter"
        if (x.format is first) != (filter.format is first):
            return f"x is {x.format} and the filter is {filter.format}; Transpose one of them"
        return None

    @constraint("kernel-size")
    def kernel_size(self, filter: TensorType) -> str | None:
        """The kernel must have at least one tap on each axis."""
        empty = [axis for axis in self.axes if self._dim(filter, axis) == 0]
        return f"the filter is {filter}, with none on {listing(empty, 'and')}" if empty else None

    @constraint("bias-dtype", needs=["x-dtype"])
    def bias_dtype(self, x: TensorType, bias: TensorType | None) -> str | None:
        """The bias must have the dtype of x, but float32 for hifloat8 and int32 for int8."""
        if bias is None or bias.dtype is BIAS_DTYPES[x.dtype]:
            return None
        return f"x is {x.dtype} and the bias is {bias.dtype}; make it {BIAS_DTYPES[x.dtype]}"

    @constraint("bias-format", otherwise="it is {bias.format}; leave the format out")
    def bias_format(self, bias: TensorType | None) -> bool:
        """The format of the bias must be ND."""
        return bias is None or bias.format is Format.ND

    @constraint("bias-shape")
    def bias_shape(self, filter: TensorType, bias: TensorType | None) -> str | None:
        """The bias must have one dim, with an element for each output channel."""
        if bias is None:
            return None
        kernels = self._dim(filter, "N")
        if bias.rank == 1 and bias.shape[0] >= UNKNOWN_DIM:
            lengths = {bias.shape[0], kernels}
            if len(lengths) == 1 or UNKNOWN_DIM in lengths:
                return None
        return f"its shape is {list(bias.shape)}, not [{kernels}]"

    @constraint("offset-w-type", otherwise="it is {offset_w}")
    def offset_w_type(self, offset_w: TensorType | None) -> bool:
        """offset_w, which has no effect, must be int8 and ND."""
        return offset_w is None or (offset_w.dtype, offset_w.format) == (DType.INT8, Format.ND)

    @constraint("data-format-value")
    def data_format_value(self) -> str | None:
        """data_format must be "$first" or "$last"."""
        known = [format.value for format in self.formats()[:2]]
        if self.data_format in known:
            return None
        return f'it is "{self.data_format}"{suggestion(self.data_format, known)}'

    @constraint("data-format-matches-x", needs=["x-format", "data-format-value"])
    def data_format_matches_x(self, x: TensorType) -> str | None:
        """data_format, which is "$last" by default, must be the format of x."""
        if self.data_format == x.format:
            return None
        verb = "write" if "data_format" in self.attributes() else "add"
        return (
            f'x is {x.format} and data_format is "{self.data_format}"; '
            f'{verb} data_format="{x.format}", with strides and dilations in that order'
        )

    @constraint("strides-required")
    def strides_required(self) -> str | None:
        """strides must be given."""
        return f"it is missing; add strides={[1] * self.rank}" if self.strides is None else None

    @constraint("strides-length", needs=["strides-required"])
    def strides_length(self) -> str | None:
        """strides must have $rank entries, in the order of data_format."""
        return self._wrong_length("strides", self.strides or ())

    @constraint("strides-positive", needs=["strides-length", "data-format-value"])
    def strides_positive(self, x: TensorType) -> str | None:
        """The $axes strides must be at least 1."""
        entries = self._by_axis(x, self.strides or ())
        return " and ".join(f"the {axis} stride is {n}" for axis, n in entries if n < 1)

    @constraint("dilations-length")
    def dilations_length(self) -> str | None:
        """dilations must have $rank entries, in the order of data_format."""
        return self._wrong_length("dilations", self.dilations)

    @constraint("dilations-range", needs=["dilations-length", "data-format-value"])
    def dilations_range(self, x: TensorType) -> str | None:
        """The dilations must be in range: $dilation_ranges."""
        return " and ".join(
            f"the {axis} dilation is {n}"
            for axis, n in self._by_axis(x, self.dilations)
            if not 1 <= n <= self.max_dilations[axis]
        )

    @constraint("pads-required", otherwise='both are missing; add pads=[0] or padding="SAME"')
    def pads_required(self) -> bool:
        """pads must be given, unless padding is "SAME" or "VALID"."""
        # `padding-value` reports a misspelt `padding`, so it is not reported here.
        return self.pads is not None or bool(self.padding)

    @constraint("pads-length", needs=["pads-required"])
    def pads_length(self) -> str | None:
        """pads must have $pad_lengths entries: one for all sides, one for each of $axes, or a
        before and an after for each."""
        if self.pads is None or len(self.pads) in window.pad_lengths(len(self.axes)):
            return None
        return f"it has {len(self.pads)}: {list(self.pads)}"

    @constraint("padding-value")
    def padding_value(self) -> str | None:
        """padding, if it is set, must be "SAME" or "VALID"."""
        if not self.padding or self.padding in (SAME, VALID):
            return None
        return f'it is "{self.padding}"{suggestion(self.padding, (SAME, VALID))}'

    @constraint(
        "pads-nonnegative", needs=["pads-length", "padding-value"], otherwise="pads is {pads}"
    )
    def pads_nonnegative(self, x: TensorType) -> bool:
        """No pad may be negative once the shape of x is known."""
        is_negative = not self.padding and min(self.pads or (), default=0) < 0
        return not (is_negative and x.is_static and x.rank == self.rank)

    @constraint("groups-positive", otherwise="it is {groups}")
    def groups_positive(self) -> bool:
        """groups must be at least 1."""
        return self.groups >= 1

    @constraint("channels-divisible")
    def channels_divisible(self, x: TensorType, filter: TensorType) -> str | None:
        """The channels of x must be a multiple of the filter's."""
        channels = self._channels(x, filter)
        if channels is None or channels[0] % channels[1] == 0:
            return None
        return f"x has {channels[0]} and the filter, {filter}, takes {channels[1]}"

    @constraint("groups-match", needs=["groups-positive", "channels-divisible"])
    def groups_match(self, x: TensorType, filter: TensorType) -> str | None:
        """groups, unless it is 1, must be the channels of x divided by the filter's."""
        channels, implied = self._x_dim(x, "C"), self.effective_groups(x, filter)
        if self.groups not in (1, implied):
            return (
                f"groups is {self.groups}, x has {channels} channels and the filter takes "
                f"{filter.dim('C')}; write groups={implied}, or leave it out"
            )
        if channels > 0 and channels % self.groups:
            return f"groups is {self.groups}, which does not divide the {channels} channels of x"
        return None

    @constraint("groups-out-channels", needs=["channels-divisible"])
    def groups_out_channels(self, x: TensorType, filter: TensorType) -> str | None:
        """The output channels must be a multiple of the group count, given or implied."""
        kernels, groups = self._dim(filter, "N"), self.effective_groups(x, filter)
        channels = self._channels(x, filter)
        if not channels and (groups < 1 or self.groups_match(x, filter)):
            return None
        if kernels == UNKNOWN_DIM or kernels % groups == 0:
            return None
        cause = (
            f" (x has {channels[0]} channels, the filter takes {channels[1]})" if channels else ""
        )
        return f"there are {kernels} output channels and {groups} groups{cause}"

    @constraint("int64-overflow", needs=_WINDOW_RULES)
    def int64_overflow(self, x: TensorType, filter: TensorType) -> str | None:
        """The padded input and the kernel's span must each be at most 2^63 - 1."""
        return " and ".join(
            f"{what} on {axis} is {length}"
            for axis, w in zip(self.axes, self.windows(x, filter), strict=True)
            for what, base, length in (
                ("the input", w.size, w.padded),
                ("the span", w.taps, w.span),
            )
            if base != UNKNOWN_DIM and length > INT64_MAX
        )

    @constraint("zero-tensor", needs=_GEOMETRY_RULES)
    def zero_tensor(self, x: TensorType, filter: TensorType) -> str | None:
        """An empty x or filter must give an empty result, with no axis of negative size."""
        if not self._is_empty(x, filter):
            return None
        for axis, w in zip(self.axes, self.windows(x, filter), strict=True):
            if w.is_known and w.positions < 0:
                return f"x is {x}, and the {axis} of the result would be {w.positions}"
        y = self.infer(x, filter)
        return None if 0 in y.shape else f"x is {x}, the filter is {filter} and the result is {y}"

    @constraint("input-covers-kernel", needs=_GEOMETRY_RULES)
    def input_covers_kernel(self, x: TensorType, filter: TensorType) -> str | None:
        """On each axis the padded input must be at least as long as the kernel's span."""
        if not (x.is_static and filter.is_static) or self._is_empty(x, filter):
            return None
        return "; ".join(
            f"{axis} is {w.padded} with its pads, but {w.taps} taps at dilation {w.dilation} "
            f"span {w.span}: it needs {w.span - w.padded} more"
            for axis, w in zip(self.axes, self.windows(x, filter), strict=True)
            if w.padded < w.span
        )

    def _wrong_length(self, name: str, entries: Ints) -> str | None:
        if len(entries) == self.rank:
            return None
        violation = f"{name} has {len(entries)}: {list(entries)}"
        if len(entries) == len(self.axes) and not self.data_format_value():
            return f"{violation}; write {name}={list(window.arranged(self.data_format, entries))}"
        return violation


@operator
class Conv3D(Convolution):
    """A 3-D convolution: `y[n, j] = bias[j] + sum over c of filter[j, c] * x[n, c]`, where `*`
    correlates (the kernel is not flipped) and padding is zero.

    `pads` is `[head, tail, top, bottom, left, right]`, `[d, h, w]` or one number.
    """

    dilations: Ints = (1, 1, 1, 1, 1)
    data_format: str = "NDHWC"

    axes = "DHW"
    max_dilations = MAX_DILATIONS


@operator
class Conv2D(Convolution):
    """A 2-D convolution, defined like Conv3D without the depth axis. `pads` is `[top, bottom, left,
    right]`, `[h, w]` or one number.
    """

    dilations: Ints = (1, 1, 1, 1)
    data_format: str = "NHWC"

    axes = "HW"
    max_dilations = dict.fromkeys(axes, MAX_DILATIONS["D"])


def _wrong_format(type: TensorType) -> str:
    advice = "; write the format after the dims of its type" if type.format is Format.ND else ""
    return f"it is {type.format}{advice}"
