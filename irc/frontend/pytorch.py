"""Imports PyTorch modules and .pt2 files by running PyTorch's own ONNX exporter."""

import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import astuple
from importlib import import_module
from pathlib import Path
from typing import Any

from onnx import ModelProto, helper

from irc.data.files import open_regular, reading
from irc.diagnostics import NOWHERE, Location, error
from irc.frontend.onnx.bodies import renamed
from irc.frontend.onnx.model import first_line, names_defined
from irc.ir.names import FreshNames

# What to do about a failure, by the name of PyTorch's exception.
_ADVICE = {
    "GuardOnDataDependentSymNode": (
        "; the module branches or loops on a tensor's values, which one graph cannot hold: use "
        'torch.where, or torch.compile(module, backend="irc"), which splits the module there'
    ),
    "DispatchError": (
        '; torch.compile(module, backend="irc") leaves what ONNX has no operator for to PyTorch'
    ),
    "ConstraintViolationError": "; the module fixes a dim that dynamic_shapes leaves open",
}


def export_module(
    module: Any, args: Any, kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None
) -> Any:
    """Export `module` in evaluation mode as an `ONNXProgram`, then restore its training flags."""
    torch = _torch()
    if not isinstance(module, torch.nn.Module | torch.export.ExportedProgram):
        message = f"from_torch takes a torch.nn.Module, not a {type(module).__name__}"
        raise error("torch-export", message)
    parts = module.modules() if isinstance(module, torch.nn.Module) else ()
    training = [part for part in parts if part.training]
    try:
        for part in training:
            part.training = False
        args = tuple(args) if isinstance(args, tuple | list) else (args,)
        with _as_errors("torch-export", "PyTorch cannot export the model to ONNX"):
            named = {"kwargs": kwargs and dict(kwargs), "dynamic_shapes": dynamic_shapes}
            return torch.onnx.export(module, args, **named, dynamo=True, verbose=False)
    finally:
        for part in training:
            part.training = True


def export_file(path: Path) -> ModelProto:
    """Load a .pt2 file that `torch.export.save` wrote, and export it to ONNX."""
    with reading(path), open_regular(path) as stream:
        torch = _torch()
        with _as_errors("torch-file", "this is not a program that torch.export.save wrote"):
            program = torch.export.load(stream)
    return with_named_outputs(export_module(program, ()))


def with_named_outputs(export: Any) -> ModelProto:
    """The exported model, with its outputs named after the keys and fields that hold them.

    `{"logits": a, "states": (b, c)}` gives `logits`, `states.0` and `states.1`. A result that is
    in no dict, named tuple or dataclass keeps the name that PyTorch gave it.
    """
    pytree, program = import_module("torch.utils._pytree"), export.exported_program
    model: ModelProto = export.model_proto
    specs = [spec for spec in program.graph_signature.output_specs if "USER_OUTPUT" in str(spec)]
    tree = pytree.tree_unflatten(range(len(specs)), program.call_spec.out_spec)
    paths = [
        path
        for path, index in pytree.tree_flatten_with_path(tree)[0]
        if specs[index].arg.name  # The exporter drops a result that is None.
    ]
    inputs = {value.name for value in model.graph.input}
    names = {}
    for position, path in enumerate(paths, len(model.graph.output) - len(paths)):
        if not all(isinstance(key, pytree.SequenceKey) for key in path):
            name = ".".join(str(*astuple(key)) for key in path)
            names[position] = f"{name}_out" if name in inputs else name
    defined = names_defined(model.graph)
    if clashes := set(names.values()).intersection(defined):
        fresh = FreshNames([*defined, *names.values()])
        model.graph.CopyFrom(renamed(model.graph, {n: fresh.take(n) for n in sorted(clashes)}))
    for position, name in names.items():
        output = model.graph.output[position]
        model.graph.node.append(helper.make_node("Identity", [output.name], [name]))
        output.name = name
    return model


def _torch() -> Any:
    try:
        import_module("onnxscript")  # PyTorch's ONNX exporter needs this package.
        return import_module("torch")
    except ImportError as missing:
        message = f"reading from PyTorch needs {missing.name}: pip install torch onnxscript"
        raise error("torch-missing", message) from None


@contextmanager
def _as_errors(rule: str, what: str) -> Iterator[None]:
    """Turn any exception in the block into a one-line error, and silence PyTorch's logging."""
    muted, notes = logging.root.manager.disable, io.StringIO()
    logging.disable(max(muted, logging.ERROR))
    try:
        with warnings.catch_warnings(), redirect_stdout(notes), redirect_stderr(notes):
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.filterwarnings("ignore", module=r"(torch|onnxscript)\.")
            yield
    except Exception as failure:  # Tracing runs the user's own code, which may raise anything.
        causes: list[BaseException] = [failure]
        while cause := causes[-1].__cause__:
            causes.append(cause)
        kinds = [type(cause).__name__ for cause in causes]
        advice = next((_ADVICE[kind] for kind in kinds if kind in _ADVICE), "")
        message = f"{what} ({kinds[-1]}: {first_line(causes[-1])}){advice}"
        raise error(rule, message, _line_in_module(causes[-1])) from failure
    finally:
        logging.disable(muted)


def _line_in_module(failure: BaseException) -> Location:
    """The innermost line of the module's own code that was running when the export failed."""
    frames = traceback.extract_tb(failure.__traceback__)
    for frame in reversed([frame for frame in frames if frame.name == "forward"]):
        if not frame.filename.startswith(("<", f"{_torch().__path__[0]}/")):
            return Location(frame.filename, frame.lineno, 1, frame.line)
    return NOWHERE
