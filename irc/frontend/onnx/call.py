"""Defines mappings, the functions that translate ONNX nodes, and the `Call` that each receives."""

import itertools
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias, TypeVar

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, defs, helper
from onnx.defs import OpSchema

from irc import ops
from irc.diagnostics import IrcError, error
from irc.frontend.onnx.model import checked_schema
from irc.frontend.onnx.scope import Result, Scope
from irc.frontend.onnx.scope import Value as Value
from irc.ir.graph import Graph, Node
from irc.ir.shapes import shape_flag
from irc.ops.base import Ints, Op
from irc.ops.common_constraints import bad_axes
from irc.tensor import Array, DType, Format

Translate: TypeAlias = Callable[["Call"], Result | Iterator[Result | None]]
TranslateT = TypeVar("TranslateT", bound=Translate)
OpT = TypeVar("OpT", bound=Op)

# ONNX's name for each attribute of irc's operators that has another one there.
_ONNX_NAMES = {
    "allow_zero": "allowzero",
    "aspect": "keep_aspect_ratio_policy",
    "block_size": "blocksize",
    "coordinate_mode": "coordinate_transformation_mode",
    "cubic_coefficient": "cubic_coeff_a",
    "groups": "num_groups",
    "keep_dims": "keepdims",
    "last": "select_last_index",
    "negative_slope": "alpha",
}


@dataclass(frozen=True)
class OperatorMapping:
    """The translation of one ONNX operator.

    `translate` returns the node's one result, or yields its results in order.
    """

    translate: Translate
    ignored: Sequence[str]  # The attributes that do not affect inference, and may be left unread.
    schema: OpSchema | None  # The schema of an operator that is not in the ONNX standard.


MAPPINGS: dict[str, OperatorMapping] = {}


def maps(
    *op_types: str, ignoring: Sequence[str] = (), schema: OpSchema | None = None
) -> Callable[[TranslateT], TranslateT]:
    def register(translate: TranslateT) -> TranslateT:
        MAPPINGS.update(dict.fromkeys(op_types, OperatorMapping(translate, ignoring, schema)))
        return translate

    return register


def unsupported(what: str) -> IrcError:
    return error("onnx-unsupported", f"irc does not support {what}")


def needs_shapes(graph: Graph, what: str) -> IrcError:
    """Return the error that `what` needs concrete shapes at import, with the flags to pass."""
    inputs = graph.inputs.items()
    flags = " ".join(shape_flag(name, type) for name, type in inputs if not type.is_static)
    message = f"{what} must be known when the model is read: pass {flags} with the sizes"
    return error("unbound-shape", f"{message} filled in (in Python, irc.load's shapes=)")


@dataclass(frozen=True)
class Site:
    """The context in which a node is translated: the model's main graph, or a subgraph in it."""

    scope: Scope
    origin: str  # The name of the enclosing top-level node of the model.
    exported_opset: int
    # Translates a subgraph into the current graph, given its inputs, and returns its outputs.
    inline: Callable[[GraphProto, Sequence[Result]], list[Result]]


class Call:
    """One ONNX node being translated. `call[i]` is its input `i`; `call.add` emits an irc node."""

    def __init__(self, site: Site, node: NodeProto, schema: OpSchema) -> None:
        self.site = site
        self.scope = site.scope
        self.node = node
        self.op_type = node.op_type
        self.schema = schema
        for attribute in node.attribute:
            _check_attribute(attribute, schema)
        self._given = {attribute.name: _decoded(attribute) for attribute in node.attribute}
        self._read: set[str] = set()
        self._stem = next(filter(None, node.output))

    def __getitem__(self, position: int) -> Value:
        if value := self.optional(position):
            return value
        raise error("onnx-invalid", f"input {position} is missing")

    @property
    def inputs(self) -> list[Value]:
        return [self[position] for position in range(len(self.node.input))]

    def sequence(self, position: int) -> list[Value]:
        names = self.node.input[position : position + 1]
        if not (names and isinstance(result := self.scope.result(names[0]), list)):
            raise error("onnx-invalid", f"input {position} must be a sequence")
        return list(result)

    def optional(self, position: int) -> Value | None:
        names = self.node.input
        return self.scope.value(names[position]) if any(names[position : position + 1]) else None

    def is_constant(self, value: Value | None) -> bool:
        return value is None or self.scope.graph.is_constant(value.name)

    def constant(self, position: int) -> Array | None:
        """Return the values of an input that must be constant, or None if the input is omitted."""
        value = self.optional(position)
        if not self.is_constant(value):
            raise self._not_constant(position)
        return self.scope.elements(value) if value else None

    def ints(self, position: int) -> tuple[int, ...] | None:
        if (values := self.constant(position)) is None:
            return None
        if (
            values.dtype.kind == "f"
            and not (np.isfinite(values) & (values == values.round())).all()
        ):
            raise error("onnx-invalid", f"input {position} must hold integers")
        return tuple(values.astype(np.int64).ravel().tolist())

    def integer(self, position: int, default: int) -> int:
        entries = self.ints(position) or (default,)
        if len(entries) > 1:
            raise error("onnx-invalid", f"input {position} must be one number")
        return entries[0]

    def number(self, position: int) -> float | None:
        values = self.constant(position)
        if values is not None and values.size > 1:
            raise error("onnx-invalid", f"input {position} must be one number")
        if values is None or not values.size:
            return None
        return (int if values.dtype.kind == "i" else float)(values.item())

    def shape_input(self, position: int) -> Value:
        """Return an input that may depend on the model's shapes, but not on its run-time data."""
        if self[position].name in self.scope.run_time:
            raise self._not_constant(position)
        return self[position]

    def attribute(self, name: str, default: Any = None) -> Any:
        """Return an attribute's given value, or else ONNX's default for it, or else `default`."""
        self._read.add(name)
        return self._given.get(name, self._default(name, default))

    def attributes(self, *names: str) -> dict[str, Any]:
        """Return those of the named attributes that the node sets, to pass on to `Call.onnx`."""
        return {name: self.attribute(name) for name in names if self._given.get(name, ()) != ()}

    def operator(self, kind: type[OpT], **given: Any) -> OpT:
        """Make an irc operator, with the node's value for each attribute that is not `given`."""
        declared = self.schema.attributes
        for field in fields(kind):
            name = _ONNX_NAMES.get(field.name, field.name)
            if field.name not in given and name in declared:
                value = self.attribute(name)
                given[field.name] = bool(value) if isinstance(field.default, bool) else value
        return kind(**given)

    def check_attributes(self, ignored: Sequence[str]) -> None:
        """Raise if the node sets an attribute that its mapping never read."""
        for name, value in self._given.items():
            if name not in self._read and name not in ignored and value != self._default(name):
                raise unsupported(f"{name}={value}" if isinstance(value, int | str) else name)

    def rank(self, x: Value) -> int:
        if not x.type.has_rank:
            raise self.needs_shapes(f"the rank of {x.name}")
        return x.type.rank

    def shape(self, x: Value) -> Ints:
        if not x.type.is_static:
            raise self.needs_shapes(f"the shape of {x.name}")
        return x.type.shape

    def axis(self, x: Value, axis: int) -> int:
        """Validate an axis of x, and return it as a non-negative number."""
        self.rank(x)
        if violation := bad_axes([axis], x.type):
            raise error("axis-range", violation)
        return axis % x.type.rank

    def dim(self, x: Value, axis: int) -> int:
        if (size := x.type.shape[self.axis(x, axis)]) < 0:
            raise self.needs_shapes(f"axis {axis} of {x.name}")
        return size

    def needs_shapes(self, what: str) -> IrcError:
        return needs_shapes(self.scope.graph, what)

    def format(self, rank: int) -> Format:
        """Return the result's format: channels-first if it feeds a convolution or pool, or ND."""
        return self.scope.format(self.node.output[0], rank)

    def add(self, op: Op, *inputs: Value | None) -> Value:
        return self.scope.add(op, inputs, self._stem, self.site.origin)

    def const(self, values: Any, dtype: DType = DType.INT64) -> Value:
        return self.add(ops.Const.of(dtype.narrow(values), dtype=dtype))

    def filled(self, like: Value, number: float, dtype: DType) -> Value:
        """Emit a tensor full of `number` with the shape of `like`, which may still be symbolic."""
        return self.add(
            ops.DynamicBroadcastTo(), self.const(number, dtype), self.add(ops.Shape(), like)
        )

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.type.dtype is dtype else self.add(ops.Cast(dtype=dtype), x)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.type.shape == tuple(shape) else self.add(ops.Reshape(shape=tuple(shape)), x)

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        return x if list(perm) == sorted(perm) else self.add(ops.Transpose(perm=tuple(perm)), x)

    def slice(self, x: Value, axis: int, start: int, end: int, step: int = 1) -> Value:
        size = x.type.shape[self.axis(x, axis)]
        if start == 0 and step == 1 and 0 <= size <= end:
            return x
        steps = None if step == 1 else (step,)
        return self.add(ops.Slice(starts=(start,), ends=(end,), axes=(axis,), steps=steps), x)

    def split(self, x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return [self.slice(x, axis, start, end) for start, end in bounds]

    def entry(self, x: Value, axis: int, index: int) -> Value:
        """Emit the slice of x at `index` along `axis`, with that axis removed."""
        return self.add(ops.Squeeze(axes=(axis,)), self.slice(x, axis, index, index + 1))

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        return self.concat([self.add(ops.Unsqueeze(axes=(axis,)), part) for part in parts], axis)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.add(ops.Concat(axis=axis), *parts)

    def onnx(self, op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
        """Emit a standard ONNX operator's translation, so that mappings can reuse others."""
        names = [value.name if value else "" for value in inputs]
        node = helper.make_node(op_type, names, [self._stem], **attributes)
        inner = Call(self.site, node, checked_schema(node, defs.onnx_opset_version()))
        result = next(inner.results(MAPPINGS[op_type]))
        assert isinstance(result, Node)
        return result

    def results(self, mapping: OperatorMapping) -> Iterator[Result | None]:
        """Run `mapping` and iterate over its results. Later results are emitted only on demand."""
        results = mapping.translate(self)
        return iter([results]) if isinstance(results, Node | list) else results

    def tagged(self, x: Value, format: Format) -> Value:
        if x.type.format is format:
            return x
        if x.type.is_static:
            return self.add(ops.Reshape(shape=x.type.shape, format=format), x)
        rank = x.type.rank if format is Format.ND else len(format)
        return self.add(ops.Transpose(perm=tuple(range(rank)), format=format), x)

    def broadcasting(self, op: Op, *operands: Value | float) -> Value:
        """Emit an element-wise operator. Python numbers take the first tensor operand's dtype."""
        given = [x for x in operands if isinstance(x, Node)]
        values = [
            x if isinstance(x, Node) else self.const(x, given[0].type.dtype) for x in operands
        ]
        if len({x.type.format for x in values} - {Format.ND}) > 1:
            rank = max(x.type.rank for x in values)
            values = [self.tagged(x, Format.ND) if x.type.rank < rank else x for x in values]
        return self.add(op, *values)

    def _default(self, name: str, otherwise: Any = None) -> Any:
        declared = self.schema.attributes.get(name)
        has_default = declared and declared.default_value.type != AttributeProto.UNDEFINED
        return _decoded(declared.default_value) if declared and has_default else otherwise

    def _not_constant(self, position: int) -> IrcError:
        roles, value = self.schema.inputs, self[position]
        what = f"its input {roles[position].name if position < len(roles) else position}"
        what += f" ({value.name})"
        if value.name not in self.scope.run_time:
            return self.needs_shapes(what)
        message = f"{what} must be known when compiling, but depends on the model's inputs"
        sources = sorted(self.scope.run_time[value.name])
        # --const is suggested only for scalars and vectors, which are likely to be settings.
        if all(self.scope.graph[name].type.rank <= 1 for name in sources):
            flags = " ".join(f"--const {shlex.quote(f'{name}=VALUE')}" for name in sources)
            message += f"; fix them with {flags} (in Python, constants=)"
        return error("onnx-not-constant", message)


def _check_attribute(attribute: AttributeProto, schema: OpSchema) -> None:
    """Check an attribute's type, and that it does not refer to a function's attribute.

    onnx's checker accepts such references, and is not run on every node.
    """
    name = attribute.name
    if attribute.ref_attr_name:
        raise error("onnx-invalid", f"its attribute {name} refers to a function that it is not in")
    # This is Any because onnx's stubs omit the members of its `type`.
    declared: Any = schema.attributes.get(name)
    if declared and attribute.type != declared.type.value:
        raise error("onnx-invalid", f"its attribute {name} must be of type {declared.type.name}")


def _decoded(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return tuple(value) if isinstance(value, list) else value
