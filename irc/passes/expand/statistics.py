"""Builds a norm's mean and deviation out of NPU operators, without any square overflowing float16.

The squares of 0.001 and of 1200 are 2^40 apart, and float16 spans only 2^30. So each group of
values is first scaled, using a bound on their magnitudes. Any scale gives the same result:

    c = x - mean(x)
    scale = 181 / bound on |c|                  then |c * scale| <= 181, whose square fits
    y = c * scale * rsqrt(mean((c * scale)^2) + epsilon * scale^2)
"""

import math
from dataclasses import dataclass

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode
from irc.passes.expand.parts import (
    ATOM_LANES,
    LANES,
    WIDEST_SPAN,
    Ladder,
    broadcast_mean,
    mixed,
    permuted,
    with_number,
)
from irc.passes.lower.lower_pools import block_means, pooled, with_square_planes
from irc.passes.precision.rounding import LEAST_VARIANCE
from irc.passes.rewrite import Rewriter
from irc.tensor import FLOAT16_MAX

PEAK = 181  # the square root of 2^15
_EXACT_SIDE = 4  # float16 holds the mean of any 4 x 4 block of int8 values exactly.
_SEGMENTS = 64
_WORTH_MORE_TASKS = 1 << 18  # From this many values, two passes take longer than ten small tasks.
_LARGEST_GROUP = 32  # The sum of more channels' bounds would scale the variance below float16.


def _power_of_two_below(value: float) -> float:
    return 2.0 ** math.floor(math.log2(value))


@dataclass(frozen=True)
class Statistics:
    """Standardizes each of the `groups` groups of x's channels. x is a feature map."""

    rw: Rewriter
    x: AnyNode
    groups: int
    epsilon: float
    centred: bool
    holds_int8: bool = False  # whether x holds only the integers from -128 to 127

    @property
    def size(self) -> int:
        return self.x.type.shape[1] // self.groups

    def in_each_pixel(self) -> tuple[AnyNode, Ladder]:
        """Return the centred and scaled values, and the ladder for 1 / their deviation.

        The bound is the sum of a group's magnitudes. Below `floor` the scale is constant, and above
        it epsilon is under 2^-12 of the variance. So epsilon can be scaled by that constant.
        """
        rw, x, size = self.rw, self.x, self.size
        if self.centred:
            x = rw.add(ops.Add(), broadcast_mean(rw, x, self.groups, -1), x)
        floor = _power_of_two_below(max(1, 2**7 * size * math.sqrt(self.epsilon)))
        span = floor, min(FLOAT16_MAX * size, 2.0**26)
        scale = Ladder.of(rw, rw.add(ops.Abs(), x), -1, span, self.groups).times(PEAK)
        x = rw.add(ops.Mul(), scale.broadcast(rw, np.ones(x.type.shape[1])), x)
        unit = size * (PEAK / floor) ** 2  # the sum of the scaled squares, for a variance of 1
        least = min(unit * max(self.epsilon, LEAST_VARIANCE), PEAK**2 / size)
        span = _power_of_two_below(max(least, WIDEST_SPAN[0])), 2.0**16
        squares = rw.add(ops.Square(), x)
        ladder = Ladder.of(rw, squares, -0.5, span, self.groups, unit * self.epsilon)
        return x, ladder.times(math.sqrt(size))

    def over_pixels(self) -> tuple[AnyNode, AnyNode]:
        """Return x minus its mean, and 1 / deviation for each channel, which is at most 2^15.

        The DPU subtracts by channel as it reads, so the centred values are never stored.
        """
        if self.holds_int8:
            return self._of_integers()
        channels, area = self.x.type.shape[1], math.prod(self.x.type.shape[-2:])
        has_segments = channels % LANES == area % _SEGMENTS == 0
        is_large = self.x.type.size >= _WORTH_MORE_TASKS and self.rw.target.has_pooling_unit
        is_in_range = self.size <= _LARGEST_GROUP and 2**-24 <= self.epsilon <= 1
        if self.centred and has_segments and is_large and is_in_range:
            return self._by_products()
        return self._by_squares()

    def _by_squares(self) -> tuple[AnyNode, AnyNode]:
        """Store |x - mean|, which gives both the bound and the squares. This suits any shape."""
        rw, x, mul = self.rw, self.x, ops.Mul()
        centred = x
        if self.centred:
            blocks = block_means(rw, with_square_planes(rw, x))
            mean = self._mean(blocks)
            centred = self._minus(mean, self._mean(rw.add(ops.Sub(), blocks, mean)))
            x = rw.add(ops.Sub(), x, mean)
        sizes = rw.add(ops.Abs(), x)
        # The bound is the sum of every plane's largest magnitude, since a mean over the frames
        # takes far fewer tasks than a maximum.
        peaks = pooled(rw, self._peaks(sizes), averages=True)
        frames = 1 << (math.prod(x.type.shape[2:-2]) - 1).bit_length()
        span = max(1 / frames, WIDEST_SPAN[0]), min(FLOAT16_MAX * self.size, 2**26 / frames)
        offset = math.sqrt(self.size * self.epsilon) / frames
        ladder = Ladder.of(rw, peaks, -1, span, self.groups, offset)
        scales = ladder.broadcast(rw, np.full(x.type.shape[1], PEAK / frames))
        squares = rw.add(mul, rw.add(mul, rw.add(mul, sizes, scales), scales), sizes)
        return centred, self._factor(pooled(rw, squares, averages=True), scales)

    def _by_products(self) -> tuple[AnyNode, AnyNode]:
        """Take a channel's variance as the mean of `(x - mean) * x`, without storing `x - mean`.

        An error in the mean then enters the variance times the mean itself, so the mean must be
        more exact than a pool can give it.

        The bound needs only one pool, for the maximum M. No value in a block of 64 with the mean b
        can be below M - 64 (M - b), or the others would have to exceed M.
        """
        rw, x, mul = self.rw, self.x, ops.Mul()
        samples, residues, negated = self._blocks()
        mean = rw.add(ops.Neg(), pooled(rw, negated, averages=True))
        errors = rw.add(ops.Add(), rw.add(ops.Sub(), samples, mean), residues)
        error = pooled(rw, errors, averages=True)
        highest = self._peaks(x)
        bounds = with_number(rw, mul, rw.add(ops.Abs(), highest), 1 / _SEGMENTS)
        bounds = rw.add(ops.Add(), bounds, rw.add(ops.Add(), highest, self._peaks(negated)))
        # The frames become rows, since only then can one pool take their maximum.
        column = *x.type.shape[:2], *[1] * (x.type.rank - 4), math.prod(x.type.shape[2:-2]), 1
        bound = self._peaks(
            rw.reshape(rw.add(ops.Clip(max=FLOAT16_MAX), bounds), column, x.type.format)
        )
        # |x| is at most 64 times the bound, and |x - mean| twice that, so a scale of 2 / bound
        # keeps their product within 2^15. It is stored 4 times larger, to keep its square normal.
        ladder = Ladder.of(rw, bound, -1, (2**-4, 2**12), self.groups)
        scales = ladder.broadcast(rw, np.full(x.type.shape[1], 8.0))
        scaled = with_number(rw, mul, self._minus(mean, error), 1 / 16)
        products = rw.add(mul, rw.add(mul, scaled, rw.add(ops.Square(), scales)), x)
        variances: AnyNode = rw.add(ops.Relu(), pooled(rw, products, averages=True))
        scales = with_number(rw, mul, scales, 1 / 4)
        if self.size > 1:  # A group's variance also includes the spread of its channels' means.
            own, mean = mean, broadcast_mean(rw, mean, self.groups)
            offsets = rw.add(ops.Add(), rw.add(ops.Sub(), own, mean), error)
            error = broadcast_mean(rw, offsets, self.groups)
            spread = rw.add(mul, rw.add(ops.Sub(), offsets, error), scales)
            variances = rw.add(ops.Add(), rw.add(ops.Square(), spread), variances)
        return self._minus(mean, error), self._factor(variances, scales)

    def _blocks(self) -> list[AnyNode]:
        """Return three maps, with a value for each 64 pixels: first, mean - first, and -mean.

        The first two add up to the mean almost exactly, even if it is far from 0. Each plane is
        viewed as 64 segments, which a convolution reads as channels and sums in float32.
        """
        rw, x = self.rw, self.x.type
        outer, depth = x.shape[:-2], math.prod(x.shape[2:-2])
        surfaces, length = x.shape[1] // ATOM_LANES, math.prod(x.shape[-2:]) // _SEGMENTS
        frames = x.shape[0] * depth * surfaces
        axes = x.shape[0], surfaces, ATOM_LANES, depth, _SEGMENTS, length
        segments = permuted(
            rw, self.x, axes, (0, 3, 1, 4, 2, 5), (frames, _SEGMENTS * ATOM_LANES, 1, length)
        )
        mean, first = np.full(_SEGMENTS, 1 / _SEGMENTS), np.eye(_SEGMENTS)[0]
        sums = mixed(rw, segments, np.kron([mean - first, -mean], np.eye(ATOM_LANES)))
        axes = x.shape[0], depth, surfaces, 2, ATOM_LANES, length
        sums = permuted(rw, sums, axes, (0, 2, 4, 1, 3, 5), (*outer, 2, length))
        rows = rw.reshape(self.x, (*outer, _SEGMENTS, length), x.format)
        return [rw.part(y, x.rank - 2, row, 1) for y, row in ((rows, 0), (sums, 0), (sums, 1))]

    def _of_integers(self) -> tuple[AnyNode, AnyNode]:
        """Do as `_by_products`, for int8 values. They need no scale, and have exact block means."""
        rw = self.rw
        blocks = block_means(rw, with_square_planes(rw, self.x), _EXACT_SIDE)
        mean = self._mean(blocks)
        mean = rw.add(ops.Add(), mean, self._mean(rw.add(ops.Sub(), blocks, mean)))
        error = self._mean(rw.add(ops.Sub(), blocks, mean))
        variances = pooled(rw, rw.add(ops.Mul(), self._minus(mean, error), self.x), averages=True)
        return self._minus(mean, error), self._inverse_root(variances, self.epsilon)

    def _peaks(self, x: AnyNode) -> AnyNode:
        return pooled(self.rw, x, averages=False, axes=range(x.type.rank)[-2:])

    def _mean(self, x: AnyNode) -> AnyNode:
        means = pooled(self.rw, x, averages=True)
        return broadcast_mean(self.rw, means, self.groups) if self.size > 1 else means

    def _minus(self, mean: AnyNode, error: AnyNode) -> AnyNode:
        """Subtract an approximate mean from x, and then the amount by which that is too small.

        Pools round their results and their divisors, which matters when the mean is far from 0.
        """
        return self.rw.add(ops.Sub(), self.rw.add(ops.Sub(), self.x, mean), error)

    def _factor(self, variances: AnyNode, scales: AnyNode) -> AnyNode:
        """Return 1 / deviation, given the variances of the values after scaling by `scales`."""
        rw, mul, root = self.rw, ops.Mul(), math.sqrt(self.epsilon)
        if self.epsilon > LEAST_VARIANCE * 2**-10:
            epsilons = with_number(rw, mul, with_number(rw, mul, scales, root), root)
            variances = rw.add(ops.Add(), rw.add(mul, epsilons, scales), variances)
        return rw.add(mul, self._inverse_root(variances), scales)

    def _inverse_root(self, variances: AnyNode, epsilon: float = 0) -> AnyNode:
        """Return rsqrt of each group's mean variance plus epsilon, for each of its channels."""
        span = [end * _power_of_two_below(self.size) for end in WIDEST_SPAN]
        ladder = Ladder.of(self.rw, variances, -0.5, span, self.groups, self.size * epsilon)
        return ladder.broadcast(self.rw, np.full(variances.type.shape[1], math.sqrt(self.size)))
