"""The Resize operator, with ONNX's interpolation and coordinate modes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction

import numpy as np

from irc.index_map import IndexMap, row_major_steps
from irc.ops.base import Floats, Ints, Op, attributes, choice, constraint, operator
from irc.ops.common_constraints import AlongAxes, not_positive
from irc.ops.indexing import Slice
from irc.ops.shapes import along, spatial_axes, with_dims
from irc.ops.traits import Move, Permutable, Reach, Types
from irc.tensor import INT64_MAX, Array, Shape, Tensor, TensorType, round_up

_FLOAT32_WHOLE = 1 << 24  # float32 holds every integer up to this one exactly.
_CUBIC_COEFFICIENT = -0.75
_TIE = 1e-6  # A position this close to x.5 counts as a tie, to allow for float32's rounding.
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda position: np.ceil(position - np.float64(0.5 + _TIE)),
    "round_prefer_ceil": lambda position: np.floor(position + np.float64(0.5 + _TIE)),
    "floor": np.floor,
    "ceil": np.ceil,
}
INTERPOLATIONS = ("nearest", "linear", "cubic")
_COORDINATE_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
)


@attributes
class Sampling(AlongAxes):
    """The modes are those of ONNX; "linear" on three axes is trilinear.

    With `exclude_outside`, cubic taps past an edge get no weight, instead of reading the edge.
    With `antialias`, a blend that shrinks an axis stretches its filter by the same factor, so that
    every input counts: to halve, the linear taps are 1/8, 3/8, 3/8 and 1/8.
    """

    mode: str = choice("resize-mode", *INTERPOLATIONS, default="nearest")
    coordinate_mode: str = choice(
        "resize-coordinate-mode", *_COORDINATE_MODES, default="half_pixel"
    )
    nearest_mode: str = choice("resize-nearest-mode", *_ROUNDINGS, default="round_prefer_floor")
    cubic_coefficient: float = _CUBIC_COEFFICIENT
    exclude_outside: bool = False
    antialias: bool = False

    @constraint("x-dtype", otherwise="x is {x}")
    def only_floats_are_blended(self, x: TensorType) -> bool:
        """x must have a floating-point dtype, unless mode is "nearest"."""
        return x.dtype.is_float or self.mode == "nearest"


@operator
class Resize(Sampling, Move, Permutable):
    """Resamples x to `sizes`, or by `scales`.

    Each list has an entry for each of `axes`. By default those are all the axes, or the spatial
    ones if the list is shorter by two. If both lists are given, `sizes` sets the shape and `scales`
    sets the sample positions.
    """

    sizes: Ints | None = None
    scales: Floats | None = None

    @constraint("resize-target", needs=["axis-range"])
    def target_is_given(self, x: TensorType) -> str | None:
        """sizes or scales must give a positive number for each resized axis, none of them empty."""
        given = [list(values) for values in (self.sizes, self.scales) if values is not None]
        if not given:
            return "neither is given"
        fits = not any(map(not_positive, given))
        if fits and x.has_rank:
            axes = self._axes(x)
            fits = all(len(values) == len(axes) for values in given)
            fits = fits and not (self.sizes and any(x.shape[axis] == 0 for axis in axes))
        return None if fits else f"x is {x} and the list is {' and '.join(map(str, given))}"

    @constraint(
        "int64-overflow", needs=["resize-target"], otherwise="x is {x} and scales is {scales}"
    )
    def sizes_fit(self, x: TensorType) -> bool:
        """Each dim of the result must be at most 2^63 - 1."""
        return max(self.infer(x).shape, default=0) <= INT64_MAX

    def _axes(self, x: TensorType) -> Shape:
        if self.axes is not None:
            return tuple(axis % x.rank for axis in self.axes)
        every = len(self.sizes or self.scales or ()) == x.rank
        return tuple(range(x.rank)) if every else spatial_axes(x)

    @property
    def only_moves(self) -> bool:
        return self.mode == "nearest"

    def index_map(self, x: TensorType) -> IndexMap | None:
        if not self.only_moves:
            return None
        loops, offset, resized = [], 0, self.named_axes(x)
        for axis, step in enumerate(row_major_steps(x.shape)):
            own: IndexMap | None = IndexMap.identity(x.shape[axis])
            if axis in resized:
                own = IndexMap.fitting(self.nearest_indices(x, axis))
            if own is None:
                return None
            loops += [(size, own_step * step) for size, own_step in own.loops]
            offset += own.offset * step
        return IndexMap.of(loops, offset)

    def named_axes(self, x: TensorType) -> Shape:
        """Return the axes whose size or scale the resize changes."""
        y, scales = self.infer(x), dict(zip(self._axes(x), self.scales or (), strict=False))
        return tuple(a for a in self._axes(x) if (x.shape[a], 1) != (y.shape[a], scales.get(a, 1)))

    def renumbered(self, x: TensorType, axes: Mapping[int, int], rank: int) -> "Resize":
        kept = [self._axes(x).index(axis) for axis in axes]
        sizes = self.sizes and tuple(self.sizes[entry] for entry in kept)
        scales = self.scales and tuple(self.scales[entry] for entry in kept)
        return replace(self, axes=tuple(axes.values()), sizes=sizes, scales=scales)

    def on_axes(self, x: TensorType) -> "Resize":
        """Return the same operator with its `axes` attribute made explicit."""
        return replace(self, axes=self._axes(x))

    def infer(self, x: TensorType) -> TensorType:
        if not x.has_rank:
            return x
        if self.sizes is not None:
            return with_dims(x, zip(self._axes(x), self.sizes, strict=True))
        scaled = zip(self._axes(x), np.array(self.scales, np.float32), strict=True)
        return with_dims(x, ((a, _scaled(x.shape[a], s)) for a, s in scaled if x.shape[a] >= 0))

    def _scale(self, x: TensorType, axis: int) -> float:
        scales = dict(zip(self._axes(x), self.scales or (), strict=False))
        return scales.get(axis, self.infer(x).shape[axis] / x.shape[axis])

    def positions(self, x: TensorType, axis: int) -> Array:
        """Return the fractional input coordinate of each output along `axis`.

        The arithmetic is float32, as in onnxruntime and PyTorch, so that ties round the same way.
        """
        size, count = x.shape[axis], self.infer(x).shape[axis]
        scale = np.float32(self._scale(x, axis))
        index = np.arange(count, dtype=np.float32)
        if scale == 1 or self.infer(x) == x:
            return index
        if self.coordinate_mode == "asymmetric":
            return index / scale
        if count == 1 and self.coordinate_mode in ("align_corners", "pytorch_half_pixel"):
            return index
        if self.coordinate_mode == "align_corners":
            return index * (size - 1) / (count - 1)
        if self.coordinate_mode == "half_pixel_symmetric":
            offset = size / 2 * (1 - count / (scale * size))
            return (offset + (np.arange(count) + 0.5) / scale - 0.5).astype(np.float32)
        return (index + 0.5) / scale - 0.5

    def nearest_indices(self, x: TensorType, axis: int) -> Array:
        """Return the input index that each output along `axis` copies in the "nearest" mode."""
        nearest = _ROUNDINGS[self.nearest_mode](self.positions(x, axis))
        return np.clip(nearest, 0, x.shape[axis] - 1).astype(np.int64)

    def taps(self, x: TensorType, axis: int) -> list[tuple[Array, Array]]:
        """Return an (indices, weights) pair for each tap of linear or cubic interpolation.

        The output along `axis` is the sum over the taps of `x[indices] * weights`.
        """
        position = self.positions(x, axis)
        below = np.floor(position)
        squeeze = min(self._scale(x, axis), 1) if self.antialias else 1
        radius = math.ceil((1 if self.mode == "linear" else 2) / squeeze)
        steps = np.arange(1 - radius, 1 + radius, dtype=np.float32)[:, None]
        indices = np.clip(below + steps, 0, x.shape[axis] - 1)
        distances = np.abs(position - below - steps) * squeeze
        weights = tap_weight(self.mode, distances, self.cubic_coefficient)
        excludes = self.exclude_outside and (self.mode == "cubic" or squeeze < 1)
        if excludes:
            weights = np.where(indices == below + steps, weights, 0)
        if excludes or squeeze < 1:
            weights /= weights.sum(0)
        return list(zip(indices.astype(np.int64), weights, strict=True))

    def reference(self, x: Tensor) -> Array:
        y = x.array if self.mode == "nearest" else x.values
        counts = self.infer(x.type).shape
        # Shrinking axes go first, so that no intermediate is larger than both x and the result.
        for axis in sorted(self._axes(x.type), key=lambda axis: counts[axis] > x.type.shape[axis]):
            if np.array_equal(self.positions(x.type, axis), np.arange(y.shape[axis])):
                continue
            if self.mode == "nearest":
                y = y.take(self.nearest_indices(x.type, axis), axis)
            else:
                shape = along(axis, -1, y.ndim)
                terms = (y.take(i, axis) * w.reshape(shape) for i, w in self.taps(x.type, axis))
                y = sum(terms, next(terms))
        return y

    def resized(self, axis: int, size: int, types: Types) -> Op:
        x = types[0]
        if not self.sizes or axis not in self._axes(x):
            return self
        sizes = zip(self._axes(x), self.sizes, strict=True)
        return replace(self, sizes=tuple(size if a == axis else given for a, given in sizes))

    def reach(self, axis: int, types: Types) -> Reach | None:
        """Return the window that each output reads along `axis`, or None if it varies with length.

        Only resizing by an integer factor, up or down, samples alike at every input length.
        """
        x = types[0]
        scale = self._scale(x, axis)
        up, down = max(round(scale), 1), max(round(1 / scale), 1)
        depends_on_length = self.coordinate_mode == "align_corners" or self.exclude_outside
        if depends_on_length or abs(scale * down / up - 1) > _TIE:
            return None
        # Measure the window from the outputs of one frame in the middle of a long dummy axis.
        x = with_dims(x, [(axis, 8 * down)])
        op, results = self._scaling(x, axis, up, down), np.arange(4 * up, 5 * up)
        if self.only_moves:
            read = [op.nearest_indices(x, axis)]
        else:
            nearest = op.nearest_indices(x, axis)
            read = [np.where(weights, indices, nearest) for indices, weights in op.taps(x, axis)]
        places = np.stack(read)[:, results] * up - results * down
        before, last = round_up(max(-int(places.min()), up - 1), down), max(int(places.max()), 0)
        span = round_up(before + last + 1, down)
        return Reach(span, down, before, span - before + up - down - 1, up, border="edge")

    def on_window(self, axis: int, types: Types, cut: Reach, frames: int) -> list[Op]:
        own = self.reach(axis, types)
        assert own
        x = with_dims(types[0], [(axis, frames)])
        first = (own.before - cut.before) // own.stride
        wanted = Slice(starts=(first,), ends=(first + cut.results(frames),), axes=(axis,))
        return [self._scaling(x, axis, own.upsampling, own.stride), wanted]

    def _scaling(self, x: TensorType, axis: int, up: int, down: int) -> "Resize":
        """Return this resize for an input `x` whose `axis` is to be scaled by `up / down`."""
        sizes = with_dims(self.infer(x), [(axis, x.shape[axis] * up // down)]).shape
        op = replace(self, axes=self._axes(x), sizes=tuple(sizes[a] for a in self._axes(x)))
        halves = self.coordinate_mode == "pytorch_half_pixel" and sizes[axis] == 1
        return replace(op, coordinate_mode="half_pixel") if halves else op


def _scaled(size: int, scale: np.float32) -> int:
    """Return `floor(size * scale)`, in float32 as onnxruntime does unless that is too coarse."""
    exact = size * Fraction(float(scale))
    return int(size * scale if max(size, int(exact)) <= _FLOAT32_WHOLE else exact)


def tap_weight(mode: str, distance: Array, a: float = _CUBIC_COEFFICIENT) -> Array:
    """Return the weight of an input at `distance` from the position that is interpolated.

    `a` is the parameter of Keys's cubic convolution kernel.
    """
    if mode != "cubic":
        return np.maximum(1 - distance, 0) if mode == "linear" else np.ones_like(distance)
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * np.minimum(distance - 2, 0) ** 2
    return np.where(distance <= 1, near, far)
