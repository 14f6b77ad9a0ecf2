"""`irc.jit`: one program for each shape of input, compiled on first use."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

from irc.compiler import compile_with, options_of, pass_context
from irc.data.arrays import as_numbers, conform
from irc.diagnostics import IrcError, error
from irc.ir.graph import Graph, check_is_graph
from irc.ir.shapes import bind_shapes
from irc.ops.shapes import agree, channel_axis
from irc.options import Options
from irc.passes.resolve.accept_images import accept_images
from irc.program import Program
from irc.runtime.session import Session, check_device
from irc.tensor import Array, Shape, TensorType


def jit(
    graph: Graph,
    *,
    device: str = "simulator",
    cache_size: int = 8,
    check: bool = True,
    **options: Any,
) -> Jitted:
    """A function of input dicts that compiles `graph` for each new shape. Options are `compile`'s.

    It keeps the `cache_size` programs that were used last, each loaded on `device`.
    `check` is `Session`'s.
    """
    check_is_graph(graph)
    check_device(device)
    if not (isinstance(cache_size, Integral) and cache_size > 0):
        raise error("option-value", f"cache_size must be 1 or more, not {cache_size!r}")
    if isinstance(options.get("calibration"), Iterator):  # each compilation reads it again
        options["calibration"] = list(options["calibration"])
    return Jitted(graph, partial(Session, device=device, check=check), cache_size, options)


def shapes_of(graph: Graph, inputs: Mapping[str, Any], options: Options) -> dict[str, Shape]:
    """The shapes that `options` give, with dims that are still unknown taken from the arrays."""
    choices: dict[str, list[Shape]] = {}
    pixels = {}
    for name, type in bind_shapes(graph, options.shapes).inputs.items():
        choices[name] = [type.shape]
        if name in inputs and not type.is_static:
            dims = as_numbers(inputs[name], f"the input {name}", "input").shape
            choices[name] = [dims]
            if name not in options.images:
                conform({name: inputs[name]}, {name: type})
            elif dims and type.rank in (1, len(dims)):
                pixels[name], choices[name] = dims, _shapes_for_pixels(dims, type)
    bindings = [
        {name: s for name, s in zip(choices, shapes, strict=True) if s != graph[name].type.shape}
        for shapes in itertools.product(*choices.values())
    ]
    return bindings[0] if len(bindings) == 1 else _first_to_take(pixels, graph, bindings, options)


def _with_channels_at(axis: int, pixels: Shape) -> Shape:
    return (*pixels[:axis], pixels[-1], *pixels[axis:-1])


def _shapes_for_pixels(pixels: Shape, declared: TensorType) -> list[Shape]:
    """The shapes that an image input could have, given that of its pixels. The usual is first."""
    axes = [channel_axis(declared.with_shape(pixels)), *reversed(range(len(pixels)))]
    shapes = list(dict.fromkeys(_with_channels_at(axis, pixels) for axis in axes))
    return [shape for shape in shapes if all(map(agree, shape, declared.shape))] or shapes[:1]


def _first_to_take(
    pixels: Mapping[str, Shape], graph: Graph, bindings: list[dict[str, Shape]], options: Options
) -> dict[str, Shape]:
    """The binding under which the images have these shapes.

    An image's channel axis is found in a graph whose shapes are known, so each binding is tried.
    If none fits, the first is returned, and compiling it says what is wrong.
    """
    for shapes in bindings:
        with contextlib.suppress(IrcError):
            taken = accept_images.run(bind_shapes(graph, shapes), pass_context(options)).inputs
            if all(taken[name].shape == shape for name, shape in pixels.items()):
                return shapes
    return bindings[0]


@dataclass
class _Entry:
    session: Session
    holders: int = 2  # the cache, and each call under way

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            self.session.close()


class Jitted:
    """Any number of threads may call it. `close`, or `with`, releases the device."""

    def __init__(
        self,
        graph: Graph,
        open_session: Callable[[Program], Session],
        size: int,
        options: dict[str, Any],
    ) -> None:
        self._graph, self._open_session, self._size = graph, open_session, size
        self._options, self._dump_dir = options_of(options), options.get("dump_dir")
        self._entries: OrderedDict[object, _Entry] = OrderedDict()
        self._lock = threading.Lock()  # of the entries, and only ever held briefly
        self._compiling = threading.Lock()

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(inputs, Mapping) or inputs.keys() != self._graph.inputs.keys():
            conform(inputs, self._graph.inputs)  # which says what is wrong
        entry = self._hold(inputs)
        try:
            return entry.session.run(inputs)
        finally:
            with self._lock:
                entry.release()

    def __enter__(self) -> Jitted:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop every program. A later call compiles again."""
        with self._compiling:
            self._shrink_to(0)

    def _hold(self, inputs: Mapping[str, Any]) -> _Entry:
        """The entry for these shapes, which the caller must release."""
        key = tuple(
            as_numbers(inputs[name], f"the input {name}", "input").shape
            for name, type in self._graph.inputs.items()
            if not type.is_static
        )
        if entry := self._hold_cached(key):
            return entry
        with self._compiling:
            return self._hold_cached(key) or self._hold_new(key, inputs)

    def _hold_cached(self, key: object) -> _Entry | None:
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                entry.holders += 1
            return entry

    def _hold_new(self, key: object, inputs: Mapping[str, Any]) -> _Entry:
        options = replace(self._options, shapes=shapes_of(self._graph, inputs, self._options))
        program = compile_with(self._graph, options, self._dump_dir)
        conform(inputs, program.inputs)  # a refused call evicts nothing
        self._shrink_to(self._size - 1)
        entry = _Entry(self._open_session(program))
        with self._lock:
            self._entries[key] = entry
        return entry

    def _shrink_to(self, size: int) -> None:
        with self._lock:
            while len(self._entries) > size:
                self._entries.popitem(last=False)[1].release()
