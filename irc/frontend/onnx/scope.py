"""Holds the graph that is being imported, and maps each ONNX name to a value in it."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, helper

from irc.data.limits import check_node_count
from irc.diagnostics import Location, error
from irc.frontend.onnx.tensors import dtype_of
from irc.ir.deferred import add_resolved
from irc.ir.graph import Graph, Node
from irc.ir.names import FreshNames
from irc.ops import Const, Identity, Shape
from irc.ops.base import Op
from irc.tensor import Array, Format

Value: TypeAlias = Node[Any]
# A list stands for an ONNX sequence, which has no node in the graph.
Result: TypeAlias = Value | list[Value]

UINT16_SHIFT = 1 << 15


class Scope:
    """The graph under construction, and its table of ONNX names.

    Values keep their ONNX names, and each node's origin is the ONNX node that it came from.
    """

    def __init__(
        self,
        location: Location,
        taken: Iterable[str],
        channels_first: Mapping[str, int],
        read: Callable[[TensorProto], Array],
    ) -> None:
        self.graph = Graph("")
        self.names = FreshNames(taken)
        self.array = read
        # For each value that depends on run-time data, and not only on shapes, the graph inputs
        # that it depends on.
        self.run_time: dict[str, frozenset[str]] = {}
        # Initializers and folded constants, which join the graph when first used.
        self.stored: dict[str, TensorProto | Array] = {}
        # irc has no uint16. These values are stored as int16, shifted down by 32768, and only
        # QuantizeLinear and DequantizeLinear may use them.
        self.shifted: set[str] = set()
        self._location = location
        self._channels_first = channels_first
        self._aliases: dict[str, Result] = {}
        self._newest: Value | None = None

    def start(self, interface: Graph) -> None:
        """Start building from `interface`, a graph that holds only the model's inputs."""
        self.graph = interface
        self.run_time = {name: frozenset([name]) for name in interface.inputs}

    def __contains__(self, name: str) -> bool:
        return name in self.graph or name in self._aliases or name in self.stored

    def result(self, name: str) -> Result:
        result = self.held(name)
        if not isinstance(result, list) and result.name in self.shifted:
            raise error("onnx-dtype", f"{name} is uint16, which irc only quantizes and dequantizes")
        return result

    def held(self, name: str) -> Result:
        """Return the value for an ONNX name, even if it is one of the `shifted` uint16 values."""
        if name in self._aliases:
            return self._aliases[name]
        if name in self.graph:
            return self.graph[name]
        if name not in self.stored:
            raise error("onnx-invalid", f"the value {name} is used, but nothing defines it")
        if isinstance(array := self.stored[name], TensorProto):
            array = self.array(array)
        if array.dtype == np.uint16:
            array = (array.astype(np.int32) - UINT16_SHIFT).astype(np.int16)
            self.shifted.add(name)
        dtype_of(helper.np_dtype_to_tensor_dtype(array.dtype), f"the constant {name}")
        self._newest = None
        constant = Const.of(array, self.format(name, array.ndim))
        return self.graph.add(name, constant, (), self._location)

    def value(self, name: str) -> Value:
        if isinstance(result := self.result(name), list):
            raise error("onnx-dtype", f"{name} is a sequence, which irc has no dtype for")
        return result

    def is_tensor(self, name: str) -> bool:
        """Whether `name` could be a graph's output, which a sequence or a uint16 value cannot."""
        return not (isinstance(self._aliases.get(name), list) or name in self.shifted)

    def depends_on(self, name: str) -> str | None:
        """Say what `name` depends on: the inputs' "elements", only their "shapes", or None."""
        if name in self.stored:
            return None
        result = self.held(name)
        names = [value.name for value in (result if isinstance(result, list) else [result])]
        if any(name in self.run_time for name in names):
            return "elements"
        return None if all(map(self.graph.is_constant, names)) else "shapes"

    def elements(self, value: Value) -> Array:
        """Evaluate a constant value, and return its elements."""
        return np.asarray(self.graph.constant(value.name).values)

    def format(self, name: str, rank: int) -> Format:
        return Format.channels_first(rank) if self._channels_first.get(name) == rank else Format.ND

    def add(self, op: Op, inputs: Sequence[Value | None], stem: str, origin: str) -> Value:
        check_node_count(len(self.graph))
        names = [value.name if value else None for value in inputs]
        name = self.names.take(f"{stem}_{op.name.lower()}")
        self._newest = add_resolved(self.graph, name, op, names, self._location, origin)
        self._note_dependence(self._newest)
        return self._newest

    def bind(self, name: str, result: Result, origin: str, needs_node: bool = False) -> None:
        """Give `result` its ONNX name, by renaming the newest node or else by an alias.

        With `needs_node`, as for a model's output, an Identity is added in place of an alias.
        """
        if name in self.graph or name in self._aliases:
            raise error("duplicate-name", f"{name} is already defined")
        if result is not self._newest:
            if isinstance(result, list) or not needs_node:
                self.alias(name, result)
                return
            self.add(Identity(), [result], name, origin)
        if result.name in self.shifted:
            self.shifted.add(name)
        self._note_dependence(self.graph.rename_last(name))
        self._newest = None

    def alias(self, name: str, result: Result) -> None:
        self._aliases[name] = result
        self._newest = None  # A node that an alias may refer to must not be renamed afterwards.

    def _note_dependence(self, node: Value) -> None:
        sources = [self.run_time[name] for name in node.operands if name in self.run_time]
        if sources and not isinstance(node.op, Shape):
            self.run_time[node.name] = functools.reduce(frozenset.union, sources)
