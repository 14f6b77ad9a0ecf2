"""PyTorch's modules and exported programs, by way of its own ONNX exporter."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from onnx import ModelProto

from irc.data.files import open_regular, reading
from irc.diagnostics import error
from irc.frontend.onnx.model import first_line


def export_module(module: Any, args: Any) -> ModelProto:
    """The module in evaluation mode. It is left in the mode that it had."""
    torch = _torch()
    if not isinstance(module, torch.nn.Module | torch.export.ExportedProgram):
        message = f"from_torch takes a torch.nn.Module, not a {type(module).__name__}"
        raise error("torch-export", message)
    parts = module.modules() if isinstance(module, torch.nn.Module) else ()
    training = [part for part in parts if part.training]
    try:
        for part in training:
            part.training = False
        return _exported(module, tuple(args) if isinstance(args, tuple | list) else (args,))
    finally:
        for part in training:
            part.training = True


def export_file(path: Path) -> ModelProto:
    """What `torch.export.save` wrote."""
    with reading(path), open_regular(path) as stream:
        torch = _torch()
        with _as_errors("torch-file", "this is not a program that torch.export.save wrote"):
            program = torch.export.load(stream)
    return _exported(program, ())


def _exported(model: Any, args: tuple[Any, ...]) -> ModelProto:
    with _as_errors("torch-export", "PyTorch cannot export the model to ONNX"):
        proto: ModelProto = (
            _torch().onnx.export(model, args, dynamo=True, verbose=False).model_proto
        )
    return proto


def _torch() -> Any:
    try:
        import_module("onnxscript")  # which the exporter needs
        return import_module("torch")
    except ImportError as missing:
        message = f"reading from PyTorch needs {missing.name}: pip install torch onnxscript"
        raise error("torch-missing", message) from None


@contextmanager
def _as_errors(rule: str, what: str) -> Iterator[None]:
    """Turn PyTorch's failures into one line, and keep its notes on its own workings quiet."""
    muted = logging.root.manager.disable
    logging.disable(max(muted, logging.ERROR))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.filterwarnings("ignore", module=r"(torch|onnxscript)\.")
            yield
    except Exception as failure:  # tracing runs the user's own code, which may raise anything
        cause: BaseException = failure
        while cause.__cause__:
            cause = cause.__cause__
        raise error(rule, f"{what} ({type(cause).__name__}: {first_line(cause)})") from failure
    finally:
        logging.disable(muted)
