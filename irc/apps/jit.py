"""`irc.jit`: one program for each shape of input, compiled on first use."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from irc.apps.disk_cache import DiskCache
from irc.apps.programs import Loader, Programs
from irc.compiler import compile_with, options_of, pass_context
from irc.data.arrays import as_numbers, conform
from irc.data.files import PathLike
from irc.diagnostics import IrcError
from irc.ir.graph import Graph, check_is_graph
from irc.ir.shapes import bind_shapes
from irc.ops.shapes import agree, channel_axis
from irc.options import Options
from irc.passes.resolve.accept_images import accept_images
from irc.program import Program
from irc.tensor import Array, Shape, TensorType


def jit(
    graph: Graph,
    *,
    device: str = "simulator",
    cache_size: int = 8,
    cache_dir: PathLike | None = None,
    check: bool = True,
    **options: Any,
) -> Jitted:
    """Return a function that runs `graph` on a dict of inputs, compiling it for each new shape.

    It keeps at most `cache_size` programs loaded on `device`, and fewer if they are large. With a
    `cache_dir` it keeps programs on disk as well. `check` is passed to `Session`, and `options` to
    `compile`.
    """
    check_is_graph(graph)
    if isinstance(options.get("calibration"), Iterator):  # each compilation reads it again
        options["calibration"] = list(options["calibration"])
    programs = Programs(Loader(device, options_of(options), cache_size, check))
    disk = None if cache_dir is None else DiskCache(cache_dir)
    return Jitted(graph, programs, disk, options.get("dump_dir"))


def shapes_of(graph: Graph, inputs: Mapping[str, Any], options: Options) -> dict[str, Shape]:
    """Return the input shapes to compile for: those in `options`, completed from the arrays."""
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
    # An image's channel axis can be inferred only when shapes are known, so each binding is tried.
    # If none fits, compiling the first reports the error.
    for shapes in bindings if len(bindings) > 1 else ():
        with contextlib.suppress(IrcError):
            taken = accept_images.run(bind_shapes(graph, shapes), pass_context(options)).inputs
            if all(taken[name].shape == shape for name, shape in pixels.items()):
                return shapes
    return bindings[0]


def _shapes_for_pixels(pixels: Shape, declared: TensorType) -> list[Shape]:
    """Return the shapes that a graph input may have, given its channels-last image's shape.

    There is one for each possible channel axis, and the usual one comes first.
    """
    axes = [channel_axis(declared.with_shape(pixels)), *reversed(range(len(pixels)))]
    shapes = list(dict.fromkeys((*pixels[:a], pixels[-1], *pixels[a:-1]) for a in axes))
    return [shape for shape in shapes if all(map(agree, shape, declared.shape))] or shapes[:1]


class Jitted:
    """The function that `jit` returns. It is thread-safe. `close` or `with` releases the device."""

    def __init__(
        self, graph: Graph, programs: Programs, disk: DiskCache | None, dump_dir: PathLike | None
    ) -> None:
        self._graph, self._programs, self._disk, self._dump_dir = graph, programs, disk, dump_dir
        self._inputs = graph.inputs

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(inputs, Mapping) or inputs.keys() != self._inputs.keys():
            conform(inputs, self._inputs)  # This raises the right error.
        shapes = tuple(
            as_numbers(inputs[name], f"the input {name}", "input").shape
            for name, type in self._inputs.items()
            if not type.is_static
        )
        return self._programs.run(shapes, partial(self._program, inputs), inputs)

    def __enter__(self) -> Jitted:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop every program. A later call compiles again."""
        self._programs.close()

    def _program(self, inputs: Mapping[str, Any], options: Options) -> Program:
        graph = self._graph
        options = replace(options, shapes=shapes_of(graph, inputs, options))
        compiled = partial(compile_with, graph, options, self._dump_dir)
        if self._disk and not self._dump_dir:
            text = graph.to_text(lambda constant: constant.digest), [node.origin for node in graph]
            samples = _contents(options.calibration)
            compiled = partial(self._disk.program, (text, options, samples), compiled)
        program = compiled()
        conform(inputs, program.inputs)  # Check now, so that a bad call evicts no program.
        return program


def _contents(samples: object) -> object:
    """Return calibration data in a form that is hashed by its contents, and not by its name."""
    if isinstance(samples, str | os.PathLike):
        return Path(samples)
    return list(samples) if isinstance(samples, Iterable) else samples
