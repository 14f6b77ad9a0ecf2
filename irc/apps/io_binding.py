"""onnxruntime's `IOBinding`, for arrays in the host's memory."""

import ctypes
import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
from onnx import helper

from irc.apps.signature import invalid
from irc.tensor import Array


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
