"""Converts a model, or the part between given values, to a graph, or reports all its errors."""

import contextlib
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnx import ModelProto, NodeProto, shape_inference

from irc.data.limits import MAX_NODES
from irc.diagnostics import Diagnostic, IrcError, Location, error
from irc.frontend.boundary import (
    check_starts_are_used,
    cut,
    split_by_name,
    value_names,
    with_constants,
)
from irc.frontend.onnx.formats import channels_first_ranks
from irc.frontend.onnx.importer import LIMITS, Importer, is_known, unknown_operator
from irc.frontend.onnx.masks import with_masked_fills
from irc.frontend.onnx.model import (
    modernized,
    names_defined,
    names_read,
    needed_nodes,
    node_label,
    opset_of,
)
from irc.frontend.onnx.scope import Scope
from irc.frontend.onnx.tensors import array_of, type_of
from irc.ir.graph import Graph
from irc.ir.shapes import bind_shapes
from irc.ops.sources import Data
from irc.tensor import UNKNOWN_RANK, DType, TensorType


class Model:
    """An ONNX model, normalized for the mappings. Its external data is beside `file`."""

    def __init__(self, proto: ModelProto, file: Path | None, location: Location) -> None:
        self.exported_opset, self.proto = opset_of(proto), modernized(proto)
        self.file, self.location = file, location
        if len(self.proto.graph.node) > MAX_NODES:
            raise error("too-many-nodes", f"the model has more than {MAX_NODES} nodes")
        self.nodes = list(with_masked_fills(self.proto.graph))
        self.names = names_defined(self.proto.graph)
        self.outputs = [value.name for value in self.proto.graph.output]


class Translation:
    """The translation of the nodes that compute `outputs` from `inputs`.

    Both may be any values of the model. Translation continues past a node that irc refuses, so that
    `faults` lists every such node. `failed` holds the values that depend on one, or on `missing`.
    """

    def __init__(
        self,
        model: Model,
        inputs: Mapping[str, TensorType],
        outputs: Sequence[str],
        shapes: Mapping[str, Sequence[int]] | None = None,
        constants: Mapping[str, Any] | None = None,
        missing: Iterable[str] = (),
    ) -> None:
        self.outputs, self.failed = outputs, set(missing)
        self.nodes = needed_nodes(model.nodes, outputs, {*inputs, *self.failed})
        self.used = {*outputs, *(name for node in self.nodes for name in names_read(node))}
        self.faults: list[tuple[NodeProto, Diagnostic]] = []
        self.files: set[Path] = set()
        source = model.proto.graph
        read = partial(array_of, model_file=model.file, files=self.files)
        ranks = channels_first_ranks(source, self.nodes)
        self.scope = scope = Scope(model.location, [*self.used, *model.names], ranks, read)
        scope.stored.update((t.name, t) for t in source.initializer if t.name not in inputs)
        interface = Graph(source.name or "model")
        for name, type in inputs.items():
            tagged = TensorType(type.dtype, type.shape, scope.format(name, type.rank))
            interface.add(name, Data(type=tagged), (), model.location)
        interface = bind_shapes(interface, {} if shapes is None else shapes)
        scope.start(with_constants(interface, constants))
        importer = Importer(scope, set(outputs), model.exported_opset)
        self._translate(importer, opset_of(model.proto), self.used - inputs.keys())

    def _translate(self, importer: Importer, opset: int, wanted: set[str]) -> None:
        for node in self.nodes:
            try:
                if self.failed.isdisjoint(names_read(node)):
                    importer.translate(node, opset, wanted, node_label(node))
                    continue
                if not is_known(node, opset):
                    raise unknown_operator(node)
            except IrcError as refusal:
                if refusal.diagnostics[0].rule == "onnx-external-data":
                    raise  # Every other node with weights would report the same error.
                self.faults += ((node, diagnostic) for diagnostic in refusal.diagnostics)
            self.failed.update(filter(None, node.output))

    def graph(self, keep_inputs: bool) -> Graph:
        """Return the translated graph, which requires that there were no faults.

        With `keep_inputs`, inputs that no output needs are kept.
        """
        for name in self.outputs:
            self.scope.value(name)
        self.scope.graph.set_outputs(self.outputs)
        graph = self.scope.graph.pruned() if keep_inputs else cut(self.scope.graph, self.outputs)
        graph.side_files = self.files
        return graph

    def edge(self) -> list[str]:
        """Return the last tensors that were translated before the failed nodes."""
        wanted, beyond = set(self.outputs), set(self.failed)
        for node in reversed(self.nodes):
            written = wanted.intersection(node.output)
            if any(name in self.failed or not self.scope.is_tensor(name) for name in written):
                beyond.update(node.output)
                wanted.update(names_read(node))
        reached = (name for node in self.nodes for name in node.output if name in wanted)
        return [name for name in reached if name not in beyond]


def convert(
    model: Model,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    inputs: Sequence[str] | None = None,
) -> Graph:
    """Convert `model` to a graph. The other arguments are those of `irc.load`."""
    known, source = set(model.names), model.proto.graph
    ends = model.outputs if outputs is None else value_names(outputs, known, "outputs")
    starts = [] if inputs is None else value_names(inputs, known, "inputs")
    stored = {tensor.name for tensor in source.initializer}
    types = {value.name: type_of(value) for value in source.input if value.name not in stored}
    if starts:
        earlier = [split_by_name(given, starts)[1] for given in (shapes, constants)]
        types = _types_within(model, Translation(model, types, starts, *earlier)) | types
    translation = Translation(model, types, ends, shapes, constants)
    check_starts_are_used(starts, translation.used)
    if translation.faults:
        edge = [n for n in translation.edge() if translation.scope.depends_on(n) == "elements"]
        raise IrcError(*_explained(translation.faults, edge)).at(model.location)
    return translation.graph(keep_inputs=outputs is None and inputs is None)


def _types_within(model: Model, front: Translation) -> dict[str, TensorType]:
    """Return the types of `front.outputs`, the inner values at which the graph is to start.

    After a node that irc refuses, onnx's shape inference supplies them. If that fails too, the
    value is assumed to be float32, and the user has to give its shape.
    """
    types = {n: front.scope.value(n).type for n in front.outputs if n not in front.failed}
    if unknown := front.failed.intersection(front.outputs):
        with contextlib.suppress(shape_inference.InferenceError):
            inferred = shape_inference.infer_shapes(model.proto, data_prop=True).graph.value_info
            types |= {value.name: type_of(value) for value in inferred if value.name in unknown}
    return {n: types.get(n, TensorType(DType.FLOAT32, UNKNOWN_RANK)) for n in front.outputs}


def _explained(
    faults: Sequence[tuple[NodeProto, Diagnostic]], edge: Sequence[str]
) -> Iterator[Diagnostic]:
    """Prefix each error with its node's name. The last unsupported node also gets advice."""
    limits = [fault for _, fault in faults if fault.rule in (*LIMITS, "onnx-not-constant")]
    cuts = " ".join(f"--cut {shlex.quote(name)}" for name in edge)
    for node, fault in faults:
        message = f"{node.op_type} node {node_label(node)!r}: {fault.message}"
        if limits and fault is limits[-1]:
            message += "; irc.InferenceSession runs such a model, with these nodes on onnxruntime"
            if cuts:
                message += f"; to compile what comes before (in Python, outputs=), pass {cuts}"
        yield replace(fault, message=message)
