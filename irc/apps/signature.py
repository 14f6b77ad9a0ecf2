"""onnxruntime's types that describe a model and hold its inputs, and its checks of a feed."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto, ValueInfoProto, helper

from irc.apps.cpu import as_onnxruntime_error
from irc.diagnostics import IrcError, error, listing, suggestion
from irc.tensor import Array


@dataclass
class NodeArg:
    """Describes an input or an output. Each dim is a size, a symbolic name, or None."""

    name: str
    type: str
    shape: list[int | str | None]

    @staticmethod
    def of(value: ValueInfoProto) -> "NodeArg":
        dims: list[int | str | None] = [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or None
            for dim in value.type.tensor_type.shape.dim
        ]
        return NodeArg(value.name, _type_name(value.type), dims)


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _type_name(type: TypeProto) -> str:
    match type.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(type.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(type.optional_type.elem_type)})"
        case "map_type":
            key = TensorProto.DataType.Name(type.map_type.key_type).lower()
            return f"map({key},{_type_name(type.map_type.value_type)})"
    return f"tensor({TensorProto.DataType.Name(type.tensor_type.elem_type).lower()})"


def invalid(rule: str, message: str) -> IrcError:
    return as_onnxruntime_error("InvalidArgument", error(rule, message))


class Inputs:
    """The inputs that a feed must give, and the initializers that it may override."""

    def __init__(self, required: list[ValueInfoProto], optional: list[ValueInfoProto]) -> None:
        self._arguments = {value.name: NodeArg.of(value) for value in (*required, *optional)}
        self._required = {v.name for v in required if not v.type.HasField("optional_type")}
        self._absent = {v.name: None for v in required if v.name not in self._required}
        self._dtypes = {
            value.name: helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            for value in (*required, *optional)
            if value.type.tensor_type.elem_type not in (TensorProto.UNDEFINED, TensorProto.STRING)
        }

    def checked(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Check the feed, and return it with tensors as arrays. onnxruntime checks other values."""
        if not isinstance(feed, Mapping):
            raise invalid("input-name", f"inputs go in a dict by name, not a {type(feed).__name__}")
        if missing := self._required - feed.keys():
            message = (
                f"Required inputs ({sorted(missing)}) are missing from input feed ({[*feed]})."
            )
            raise as_onnxruntime_error("ValueError", error("input-missing", message))
        values: dict[str, Any] = dict(self._absent)
        for name, value in feed.items():
            if name not in self._arguments:
                known = self._arguments
                hint = suggestion(str(name), known) or f"; the inputs are {listing(known, 'and')}"
                raise invalid("input-name", f"Invalid input name: {name}{hint}")
            values[name] = self._tensor(name, value) if name in self._dtypes else value
        return values

    def _tensor(self, name: str, value: Any) -> Any:
        declared, dtype = self._arguments[name], self._dtypes[name]
        try:  # A list gets the declared dtype, and an `OrtValue` is unwrapped.
            x = np.asarray(value, dtype) if isinstance(value, list | tuple) else value
            x = np.asarray(x.numpy() if hasattr(x, "numpy") else x)
        except (ValueError, TypeError, OverflowError) as failure:
            raise invalid("input-dtype", f"the input {name} is no array: {failure}") from None
        if x.dtype != dtype:
            message = f"Unexpected input data type. {name} is {x.dtype}; expected {declared.type}"
            raise invalid("input-dtype", message)
        shape = declared.shape
        if shape and len(shape) != x.ndim:
            message = f"Invalid rank for input: {name} Got: {x.ndim} Expected: {len(shape)}"
            raise invalid("input-shape", message)
        for dim, size in zip(shape, x.shape, strict=False):
            if isinstance(dim, int) and dim != size:
                got = f"Got: {list(x.shape)} Expected: {shape}"
                raise invalid("input-shape", f"Got invalid dimensions for input: {name} {got}")
        return x


class IOBinding:
    """Holds a run's inputs, and the names of its outputs, each with an optional array to fill."""

    def __init__(self) -> None:
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Array | None] = {}
        self._results: list[Array] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self.inputs[name] = _array_at(buffer_ptr, device_type, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] = (),
        buffer_ptr: int | None = None,
    ) -> None:
        self.outputs[name] = (
            _array_at(buffer_ptr, device_type, element_type, shape) if buffer_ptr else None
        )

    def take(self, results: list[Array]) -> None:
        """Keep a run's results, and copy them to the arrays that were bound for them."""
        for (name, target), result in zip(self.outputs.items(), results, strict=True):
            if target is not None:
                if (target.dtype, target.shape) != (result.dtype, result.shape):
                    message = f"the output {name} is {result.dtype}{list(result.shape)}"
                    raise invalid("output-shape", f"{message}, which its buffer is not")
                target[...] = result
        self._results = results

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [result.copy() for result in self._results]

    def get_outputs(self) -> list[Any]:
        return list(map(import_module("onnxruntime").OrtValue.ortvalue_from_numpy, self._results))

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for, as the arrays are in the host's memory."""

    synchronize_outputs = synchronize_inputs


def _array_at(address: int, device: str, element_type: Any, shape: Sequence[int]) -> Array:
    if device != "cpu":
        raise invalid("input-device", f"only memory of the cpu can be bound, not of {device}")
    is_code = isinstance(element_type, int)  # an ONNX type code instead of a numpy dtype
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(element_type) if is_code else element_type)
    memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
