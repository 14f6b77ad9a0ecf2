"""Probes: seeded inputs of the kinds on which floating point goes wrong.

| Probe | Stands for | Shows |
|---|---|---|
| a smooth field | pictures and most features | overflow, underflow, a large common part |
| a flat picture | a wall or a sky | cancellation in a norm or a variance |
| a flat field | a sensor far from zero | the same, in the nodes before the first layers |
| a shifted field | inputs near the mean that is subtracted | cancellation in that difference |
| a cancelled field | the same, if the mean is folded into a bias | cancellation in a layer |
| a tone | sound with nothing in some bands | a spectrum that needs more than 11 bits |
| noise | features and textures | sensitivity to position, as in a warp |
| a loud field | larger inputs | overflow, and nothing else |

Indices and masks get values of their own kind in every probe.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from irc import ops
from irc.diagnostics import IrcError
from irc.ir.evaluate import evaluate
from irc.ir.graph import AnyNode, Graph
from irc.ir.steps import clock_of
from irc.ops.recurrent import Recurrent
from irc.ops.shapes import along, channel_axis
from irc.ops.traits import Product, View
from irc.passes.analysis.flow import downstream
from irc.passes.precision.evaluator import Trial, evaluation_seconds, with_input_types
from irc.passes.precision.input_kinds import of_its_kind, padding_mask
from irc.passes.precision.producers import AFFINE, variable_operand
from irc.stepping.timing import Clock
from irc.tensor import Array, DType, Tensor, TensorType

Pattern: TypeAlias = Callable[[Graph, str, Generator], Array | None]

_SMALL_SECONDS, _SMALLEST_SIDE = 0.02, 28  # A graph is shrunk until it is this fast or this small.
_LONGEST_SEQUENCE = 1024  # A recurrent layer is probed over at most this many steps.
_PROBING_SECONDS, _MOST_SECONDS = 1.2, 20  # the time limits for all probes together, and for one
_SHORT_CLIP = 16
_STEPS = 8
_LATE_STEP = 1 << 12  # A sequence is probed from this step, where no frame is padding.
_FEW_CHANNELS, _SMALLEST_PICTURE = 4, 1024
_FLAT_MEAN, _FLAT_DEVIATION = 1.6, 0.006
# A flat probe or a tone is more extreme than real inputs, so it may have this many times the error.
_SLACK = 3
_LOUD = 4
_FAR, _MOST_LEVELS = 8, 64  # A bias below 8 deviations costs float16 at most three bits.
_SHORTEST_WAVE = 256


def _noise(graph: Graph, name: str, rng: Generator) -> Array:
    return np.asarray(rng.standard_normal(graph[name].type.shape, np.float32))


def _smooth_field(graph: Graph, name: str, rng: Generator) -> Array:
    """Return random patches of 16 and 4 elements a side, plus noise, with a variance near 1."""
    shape, field = graph[name].type.shape, 0.4 * _noise(graph, name, rng)
    for side in (16, 4) if shape else ():
        patches = [np.arange(dim) // (side if dim > 4 * side else 1) for dim in shape]
        coarse = rng.standard_normal([x.max(initial=0) + 1 for x in patches], np.float32)
        field += 0.65 * coarse[np.ix_(*patches)]
    return field


def _loud_field(graph: Graph, name: str, rng: Generator) -> Array:
    return _LOUD * _smooth_field(graph, name, rng)


def _flat_field(graph: Graph, name: str, rng: Generator) -> Array:
    """Return nearly constant values. Each input has its own level, so that two do not cancel."""
    level = 2 + list(graph.inputs).index(name) % 4 / 2
    return level * (_FLAT_MEAN + _FLAT_DEVIATION * _noise(graph, name, rng))


def _flat_picture(graph: Graph, name: str, rng: Generator) -> Array | None:
    type = graph[name].type
    if type.rank < 4 or type.size < _SMALLEST_PICTURE:
        return None
    is_picture = min(type.shape[channel_axis(type)], type.shape[-1]) <= _FEW_CHANNELS
    return _FLAT_MEAN + _FLAT_DEVIATION * _noise(graph, name, rng) if is_picture else None


def _tone(graph: Graph, name: str, rng: Generator) -> Array | None:
    """Return a sine with the noise of 16-bit samples, if the input is shaped like a waveform."""
    shape = graph[name].type.shape
    length = max(shape, default=0)
    is_batch = len(shape) > 1 and shape[0] == length
    if length < _SHORTEST_WAVE or math.prod(shape) > 2 * _FEW_CHANNELS * length or is_batch:
        return None
    wave = np.sin(0.1234 * np.arange(length)).reshape(along(shape.index(length), -1, len(shape)))
    return np.asarray(0.5 * wave + 3e-5 * _noise(graph, name, rng))


def _shifted_field(graph: Graph, name: str, rng: Generator) -> Array | None:
    """Return the input that the graph's first scales and shifts turn into noise around zero.

    For `(x - 1000) / 4` that is `1000 + 4 * noise`.
    """
    type, chain = graph[name].type, list(_affine_chain(graph, name))
    if type.dtype is not DType.FLOAT32 or all(isinstance(node.op, View) for node in chain):
        return None

    def after(nodes: list[AnyNode], x: Array) -> Array:
        value = Tensor(type.with_dtype(DType.of(x)), x.reshape(type.shape))
        for node in nodes:
            given = (graph.constant(n) if graph.is_constant(n) else value for n in node.operands)
            value = node.op.evaluate(list(given))
        return value.array.ravel()

    places = after([node for node in chain if isinstance(node.op, View)], np.arange(type.size))
    offset, far = (after(chain, np.full(type.size, x, np.float32)) for x in (0, 1024))
    if not (offset.any() and np.isfinite([offset, far]).all() and (far != offset).all()):
        return None
    field = np.zeros(type.size, np.float32)
    field[places] = (_noise(graph, name, rng).ravel() - offset) * 1024 / (far - offset)
    return field.reshape(type.shape)


def _affine_chain(graph: Graph, name: str) -> Iterator[AnyNode]:
    """Yield the views, constant scales and shifts that a value passes through, in order."""
    for _ in range(_STEPS):
        for user in graph.users(name):
            inverts = isinstance(user.op, ops.Div) and user.operands[0] != name
            fits = isinstance(user.op, (*AFFINE, View)) and user.type.size == graph[name].type.size
            if fits and not inverts and variable_operand(graph, user) == name:
                yield user
                name = user.name
                break


def _cancelled_field(graph: Graph, name: str, rng: Generator) -> Array | None:
    """Return noise around the mean that the first layer's large bias subtracts, if any.

    Exporters fold `Conv(x - 200)` into a Conv whose bias is -200 times the sum of each filter. Each
    channel's level is found by least squares, and the levels must cancel nearly all of the bias.
    """
    type, views = graph[name].type, downstream(graph, [name], lambda x: isinstance(x.op, View))
    users = (x for view in views for x in graph.users(view) if variable_operand(graph, x) == view)
    layer = next((x for x in users if isinstance(x.op, Product) and x.type.size), None)
    if not (layer and type.rank and type.dtype is DType.FLOAT32):
        return None
    last = [layer, *_affine_chain(graph, layer.name)][-1].name
    head = graph.subgraph(graph.ancestry([last]), [last])

    def response(x: Array) -> Array:
        given = {name: np.broadcast_to(x, type.shape).astype(np.float32)}
        return evaluate(head, given)[last].ravel().astype(float)

    if not _FAR < _rms(bias := response(np.zeros(()))) < math.inf:
        return None
    noise = _noise(graph, name, rng)
    gain = _rms(response(_FAR * noise) - bias) / _FAR
    axes = (axis for axis, dim in enumerate(type.shape) if 1 < dim <= _MOST_LEVELS)
    units = [np.eye(type.shape[x]).reshape(-1, *along(x, type.shape[x], type.rank)) for x in axes]
    for unit in (np.ones(1), *units) if 0 < gain < math.inf else ():
        slopes = np.stack([response(x * _FAR / gain) - bias for x in unit], 1) * gain / _FAR
        levels = np.linalg.lstsq(slopes, -bias)[0]
        # With as many levels as the layer has biases, any of those could be cancelled.
        is_determined = 2 * len(unit) <= len(np.unique(bias)) or len(unit) == 1
        if is_determined and _FAR * _rms(slopes @ levels + bias) < _rms(bias):
            return np.asarray(noise / gain + np.tensordot(levels, unit, 1))
    return None


def _rms(x: Array) -> float:
    return float(np.sqrt(np.square(x).mean()))


_PATTERNS: dict[str, Pattern] = {
    "a smooth field": _smooth_field,
    "a shifted field": _shifted_field,
    "a cancelled field": _cancelled_field,
    "a flat picture": _flat_picture,
    "a tone": _tone,
    "noise": _noise,
}


def probes(graph: Graph) -> Iterator[Trial]:
    """Yield the probes that suit the graph's inputs, as many as there is time to run."""
    seconds = evaluation_seconds(graph) * (_STEPS if clock_of(graph) else 1)
    is_quick = seconds < _PROBING_SECONDS
    left = max(_PROBING_SECONDS // max(seconds, 1e-9), 1) if seconds < _MOST_SECONDS else 0
    for name, pattern in _PATTERNS.items():
        if left and (trial := _probe(graph, name, pattern)):
            left -= 1
            yield trial._replace(slack=_SLACK) if pattern in (_flat_picture, _tone) else trial
    if is_quick and (trial := _probe(graph, "a loud field", _loud_field)):
        yield trial._replace(slack=math.inf)


def flat_probes(graph: Graph) -> list[Trial]:
    """Return a nearly constant probe, which is fair only to the nodes before the first layers."""
    is_affordable = evaluation_seconds(graph) < _PROBING_SECONDS
    trial = _probe(graph, "a flat field", _flat_field) if is_affordable else None
    return [trial._replace(slack=_SLACK)] if trial else []


def _probe(graph: Graph, title: str, pattern: Pattern) -> Trial | None:
    rng, clock = np.random.default_rng(list(title.encode())), clock_of(graph)
    kinds, steps, applies = np.random.RandomState(rng.integers(1 << 32)), [], False
    for step in range(_STEPS if clock else 1):
        inputs = {clock: np.array(Clock(_LATE_STEP + step), np.int64)} if clock else {}
        for name, type in graph.inputs.items():
            if name != clock:
                values = of_its_kind(graph, name, kinds) if type.size else np.zeros(type.shape)
                if values is None:
                    applies |= (values := pattern(graph, name, rng)) is not None
                    values = _as_dtype(_noise(graph, name, rng) if values is None else values, type)
                inputs[name] = type.dtype.narrow(
                    padding_mask(type.shape, kinds) if values is None else values
                )
        steps.append(inputs)
    is_new = applies or pattern in (_smooth_field, _noise)
    return Trial(title, steps, is_probe=True) if is_new else None


def _as_dtype(values: Array, type: TensorType) -> Array | None:
    """Scale values to the range of an 8-bit or 16-bit input. Others give None, and get a mask."""
    if type.dtype.is_float:
        return values
    if type.dtype is DType.BOOL or type.dtype.itemsize > 2:
        return None
    low, high = type.dtype.bounds
    return np.asarray(np.rint((values + 4) * (high - low) / 8 + low).clip(low, high))


def shrunk(graph: Graph) -> Graph:
    """Return the graph with smaller feature maps, if it is slow and its operators allow that.

    Rounding errors do not depend on an image's size. A sum over the image does, so a graph with one
    is not shrunk.
    """
    if clock_of(graph) or any(isinstance(node.op, ops.ReduceSum | ops.CumSum) for node in graph):
        return graph
    with suppress(IrcError):
        while evaluation_seconds(graph) > _SMALL_SECONDS:
            steps = (node.type.shape[0] for node in graph if isinstance(node.op, Recurrent))
            halve = _shortened if max(steps, default=0) > _LONGEST_SEQUENCE else _halved
            types = {name: halve(type) for name, type in graph.inputs.items()}
            if types == graph.inputs:
                break
            smaller = with_input_types(graph, types)
            if not all(node.type.size for node in smaller):
                break
            graph = smaller
    return graph


def _shortened(type: TensorType) -> TensorType:
    """Halve the length of a long sequence. Its longest axis is assumed to be time."""
    longest = max((*type.shape, _LONGEST_SEQUENCE + 1))
    return type.with_shape(tuple(dim // 2 if dim == longest else dim for dim in type.shape))


def _halved(type: TensorType) -> TensorType:
    """Halve the long sides of a map, and the frames of a clip down to about 8."""
    kept = (0, channel_axis(type))

    def halves(axis: int, dim: int) -> bool:
        is_clip = type.rank == 5 and axis == 1 + (kept[1] == 1) and dim >= _SHORT_CLIP
        return axis not in kept and (is_clip or dim >= 2 * _SMALLEST_SIDE)

    dims = enumerate(type.shape)
    return type.with_shape(tuple(_half(dim) if halves(axis, dim) else dim for axis, dim in dims))


def _half(dim: int) -> int:
    """About half. A long side stays a multiple of 32, as a network with a skip connection needs."""
    return dim // 64 * 32 if dim > 256 and dim % 32 == 0 else dim // 2
