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
    if not (parts := _stored(graph, graph[node.operands[1]])):
        return None
    values, *parameters = parts
    firsts = [x[(slice(None), *[slice(1)] * (x.ndim - 1))] for x in parameters]
    if any((x != first).any() for x, first in zip(parameters, firsts, strict=True)):
        return None
    scales, zero_points = firsts
    if (signs := np.sign(scales).astype(np.int16)).min() < 1:
        values, zero_points = values * signs, zero_points * signs
    return _signed(values, np.abs(scales).ravel(), zero_points.ravel())


def _stored(graph: Graph, node: AnyNode) -> list[Array]:
    """Return the 8-bit value, the scale and the zero point of each of a filter's weights, or [].

    The filter may have been moved since its Dequantize, and multiplied, as fold-scales does for a
    batch norm.
    """
    if not node.operands:
        return []
    x = graph[node.operands[0]]
    if isinstance(node.op, ops.Dequantize) and x.type.dtype.itemsize == 1:
        scale, zero_point = node.op.parameters(x.type.rank)
        return [*np.broadcast_arrays(graph.constant(x.name).array, scale, np.int16(zero_point))]
    if index_map(graph, node):
        parts = (Tensor(x.type.with_dtype(DType.of(y)), y) for y in _stored(graph, x))
        return [node.op.evaluate([part]).array for part in parts]
    rescales = isinstance(node.op, ops.Mul) and x.type.shape == node.type.shape
    if arrays := _stored(graph, x) if rescales else []:
        arrays[1] = arrays[1] * graph.constant(node.operands[1]).values.astype(np.float32)
    return arrays


def _signed(values: Array, scales: Array, zero_points: Array) -> Weights:
    """Return the weights as int8, shifted to a zero point of 0 wherever their range allows."""
    if values.dtype == np.int8 and not zero_points.any():
        return Weights(values, scales, zero_points)
    rows = values.reshape(len(values), -1)
    least, most = rows.max(1).astype(int) - GREATEST, rows.min(1).astype(int) - LEAST
    offsets = zero_points.clip(least, most)
    moved = rows - offsets.astype(np.int16)[:, None]
    return Weights(moved.astype(np.int8).reshape(values.shape), scales, zero_points - offsets)
