"""The compiler's driver: binds a graph's shapes, runs the passes and generates the program."""

import gc
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from threadpoolctl import ThreadpoolController

from irc.codegen.assemble import generate
from irc.codegen.target import Rk3588
from irc.data.files import PathLike
from irc.diagnostics import IrcWarning, error, suggestion, warn
from irc.ir.evaluate import check_tensor_sizes
from irc.ir.graph import Graph, check_is_graph
from irc.ir.record import PassRecord
from irc.ir.shapes import bind_shapes, require_static
from irc.npu.board_profile import read_board_modes
from irc.options import ADDRESS_WINDOW, Calibration, ImageInput, Options, Precision, checked_options
from irc.passes.manager import run_passes
from irc.passes.pipeline import PIPELINE
from irc.passes.precision.samples import rereadable
from irc.passes.precision.search import ROOM
from irc.passes.quantization.encoding import has_quantized_values
from irc.passes.rewrite import PassContext
from irc.passes.step.time_axes import with_a_length
from irc.program import Program
from irc.program.estimate import timeline
from irc.program.sharing import combined
from irc.tensor import DType

_THREAD_POOLS = ThreadpoolController().select(user_api="blas")
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_LITTLE_GAIN, _SHORT_US = 0.9, 1000  # No warning is worth giving for a program under a millisecond.

Shapes: TypeAlias = Mapping[str, Sequence[int]]


def compile(
    graph: Graph,
    precision: str | None = None,
    target: str = "rknpu",
    cores: int = 1,
    shapes: Shapes | Sequence[Shapes] | None = None,
    calibration: Calibration | None = None,
    dump_dir: PathLike | None = None,
    *,
    max_error: float | None = None,
    ranges: str | None = None,
    keep_float: Iterable[str] = (),
    keep_float32: Iterable[str] = (),
    images: Mapping[str, ImageInput] | None = None,
    proven_only: bool = False,
    board: PathLike | None = None,
    address_window: int = ADDRESS_WINDOW,
    dump_changed: bool = False,
    step: int | None = None,
    time_axis: Mapping[str, int] | int | None = None,
    sliding: bool = False,
    states: Mapping[str, str] | None = None,
) -> Program:
    """Compile `graph` into the NPU's tasks.

    precision: how float32 parts compute: "float16" (the default), "bfloat16", "tf32" or "int8".
    target: the kernel driver, "rknpu" or "rocket".
    cores: how many of the NPU's three cores to use.
    shapes: the dims of inputs that have unknown ones, by name. A list of such dicts gives one
        program that takes any of them, and stores the weights once.
    calibration: typical input dicts, or a path to files of them, which show the values' ranges.
    dump_dir: a folder that gets the graph after each pass, and an index of the changes.
    max_error: the relative L2 error allowed to each output: by default 0.01, and 0.05 in "int8"
        or "bfloat16". `math.inf` takes the fastest choice.
    ranges: how "int8" sets a range from what it has seen: "minmax", "percentile" or "mse".
        By default it takes the one with the least measured effect.
    keep_float: the layers that "int8" leaves in float16, by name or by shell pattern.
    keep_float32: the layers that stay in float32 whatever the precision, named likewise.
    images: the inputs that are fed as uint8 pixels with their channels last, by name.
    proven_only: use only hardware modes that a source reports, whole, from a board.
    board: a profile from `irc selftest`, which enables and forbids modes.
    address_window: the bytes that the NPU may address; a larger program passes through them.
    dump_changed: dump only after the passes that change the graph.
    step: the frames that one run takes, of a sequence that is pushed into a `Session.feed`.
    time_axis: the axis of the frames, by input; by default the depth of the first 3-D layer.
    sliding: take a mean or a maximum over all of time over the last frames instead.
    states: for each input that carries state, the output that it takes after each run.
    """
    keywords = {
        "precision": precision,
        "target": target,
        "cores": cores,
        "shapes": shapes,
        "calibration": calibration,
        "max_error": max_error,
        "ranges": ranges,
        "keep_float": keep_float,
        "keep_float32": keep_float32,
        "images": images,
        "proven_only": proven_only,
        "board": board,
        "address_window": address_window,
        "dump_changed": dump_changed,
        "step": step,
        "time_axis": time_axis,
        "sliding": sliding,
        "states": states,
    }
    if isinstance(shapes, list | tuple) and shapes and all(isinstance(s, Mapping) for s in shapes):
        return combined(list(_for_each_shape(graph, options_of(keywords), shapes, dump_dir)))
    return compile_with(graph, options_of(keywords), dump_dir)


def _for_each_shape(
    graph: Graph, options: Options, choices: Sequence[Any], dump_dir: PathLike | None
) -> Iterator[Program]:
    """Compile for each choice of shapes. The dumps go to `shape1`, `shape2` and so on."""
    if len(choices) > 1 and (options.step or options.states):
        raise error("option-value", "a program with a step or states takes only one shape")
    options = rereadable(replace(options, has_other_shapes=len(choices) > 1))
    for number, shapes in enumerate(choices, 1):
        folder = dump_dir and Path(dump_dir, f"shape{number}")
        yield compile_with(graph, replace(options, shapes=shapes), folder)


def options_of(keywords: Mapping[str, Any]) -> Options:
    """Validate keyword arguments of `compile`, and return them as `Options`."""
    known = list(inspect.signature(compile).parameters)[1:]
    for name in keywords:
        if name not in known:
            raise error("option-name", f"there is no option {name}{suggestion(name, known)}")
    given = {name: value for name, value in keywords.items() if name != "dump_dir"}
    board = given.pop("board", None)
    return checked_options(**given, board_modes=None if board is None else read_board_modes(board))


def pass_context(options: Options) -> PassContext:
    return PassContext(rereadable(options), Rk3588(options))


def compile_with(
    graph: Graph,
    options: Options,
    dump_dir: PathLike | None = None,
    observe: Callable[[PassRecord], None] = lambda record: None,
) -> Program:
    """Compile `graph`. If int8 misses the budget or is slower than float16, that is taken."""
    graph, options = bound(graph, options), rereadable(options)
    program = compile_once(graph, options, dump_dir, observe)
    if program.precision is not Precision.INT8 or has_quantized_values(graph):
        return program
    assert program.measurement
    in_float16 = replace(options, precision=Precision.FLOAT16, max_error=options.error_budget)
    if max(program.measurement.errors.values(), default=0) > ROOM * options.error_budget:
        warn("no layer can be int8 within the error budget, so the program is in float16")
        return compile_once(graph, in_float16, dump_dir, observe)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", IrcWarning)
        rival = compile_once(graph, replace(in_float16, calibration=None, max_error=math.inf))
    if (ours := _microseconds(program)) > (theirs := _microseconds(rival)):
        # Compile float16 again with the error budget, which may make it slower than int8.
        rival = compile_once(graph, in_float16, dump_dir, observe)
        if ours > (theirs := _microseconds(rival)):
            warn(f"int8 would take {_times(ours, theirs)}, so the program is in float16")
            return rival
        program = compile_once(graph, options, dump_dir, observe)
    if ours > max(_LITTLE_GAIN * theirs, _SHORT_US):
        warn(f"int8 gains little here: it takes {_times(ours, theirs)}")
    assert program.measurement
    program.measurement.float16_microseconds = theirs or None
    return program


def _times(ours: float, theirs: float) -> str:
    return f"an estimated {ours / 1000:.3g} ms, and float16 {theirs / 1000:.3g} ms"


def _microseconds(program: Program) -> float:
    return round(max((event.end for event in timeline(program)), default=0.0), 1)


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Raise the garbage collector's threshold for a while.

    A compilation makes millions of small objects and few cycles. At Python's own threshold,
    looking for cycles takes a sixth of the time.
    """
    before = gc.get_threshold()
    if not 0 < before[0] < _OBJECTS_BETWEEN_COLLECTIONS:  # Another thread or the user has set it.
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _threaded_blas() -> ThreadpoolController:
    """The BLAS libraries that use several threads, and so that no other compilation has limited."""
    return _THREAD_POOLS.select(num_threads=list(range(2, 1025)))


@_collecting_rarely()
def compile_once(
    graph: Graph,
    options: Options,
    dump_dir: PathLike | None = None,
    observe: Callable[[PassRecord], None] = lambda record: None,
) -> Program:
    """Run the passes and the code generator on a graph whose shapes are bound."""
    has_float32 = any(node.type.dtype is DType.FLOAT32 for node in graph if node.inputs)
    precision, context = options.precision, pass_context(options)
    if has_quantized_values(graph):
        precision = Precision.INT8 if precision is Precision.FLOAT16 else precision
    # The products of a probe are too small to share out, so more threads would only spin.
    with _threaded_blas().limit(limits=1 if options.calibration is None else None):
        for record in run_passes(graph, PIPELINE, context, dump_dir):
            graph = record.after
            observe(record)
    program = generate(graph, options, precision if has_float32 else None)
    return replace(program, bgr_inputs=options.bgr_inputs, measurement=context.measurement)


def bound(graph: Graph, options: Options) -> Graph:
    """Return `graph` with its input shapes bound. Raises if a shape is unknown or too large."""
    check_is_graph(graph)
    graph = with_a_length(bind_shapes(graph, options.shapes), options)
    require_static(graph)
    check_tensor_sizes(graph)
    return graph
