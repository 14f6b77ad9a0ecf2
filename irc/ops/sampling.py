"""GridSample and RoiAlign, which interpolate a feature map at coordinates given at run time."""

import itertools
import math
from typing import TypeAlias

import numpy as np

from irc.ops.base import Ints, choice, constraint, operator
from irc.ops.common_constraints import OnFloats
from irc.ops.indexing import check_indices
from irc.ops.resize import INTERPOLATIONS, tap_weight
from irc.ops.shapes import agree
from irc.tensor import UNKNOWN_RANK, Array, DType, Format, Tensor, TensorType

Tap: TypeAlias = tuple[Array, Array]  # Each sample's pixel index along one axis, and its weight.

# Coordinates are clamped to this, which is outside any map but still converts to an integer.
_MAX_COORDINATE = 2.0**31
_MAX_SAMPLING_RATIO = 256


@operator
class GridSample(OnFloats):
    """Samples x, which is [N, C, ...], at each point of `grid`, which is [N, ..., coordinates].

    A point lists its coordinates from the last axis to the first. -1 and 1 are the edges of x, or
    with `align_corners` the centres of its outermost pixels.
    """

    mode: str = choice("sample-mode", *INTERPOLATIONS, default="linear")
    padding_mode: str = choice("pad-mode", "zeros", "border", "reflection", default="zeros")
    align_corners: bool = False

    @constraint("grid-type", otherwise="they are {x} and {grid}")
    def grid_fits(self, x: TensorType, grid: TensorType) -> bool:
        """x must be channels first and have pixels. The grid must hold floats, with the rank and
        the batch of x, and a coordinate for each of its spatial axes."""
        dims_agree = not (x.has_rank and grid.has_rank) or (
            x.rank == grid.rank > 2
            and agree(grid.shape[-1], x.rank - 2)
            and agree(x.shape[0], grid.shape[0])
        )
        return dims_agree and grid.dtype.is_float and _is_feature_map(x)

    def infer(self, x: TensorType, grid: TensorType) -> TensorType:
        ranked = x.has_rank and grid.has_rank
        return x.with_shape((*x.shape[:2], *grid.shape[1:-1]) if ranked else UNKNOWN_RANK)

    def reference(self, x: Tensor, grid: Tensor) -> Array:
        pixels, places = np.moveaxis(x.values, 1, -1), grid.values
        batch = np.arange(len(pixels)).reshape(-1, *[1] * (places.ndim - 2))
        axes = [self._taps(places[..., -1 - i], size) for i, size in enumerate(x.type.shape[2:])]
        y = np.zeros((), pixels.dtype)
        for taps in itertools.product(*axes):
            indices, weights = zip(*taps, strict=True)
            corner = (batch, *indices)
            y = y + pixels[corner] * np.prod(weights, axis=0)[..., None]
        return np.moveaxis(y, -1, 1)

    def _taps(self, place: Array, size: int) -> list[Tap]:
        span, start = (size - 1, 0.0) if self.align_corners else (size, -0.5)
        place = np.clip((place + 1) / 2 * span + start, -_MAX_COORDINATE, _MAX_COORDINATE)
        base = np.rint(place) if self.mode == "nearest" else np.floor(place)
        pixel = np.nan_to_num(base).astype(np.int64)
        offsets = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[self.mode]
        return [
            self._inside(pixel + n, tap_weight(self.mode, np.abs(place - base - n)), size)
            for n in offsets
        ]

    def _inside(self, pixel: Array, weight: Array, size: int) -> Tap:
        if self.padding_mode == "zeros":
            weight = weight * ((pixel >= 0) & (pixel < size))
        # Three pixels reflect as 0 1 2 1 0 1 with align_corners, and otherwise as 0 1 2 2 1 0.
        elif self.padding_mode == "reflection":
            period = max(2 * (size - self.align_corners), 1)
            pixel = pixel % period
            pixel = np.where(pixel < size, pixel, period - pixel - (not self.align_corners))
        return np.clip(pixel, 0, size - 1), weight


@operator
class RoiAlign(OnFloats):
    """Pools each box of `rois`, given as (x1, y1, x2, y2), into `output_size` bins. `images` says
    which image of x each box is in.

    A bin is the mean of `sampling_ratio` bilinear samples along each axis; 0 takes about one sample
    for each pixel. In the mode "max" it is, as in ONNX, the greatest weighted pixel of any sample.
    The boxes are multiplied by `spatial_scale`, and shifted back by half a pixel if `aligned` is
    set.
    """

    output_size: Ints
    spatial_scale: float = 1.0
    sampling_ratio: int = 0
    mode: str = choice("sample-mode", "avg", "max", default="avg")
    aligned: bool = True

    @constraint("roi-bins", otherwise="they are {output_size} and {sampling_ratio}")
    def bins_are_usable(self) -> bool:
        """output_size must be a height and a width of at least 1, and sampling_ratio 0 to 256."""
        sized = len(self.output_size) == 2 and min(self.output_size) > 0
        return sized and 0 <= self.sampling_ratio <= _MAX_SAMPLING_RATIO

    @constraint("roi-types", otherwise="they are {x} and {rois} and {images}")
    def inputs_fit(self, x: TensorType, rois: TensorType, images: TensorType) -> bool:
        """x must be [N, C, H, W] and have pixels, rois [R, 4] floats, and images [R] integers."""
        return (
            (x.rank, rois.rank, images.rank) == (4, 2, 1)
            and _is_feature_map(x)
            and agree(rois.shape[1], 4)
            and agree(rois.shape[0], images.shape[0])
            and rois.dtype.is_float
            and images.dtype in (DType.INT32, DType.INT64)
        )

    def infer(self, x: TensorType, rois: TensorType, images: TensorType) -> TensorType:
        return x.with_shape((rois.shape[0], x.shape[1], *self.output_size))

    def reference(self, x: Tensor, rois: Tensor, images: Tensor) -> Array:
        maps, (height, width) = x.values, x.type.shape[2:]
        check_indices(self.name, images.array, len(maps))
        boxes = np.nan_to_num(rois.values * self.spatial_scale).clip(
            -_MAX_COORDINATE, _MAX_COORDINATE
        )
        pooled = []
        for image, (x1, y1, x2, y2) in zip(images.array, boxes - self.aligned / 2, strict=True):
            rows, row_weights = self._taps(y1, y2, self.output_size[0], height)
            columns, column_weights = self._taps(x1, x2, self.output_size[1], width)
            terms = maps[image][:, rows[:, :, None, None], columns]
            terms = terms * (row_weights[:, :, None, None] * column_weights)
            pooled.append(terms.sum((2, 4)) if self.mode == "avg" else terms.max((2, 4)))
        return np.stack(pooled)

    def _taps(self, start: float, end: float, bins: int, size: int) -> Tap:
        """Return one axis's pixel indices and bilinear weights, each shaped [bins, 2 * samples]."""
        step = (end - start if self.aligned else max(end - start, 1)) / bins
        count = self.sampling_ratio or math.ceil(step)
        if count <= 0:
            return np.zeros((bins, 1), np.int64), np.zeros((bins, 1))
        starts = start + step * np.arange(bins)[:, None]
        samples = np.arange(self.sampling_ratio or min(count, 2 * size + 6))
        # The bin is far larger than the map, so only the samples near the map are taken.
        if len(samples) < count:
            samples = samples + np.clip((-2 - starts) // (step / count), 0, count - len(samples))
        places = starts + (samples + 0.5) * step / count
        share = ((places >= -1) & (places <= size)) / (count if self.mode == "avg" else 1)
        places = places.clip(0, size - 1)
        low = places.astype(np.int64)
        pixels = np.hstack([low, np.minimum(low + 1, size - 1)])
        return pixels, np.hstack([share * (1 - (places - low)), share * (places - low)])


def _is_feature_map(x: TensorType) -> bool:
    """Whether x has its channels first, and has pixels."""
    return x.format in (Format.ND, Format.NCHW, Format.NCDHW) and 0 not in x.shape[2:]
