"""The Python API for building a graph. Each error is raised by the call that caused it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, overload

from numpy.typing import ArrayLike, DTypeLike

from irc.data.arrays import as_numbers, fit
from irc.data.limits import MAX_NESTING, check_node_count
from irc.diagnostics import IrcError, Location, caller_location, error, listing, suggestion, warn
from irc.frontend.types import literal_dtype, tensor_type
from irc.ir.assembler import Assembler, warnings_of
from irc.ir.graph import Graph
from irc.ir.names import FreshNames, is_unicode
from irc.ops.base import Op, Signature
from irc.ops.moves import Identity
from irc.ops.sources import Const, Data, Held, check_constant_type
from irc.ops.values import shown
from irc.tensor import TensorType

Results = TypeVar("Results", bound="Value | tuple[Value, ...]")


@dataclass(frozen=True, eq=False)
class Value:
    """A handle to a tensor in the graph that a `Builder` is making."""

    name: str
    type: TensorType
    builder: Builder = field(repr=False)


@dataclass(frozen=True)
class Composite(Generic[Results]):
    """A user-defined operator: a Python function that adds other operators to a builder."""

    name: str
    signature: Signature
    function: Callable[..., Results]


def composite(function: Callable[..., Results]) -> Composite[Results]:
    """Turn `function(builder, *inputs)` into an operator that `Builder.add` accepts."""
    if not inspect.isroutine(function):
        raise error("unknown-operator", f"composite takes a function, not {shown(function)}")
    return Composite(function.__name__, Signature.of(function), function)


@contextmanager
def _at_the_caller() -> Iterator[Location]:
    location = caller_location()
    try:
        yield location
    except IrcError as refusal:
        raise refusal.at(location) from None


class Builder:
    """Builds a graph one node at a time. The builder stays usable after a call raises an error."""

    def __init__(self, name: str = "main") -> None:
        with _at_the_caller():
            self._assembler = Assembler(_valid(name))
        self._names = FreshNames()
        self._expanding: list[Composite[Any]] = []
        # The name of the outermost composite call that is being expanded.
        self._origin: str | None = None

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int], format: str = "ND") -> Value:
        """Add an input to the graph.

        A dim of -1 is unknown, and the shape `[-2]` is an unknown rank.
        """
        with _at_the_caller() as location:
            return self._node(name, Data(type=tensor_type(dtype, shape, format)), [], location)

    def const(
        self, name: str, values: ArrayLike, format: str = "ND", dtype: DTypeLike | None = None
    ) -> Value:
        """Add a constant that holds a copy of `values`, in their own dtype unless `dtype` is given.

        Python floats become float32 and Python integers int32, as in .ir text.
        """
        with _at_the_caller() as location:
            array = as_numbers(values, f"the constant {name}", "const")
            if dtype is None:
                dtype = array.dtype if hasattr(values, "dtype") else literal_dtype(array)
            type = tensor_type(dtype, array.shape, format)
            check_constant_type(type)
            stored = fit(array, type, f"the constant {name}", "const")
            op = Const(type=type, source=Held(stored.copy() if stored is array else stored))
            return self._node(name, op, [], location)

    @overload
    def add(
        self, op: Op, /, *inputs: Value | None, name: str | None = None, **named: Value | None
    ) -> Value: ...

    @overload
    def add(
        self,
        op: Composite[Results],
        /,
        *inputs: Value | None,
        name: str | None = None,
        **named: Value | None,
    ) -> Results: ...

    def add(
        self,
        op: Op | Composite[Any],
        /,
        *inputs: Value | None,
        name: str | None = None,
        **named: Value | None,
    ) -> Any:
        """Apply an operator to inputs, given by position or by name (`offset_w=o`)."""
        with _at_the_caller() as location:
            if not isinstance(op, Op | Composite):
                fix = f"; write {op.__name__}()" if inspect.isclass(op) else ""
                raise error("unknown-operator", f"add takes an operator, not {shown(op)}{fix}")
            ordered = self._ordered(op, inputs, named)
            if isinstance(op, Op):
                return self._node(name, op, ordered, location)
            return self._expand(name, op, ordered, location)

    def build(self, *outputs: Value) -> Graph:
        """Return the verified graph that computes `outputs`. The builder remains usable."""
        with _at_the_caller():
            if len(outputs) == 1 and isinstance(outputs[0], list | tuple):
                outputs = tuple(outputs[0])
            names = [self._own(value).name for value in outputs]
            if not names:
                raise error("result-count", "a graph needs at least one output")
            if len(set(names)) < len(names):
                raise error("duplicate-name", f"an output is given twice: {listing(names, 'and')}")
            graph = self._assembler.graph.pruned(names)
            if flaws := self._assembler.flaws(node.name for node in graph):
                raise IrcError(*flaws)
            return graph

    def _ordered(
        self,
        op: Op | Composite[Any],
        inputs: Sequence[Value | None],
        named: dict[str, Value | None],
    ) -> list[Value | None]:
        roles = op.signature.names
        ordered = [*inputs, *[None] * (len(roles) - len(inputs))]
        for role, value in named.items():
            if role not in roles:
                hint = suggestion(role, roles) or f"; attributes go in {op.name}(...)"
                raise error("unknown-attribute", f"{op.name} has no input {role}{hint}")
            if ordered[roles.index(role)] is not None:
                raise error("duplicate-argument", f"{role} is given by position and by name")
            ordered[roles.index(role)] = value
        if mismatch := op.signature.mismatch(ordered):
            raise error("input-count", f"{op.name} {mismatch}")
        return [None if value is None else self._own(value) for value in ordered]

    def _own(self, value: object) -> Value:
        if not isinstance(value, Value):
            message = f"expected what input, const or add returned, not {shown(value)}"
            raise error("input-type", message)
        if value.builder is not self:
            raise error("input-type", f"{value.name} belongs to another Builder")
        return value

    def _new_name(self, name: str | None, default: str) -> str:
        stem = default.lower() if name is None else _valid(name)
        if self._origin:
            return self._names.take(f"{self._origin}_{stem}")
        if name is None:
            return self._names.take_numbered(stem)
        if name in self._assembler.graph:
            raise error("duplicate-name", f"{name} is already defined; choose a new name")
        self._names.taken.add(name)
        return name

    def _node(
        self, name: str | None, op: Op, inputs: Sequence[Value | None], location: Location
    ) -> Value:
        graph, operands = self._assembler.graph, [value.name if value else None for value in inputs]
        check_node_count(len(graph) + 1)
        name = self._new_name(name, type(op).__name__)
        found = self._assembler.add(name, op, operands, location, self._origin)
        if found or name not in graph:
            raise IrcError(*(found or self._assembler.flaws(operands)))
        for warning in warnings_of(graph, name):
            warn(warning)
        return Value(name, graph[name].type, self)

    def _expand(
        self, name: str | None, op: Composite[Any], inputs: list[Value | None], location: Location
    ) -> Value | tuple[Value, ...]:
        if op in self._expanding:
            raise error("recursion", f"{op.name} uses itself; operators are inlined, so none can")
        if len(self._expanding) == MAX_NESTING:
            raise error("too-deep", f"operators made in Python may nest {MAX_NESTING} deep")
        outer, name = self._origin, self._new_name(name, op.name)
        self._expanding.append(op)
        self._origin = outer or name
        try:
            results = op.function(self, *inputs)
        except IrcError as refusal:
            note = f" (in {op.name}, used from line {location.line})" if outer is None else ""
            noted = (replace(d, message=d.message + note) for d in refusal.diagnostics)
            raise IrcError(*noted) from None
        finally:
            self._expanding.pop()
            self._origin = outer
        if not isinstance(results, tuple):
            return self._own(results) if outer else self._result(name, results, name, location)
        if outer:
            return tuple(map(self._own, results))
        names = (self._names.take(f"{name}_{index}") for index in range(len(results)))
        return tuple(
            self._result(n, r, name, location) for n, r in zip(names, results, strict=True)
        )

    def _result(self, name: str, value: Value, origin: str, location: Location) -> Value:
        """Give a composite's result the name that its caller chose.

        The result's node is added again under `name`. An Identity is used instead if the node has
        other users or comes from outside the composite.
        """
        node = self._assembler.graph[self._own(value).name]
        if node.origin != origin or self._assembler.graph.users(node.name):
            return self._node(name, Identity(), [value], location)
        self._assembler.add(name, node.op, node.inputs, node.location, origin)
        return Value(name, node.type, self)


def _valid(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise error("name-value", f"a name is a string that is not empty, not {shown(name)}")
    if not is_unicode(name):
        raise error("name-value", f"a name may hold only Unicode's characters, not {shown(name)}")
    return str(name)
