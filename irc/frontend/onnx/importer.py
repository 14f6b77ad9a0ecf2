"""The walk over a model's nodes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, checker, helper

from irc.diagnostics import Diagnostic, IrcError, Location, error
from irc.frontend.onnx.call import MAPPINGS, Call, Value, unsupported
from irc.frontend.onnx.formats import channels_first_ranks
from irc.frontend.onnx.model import (
    STANDARD_DOMAINS,
    first_line,
    modernized,
    names_read,
    needed_nodes,
    opset_of,
)
from irc.frontend.onnx.tensors import array_of, dtype_of, type_of
from irc.ir.graph import Graph, Node
from irc.ir.names import FreshNames
from irc.ir.settle import add_settled
from irc.ir.shapes import bind_shapes
from irc.limits import MAX_NODES
from irc.ops import Const, Identity, Shape
from irc.ops.base import Op
from irc.ops.sources import Data
from irc.tensor import Array, Format, TensorType

# onnxruntime's quantizer can write these in its own domain, with the standard meaning.
_BORROWED = {("com.microsoft", "QuantizeLinear"), ("com.microsoft", "DequantizeLinear")}


class Importer:
    """Values keep their ONNX names, and each node's origin is the ONNX node that it came from."""

    def __init__(
        self,
        model: ModelProto,
        constants: Mapping[str, Array],
        folder: Path | None,
        location: Location,
    ) -> None:
        self.exported_opset = opset_of(model)
        model = modernized(model)
        if len(model.graph.node) > MAX_NODES:
            raise error("too-many-nodes", f"the model has more than {MAX_NODES} nodes")
        self.graph = Graph(model.graph.name or "model")
        self._folder = folder
        self._files: set[Path] = set()
        self.run_time: set[str] = set()  # what depends on the inputs' elements, not just shapes
        self._model = model.graph
        self._constants = constants
        self._location = location
        self._opset = opset_of(model)
        self._nodes = needed_nodes(model.graph)
        self._initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self._channels_first = channels_first_ranks(model.graph, self._nodes)
        self._outputs = dict.fromkeys(value.name for value in model.graph.output)
        self._used = {*self._outputs, *(name for node in self._nodes for name in names_read(node))}
        written = (name for node in self._nodes for name in node.output)
        self._names = FreshNames([*self._used, *written, *(v.name for v in model.graph.input)])
        self._aliases: dict[str, str] = {}
        self._current: NodeProto
        self._newest: Value | None = None

    def run(self, shapes: Mapping[str, Sequence[int]]) -> Graph:
        self._check_operators(self._nodes)
        for declared in self._model.input:
            if declared.name not in self._initializers and declared.name not in self._constants:
                type = type_of(declared)
                type = TensorType(type.dtype, type.shape, self.format(declared.name, type.rank))
                self.graph.add(declared.name, Data(type=type), (), self._location)
                self.run_time.add(declared.name)
        self.graph = bind_shapes(self.graph, shapes)
        diagnostics: list[Diagnostic] = []
        failed: set[str] = set()
        for node in self._nodes:
            try:
                if failed.isdisjoint(names_read(node)):
                    self._translate(node)
                    continue
            except IrcError as refusal:
                if refusal.diagnostics[0].rule == "onnx-external-data":
                    raise  # every other node would say the same
                diagnostics += (self._about(node, d.rule, d.message) for d in refusal.diagnostics)
            failed.update(filter(None, node.output))
        if diagnostics:
            raise IrcError(*diagnostics)
        self.graph.set_outputs(self.value(name).name for name in self._outputs)
        graph = self.graph.pruned()
        graph.side_files = self._files
        return graph

    def array(self, tensor: onnx.TensorProto) -> Array:
        return array_of(tensor, self._folder, self._files)

    def value(self, name: str) -> Value:
        """The node of an ONNX value. An initializer is read when it is first needed."""
        name = self._aliases.get(name, name)
        if name in self.graph:
            return self.graph[name]
        if name in self._constants:
            array = np.asarray(self._constants[name])
            dtype_of(helper.np_dtype_to_tensor_dtype(array.dtype), f"the constant {name}")
        elif name in self._initializers:
            array = self.array(self._initializers[name])
        else:
            raise error("onnx-invalid", f"the value {name} is used, but nothing defines it")
        self._newest = None
        return self.graph.add(
            name, Const.of(array, self.format(name, array.ndim)), (), self._location
        )

    def inline(self, branch: GraphProto) -> list[Value]:
        """Translate a branch of the current node in its place, and return the branch's outputs."""
        outer, nodes = self._current, needed_nodes(branch)
        self._check_operators(nodes)
        self._names.taken.update(name for node in nodes for name in node.output)
        self._initializers.update((tensor.name, tensor) for tensor in branch.initializer)
        for node in nodes:
            self._translate(node)
        self._current = outer
        return [self.value(output.name) for output in branch.output]

    def format(self, name: str, rank: int) -> Format:
        return Format.channels_first(rank) if self._channels_first.get(name) == rank else Format.ND

    def add(self, op: Op, inputs: Sequence[Value | None]) -> Value:
        names = [value.name if value else None for value in inputs]
        name = self._names.take(f"{self._current.output[0]}_{op.name.lower()}")
        self._newest = add_settled(
            self.graph, name, op, names, self._location, _label(self._current)
        )
        self._note_dependence(self._newest)
        return self._newest

    def _note_dependence(self, node: Value) -> None:
        if not isinstance(node.op, Shape) and not self.run_time.isdisjoint(node.operands):
            self.run_time.add(node.name)

    def _check_operators(self, nodes: Sequence[NodeProto]) -> None:
        diagnostics = []
        for node in nodes:
            standard = node.domain in STANDARD_DOMAINS
            known = standard or (node.domain, node.op_type) in _BORROWED
            if not (known and node.op_type in MAPPINGS):
                name = node.op_type if standard else f"{node.domain}.{node.op_type}"
                hint = "; quantize in the QDQ format" if "QLinear" in name else ""
                message = f"irc does not know the operator {name}{hint}"
                diagnostics.append(self._about(node, "unknown-operator", message))
        if diagnostics:
            raise IrcError(*diagnostics)

    def _translate(self, node: NodeProto) -> None:
        self._current, self._newest = node, None
        mapping = MAPPINGS[node.op_type]
        call = Call(self, node, self._schema(node))
        results = mapping.translate(call)
        remaining = iter([results]) if isinstance(results, Node) else results
        for position, name in enumerate(node.output):
            result = next(remaining, None)
            if result and name in self._used:
                self._bind(name, result)
            elif name in self._used:
                raise unsupported(f"its output {position + 1} ({name})")
        call.check_attributes(mapping.ignored)

    def _schema(self, node: NodeProto) -> onnx.defs.OpSchema:
        """The operator's definition, which the node has been checked against."""
        context = checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": self._opset}
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opset)
            # The checker would refuse deprecated operators, external data and outer values.
            if not (node.domain or schema.deprecated or node.op_type in ("Constant", "If")):
                checker.check_node(node, context)
            return schema
        except (checker.ValidationError, onnx.defs.SchemaError, UnicodeDecodeError) as failure:
            raise error("onnx-invalid", first_line(failure)) from None

    def _bind(self, name: str, result: Value) -> None:
        if name in self.graph or name in self._aliases:
            raise error("duplicate-name", f"{name} is already defined")
        if result is not self._newest:
            if name not in self._outputs:
                self._aliases[name] = result.name
                return
            self.add(Identity(), [result])
        self._note_dependence(self.graph.rename_last(name))
        self._newest = None

    def _about(self, node: NodeProto, rule: str, message: str) -> Diagnostic:
        return Diagnostic(rule, f"{node.op_type} node {_label(node)!r}: {message}", self._location)


def _label(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output))
