"""An open graph compiler for the RK3588's NPU.

The public names are imported on first use, so that running a `.npu` file loads none of the
compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from irc.version import __version__ as __version__

if TYPE_CHECKING:
    from irc import ops as ops
    from irc import runtime as runtime
    from irc import selftest as selftest
    from irc import testing as testing
    from irc.apps.inference_session import InferenceSession as InferenceSession
    from irc.apps.jit import jit as jit
    from irc.compiler import compile as compile
    from irc.diagnostics import Diagnostic as Diagnostic
    from irc.diagnostics import IrcError as IrcError
    from irc.diagnostics import IrcWarning as IrcWarning
    from irc.frontend import from_torch as from_torch
    from irc.frontend import load as load
    from irc.frontend import parse as parse
    from irc.frontend.builder import Builder as Builder
    from irc.frontend.builder import composite as composite
    from irc.ir.evaluate import evaluate as evaluate
    from irc.ir.graph import Graph as Graph
    from irc.options import ImageInput as ImageInput
    from irc.program import Program as Program
    from irc.runtime.feed import Feed as Feed
    from irc.runtime.mismatch import DeviceMismatch as DeviceMismatch
    from irc.runtime.session import Session as Session
    from irc.tensor import TensorType as TensorType

_HOMES = {
    "Builder": "irc.frontend.builder",
    "DeviceMismatch": "irc.runtime.mismatch",
    "Diagnostic": "irc.diagnostics",
    "Feed": "irc.runtime.feed",
    "Graph": "irc.ir.graph",
    "ImageInput": "irc.options",
    "InferenceSession": "irc.apps.inference_session",
    "IrcError": "irc.diagnostics",
    "IrcWarning": "irc.diagnostics",
    "Program": "irc.program",
    "Session": "irc.runtime.session",
    "TensorType": "irc.tensor",
    "compile": "irc.compiler",
    "composite": "irc.frontend.builder",
    "evaluate": "irc.ir.evaluate",
    "from_torch": "irc.frontend",
    "jit": "irc.apps.jit",
    "load": "irc.frontend",
    "parse": "irc.frontend",
}
_SUBMODULES = ("ops", "runtime", "selftest", "testing")


if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any name.

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"irc.{name}")
        if name in _HOMES:
            return getattr(import_module(_HOMES[name]), name)
        raise AttributeError(f"module 'irc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_SUBMODULES])
