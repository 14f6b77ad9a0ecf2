"""Values whose parts differ too much in range to share one int8 scale, and so stay in float16.

Boxes up to 640 beside scores up to 1 would leave the scores no step at all. Inside a network the
next layer weighs such channels, but at an output each counts by itself.
"""

import math
from collections.abc import Mapping

import numpy as np

from irc.diagnostics import warn
from irc.ir.graph import AnyNode, Graph
from irc.ops.elementwise import Elementwise
from irc.ops.shapes import padded
from irc.ops.traits import Product, is_move
from irc.passes.quantization.forms import Form, Selection
from irc.tensor import Array, Tensor

_CHANNEL_RATIO = 8  # the narrowest channel keeps 5 of its 8 bits
_CONCAT_RATIO = 16  # and a Concat's narrowest operand 4
_FEWEST_VALUES = 8  # of a channel, from which to tell its range


class OutputChannels:
    """The peak of each channel, for the values that reach an output through no further layer."""

    def __init__(self, graph: Graph) -> None:
        self._watched = set(graph.outputs)
        for node in reversed(list(graph)):
            if node.name in self._watched:
                skipped = 3 if isinstance(node.op, Product) else 0  # a residual is not weighed
                self._watched.update(filter(None, node.inputs[skipped:]))
        self._peaks: dict[tuple[str, int], tuple[Array, int]] = {}  # with the values behind each

    def add(self, graph: Graph, node: AnyNode, tensor: Tensor) -> None:
        is_computed = not (graph.is_constant(node.name) or is_move(node.op))
        if not (is_computed and node.name in self._watched and node.type.size):
            return
        for axis in _channel_axes(graph, node):
            rows = np.moveaxis(tensor.values, axis, 0).reshape(node.type.shape[axis], -1)
            peaks, count = self._peaks.get((node.name, axis), (0, 0))
            peaks = np.maximum(peaks, np.abs(rows).max(1))
            self._peaks[node.name, axis] = peaks, count + rows.shape[1]

    def disparate(self) -> set[str]:
        return {
            name
            for (name, _), (peaks, count) in self._peaks.items()
            if count >= _FEWEST_VALUES and (peaks[peaks > 0] * _CHANNEL_RATIO < peaks.max()).any()
        }


def _channel_axes(graph: Graph, node: AnyNode) -> set[int]:
    """The second axis, and any along which a constant operand varies."""
    if not node.type.dtype.is_float:
        return set()
    axes = {1} if node.type.rank > 1 else set()
    if isinstance(node.op, Elementwise):
        for name in filter(graph.is_constant, node.operands):
            shape = padded(graph[name].type.shape, node.type.rank)
            axes |= {axis for axis, dim in enumerate(shape) if dim > 1}
    return axes


def unfit_values(
    graph: Graph, forms: Mapping[str, Form], spans: Mapping[str, float], outputs: OutputChannels
) -> set[str]:
    """Such outputs, Concats of such operands, values with an infinity, and any move of those."""
    unfit = outputs.disparate() | {name for name, span in spans.items() if not math.isfinite(span)}
    narrowest = {name: span or math.inf for name, span in spans.items()}
    for name, form in forms.items():
        if not isinstance(form, Selection):
            continue
        narrowest[name] = min(narrowest[operand] for operand in form.activations)
        if not unfit.isdisjoint(form.activations):
            unfit.add(name)
        elif len(form.activations) > 1 and spans[name] > _CONCAT_RATIO * narrowest[name]:
            unfit.add(name)
            warn(
                f"{graph[name].origin} joins values that span {narrowest[name]:.3g} with ones that "
                f"span {spans[name]:.3g}; it and the layers that read it stay in float16"
            )
    return unfit
