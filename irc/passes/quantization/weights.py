"""A convolution's weights as integers: made from floats, or found behind a Dequantize."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from irc import ops
from irc.diagnostics import error
from irc.ir.graph import AnyNode, Graph
from irc.ops.shapes import along
from irc.passes.analysis.moves import index_map
from irc.passes.quantization.encoding import GREATEST, LEAST, LEAST_SCALE
from irc.passes.quantization.forms import Linear
from irc.tensor import Array, DType, Tensor


class Weights(NamedTuple):
    """int8 values, with a scale and a zero point for each kernel."""

    values: Array
    scales: Array
    zero_points: Array

    @property
    def real(self) -> Array:
        """The real values of the weights, which must have no zero points."""
        return np.asarray(self.values * self.scales.reshape(along(0, -1, self.values.ndim)))

    def spaced_in_depth(self, spacing: int) -> "Weights":
        """Return the weights with zero taps inserted, in place of a dilation in depth."""
        if spacing == 1:
            return self
        kernels, channels, depth, *plane = self.values.shape
        values = np.empty((kernels, channels, (depth - 1) * spacing + 1, *plane), np.int8)
        values[:] = self.zero_points.reshape(along(0, -1, values.ndim))
        values[:, :, ::spacing] = self.values
        return self._replace(values=values)


class RoundedLayer(NamedTuple):
    weights: Weights
    bias: Array  # This float32 bias makes up for the mean of the weights' rounding errors.


def rounded_layer(graph: Graph, node: AnyNode, form: Linear, channel_means: Array) -> RoundedLayer:
    """Quantize a convolution's weights, and correct its bias by the input's `channel_means`."""
    filter, bias = (
        graph.constant(name).values if name else np.zeros(())
        for name in map(node.input_name, (1, 2))
    )
    if not (np.isfinite(filter).all() and np.isfinite(bias).all()):
        message = f"the weights of {node.origin} hold a NaN or an infinity"
        raise error("calibration-value", message, node.location)
    weights = symmetric(filter)
    correction = mean_error(form, filter, weights, channel_means)
    return RoundedLayer(weights, DType.FLOAT32.narrow(bias - correction))


def symmetric(filter: Array) -> Weights:
    peaks = np.abs(filter).max(tuple(range(1, filter.ndim)))
    scales = np.maximum(peaks / GREATEST, LEAST_SCALE).astype(np.float32)
    values = np.rint(filter / scales.reshape(along(0, -1, filter.ndim)))
    return Weights(values.clip(-GREATEST, GREATEST).astype(np.int8), scales, np.zeros(len(scales)))


def mean_error(form: Linear, filter: Array, weights: Weights, channel_means: Array) -> Array:
    """Return the mean error that rounding the weights adds to each kernel's result.

    Each tap is weighted by the share of outputs for which it reads the input and not padding.
    """
    sizes, shares = form.x.shape[2:], []
    for axis, size, taps in zip(form.op.slidings(sizes, form.taps), sizes, form.taps, strict=True):
        reaches = (axis.reach(tap, size) for tap in range(taps))
        met = [len(range(axis.outputs)[reach[0]]) if reach else 0 for reach in reaches]
        shares.append(np.array(met, np.float32) / axis.outputs)
    errors = weights.real - filter
    by_channel = errors.reshape(*filter.shape[:2], -1) @ reduce(np.multiply.outer, shares).ravel()
    grouped = by_channel.reshape(form.op.groups, -1, filter.shape[1])
    return np.asarray(grouped @ channel_means.reshape(form.op.groups, -1, 1)).ravel()


def integer_weights(graph: Graph, node: AnyNode, form: Linear) -> Weights | None:
    """Return the node's weights as int8, if they are 8-bit with one scale for each kernel."""
    if form.factors:
        factors = np.broadcast_to(form.factors.factors, form.op.groups)
        signs = np.sign(factors).reshape(along(0, -1, form.x.rank)) * GREATEST
        shape = (len(factors), form.x.shape[1] // len(factors), *form.taps)
        values = np.broadcast_to(signs, shape).astype(np.int8)
        return Weights(values, np.abs(factors) / GREATEST, np.zeros(len(factors)))
    steps: list[AnyNode] = []
    source = graph[node.operands[1]]
    while index_map(graph, source) or _rescales(graph, source):
        steps.insert(0, source)
        source = graph[source.operands[0]]
    if not isinstance(source.op, ops.Dequantize):
        return None
    stored = graph.constant(source.operands[0])
    if stored.type.dtype not in (DType.INT8, DType.UINT8):
        return None

    def by_kernel(array: Array) -> Array:
        """Apply the filter's moves to an array.

        A Mul is applied only if the array is the scales.
        """
        type = stored.type.with_dtype(DType.of(array))
        tensor = Tensor(type, np.broadcast_to(array, type.shape))
        for step in steps:
            if not isinstance(step.op, ops.Mul):
                tensor = step.op.evaluate([tensor])
            elif type.dtype.is_float:
                factors = graph.constant(step.operands[1]).values.astype(array.dtype)
                tensor = Tensor(tensor.type, tensor.array * factors)
        return tensor.array

    values, is_rescaled = by_kernel(stored.array), any(_rescales(graph, x) for x in steps)
    columns = [
        by_kernel(array).reshape(len(values), -1)
        if array.size > 1 or is_rescaled
        else np.full((len(values), 1), array)
        for array in source.op.parameters(stored.type.rank)
    ]
    if any((array != array[:, :1]).any() for array in columns):
        return None
    scales, zero_points = (array[:, 0] for array in columns)
    if (signs := np.sign(scales).astype(np.int16)).min() < 1:
        values, zero_points = values * signs.reshape(along(0, -1, values.ndim)), zero_points * signs
    return _signed(values, np.abs(scales), zero_points)


def _rescales(graph: Graph, node: AnyNode) -> bool:
    """Whether the node multiplies weights, as fold-scales does for a batch norm."""
    return isinstance(node.op, ops.Mul) and graph[node.operands[0]].type.shape == node.type.shape


def _signed(values: Array, scales: Array, zero_points: Array) -> Weights:
    """Return the weights as int8, shifted to a zero point of 0 wherever their range allows."""
    if values.dtype == np.int8 and not zero_points.any():
        return Weights(values, scales, zero_points)
    rows = values.reshape(len(values), -1)
    least, most = rows.max(1).astype(int) - GREATEST, rows.min(1).astype(int) - LEAST
    offsets = zero_points.clip(least, most)
    moved = rows - offsets.astype(np.int16)[:, None]
    return Weights(moved.astype(np.int8).reshape(values.shape), scales, zero_points - offsets)
