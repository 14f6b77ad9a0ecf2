"""The fallback to onnxruntime, for the parts of a model that irc cannot compile."""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from irc.diagnostics import IrcError, error
from irc.frontend.onnx.model import names_defined, names_read, needed_nodes, nested_graphs
from irc.frontend.onnx.tensors import external_data

PROVIDER = "IrcExecutionProvider"
OVERRIDABLE_IR_VERSION = 4  # Before this version, every initializer was also an input.
_options_lock = threading.Lock()


def as_onnxruntime_error(kind: str, refusal: IrcError) -> IrcError:
    """Return `refusal` as an IrcError that is also the onnxruntime exception named `kind`."""
    return _error_class(kind)(*refusal.diagnostics)


@cache
def _error_class(kind: str) -> type[IrcError]:
    bases: list[type] = [ValueError] if kind == "ValueError" else []
    try:
        bases = bases or [getattr(import_module("onnxruntime.capi._pybind_state"), kind)]
    except ImportError:
        return IrcError
    return type(kind, (IrcError, *bases), {"__reduce__": lambda self: (IrcError, self.args)})


def external_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    for body in nested_graphs(graph):
        tensors = [*body.initializer, *(a.t for node in body.node for a in node.attribute)]
        yield from (tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL)


@dataclass
class Cpu:
    """Opens onnxruntime sessions for parts of `model`, with the client's session options."""

    model: ModelProto
    converted: ModelProto  # the model as irc reads it, with functions inlined and a newer opset
    file: Path | None  # External data is looked up next to this file.
    options: Any
    keywords: dict[str, Any]

    def set_providers(self, providers: Sequence[Any] | None, options: Sequence[Any] | None) -> None:
        """Store the client's providers, except irc's own. Each is a name, maybe with options."""
        pairs = zip(providers or (), options or repeat(None), strict=False)
        kept = [(name, own) if own else name for name, own in pairs if name != PROVIDER]
        self.keywords |= {"providers": kept or ["CPUExecutionProvider"], "provider_options": None}

    def dtype(self, name: str) -> np.dtype[Any]:
        """The dtype that the model declares for this input."""
        declared = next(value for value in self.model.graph.input if value.name == name)
        return helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)

    def open(self, values: Mapping[str, Any], outputs: Sequence[str], reason: str) -> Any:
        """Return an onnxruntime session that computes `outputs` from inputs like `values`.

        `reason` says why the NPU cannot, and appears in the error if onnxruntime is not installed.
        """
        try:
            # An application may have put irc's class in place of `onnxruntime.InferenceSession`.
            module = import_module("onnxruntime.capi.onnxruntime_inference_collection")
        except ImportError:
            message = (
                f"{reason}; running that on the CPU needs onnxruntime: pip install onnxruntime"
            )
            raise error("missing-package", message) from None
        piece = self._piece(values, outputs).SerializeToString()
        options = self.options or module.C.SessionOptions()
        # Clear the path, or onnxruntime would save this part as the client's optimized model.
        with _options_lock:
            path, options.optimized_model_filepath = options.optimized_model_filepath, ""
            try:
                return module.InferenceSession(piece, options, **self.keywords)
            finally:
                options.optimized_model_filepath = path

    def _piece(self, values: Mapping[str, Any], outputs: Sequence[str]) -> ModelProto:
        # onnx's converter can change what an old model means, so the original is preferred.
        is_original = {*values, *outputs}.issubset(names_defined(self.model.graph))
        model = self.model if is_original else self.converted
        source = model.graph
        nodes = needed_nodes(source.node, outputs, values)
        read: Collection[str] = {*outputs, *(n for node in nodes for n in names_read(node))}
        declared = {value.name: value for value in source.input}
        graph = helper.make_graph(
            nodes,
            source.name or "part",
            [
                declared.get(name) or _declared(name, x)
                for name, x in values.items()
                if name in read
            ],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [t for t in source.initializer if t.name in read and t.name not in values],
            sparse_initializer=[t for t in source.sparse_initializer if t.values.name in read],
        )
        for tensor in external_tensors(graph):
            tensor.raw_data = external_data(tensor, self.file, set()).tobytes()
            tensor.data_location = TensorProto.DEFAULT
            del tensor.external_data[:]
        return helper.make_model(
            graph,
            opset_imports=model.opset_import,
            functions=model.functions,
            ir_version=max(model.ir_version, OVERRIDABLE_IR_VERSION),
        )


def _declared(name: str, value: Any) -> ValueInfoProto:
    """Declare an ONNX input of any shape, with the type of this array or list of arrays."""
    is_sequence = isinstance(value, list)
    array = (value or [np.float32(0)])[0] if is_sequence else value
    declare = (
        helper.make_tensor_sequence_value_info if is_sequence else helper.make_tensor_value_info
    )
    return declare(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
