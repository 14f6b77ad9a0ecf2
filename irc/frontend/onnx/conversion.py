"""A whole model as a graph, or else every fault that it has and the flags that avoid them."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnx import ModelProto, NodeProto

from irc.data.limits import MAX_NODES
from irc.diagnostics import Diagnostic, IrcError, Location, error
from irc.frontend.boundary import cut, output_names, with_constants
from irc.frontend.onnx.formats import channels_first_ranks
from irc.frontend.onnx.importer import LIMITS, Importer, is_known, unknown_operator
from irc.frontend.onnx.masked_fill import with_masked_fills
from irc.frontend.onnx.model import modernized, names_defined, names_read, needed_nodes, opset_of
from irc.frontend.onnx.scope import Scope
from irc.frontend.onnx.tensors import array_of, type_of
from irc.ir.graph import Graph
from irc.ir.shapes import bind_shapes
from irc.ops.sources import Data
from irc.tensor import TensorType


def convert(
    model: ModelProto,
    model_file: Path | None,
    location: Location,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Graph:
    """External data, if the model has any, is looked for beside `model_file`."""
    exported_opset, model = opset_of(model), modernized(model)
    if len(model.graph.node) > MAX_NODES:
        raise error("too-many-nodes", f"the model has more than {MAX_NODES} nodes")
    defined = names_defined(model.graph)
    names = [value.name for value in model.graph.output]
    names = names if outputs is None else output_names(outputs, set(defined))
    nodes = needed_nodes(with_masked_fills(model.graph), names)
    used = {*names, *(name for node in nodes for name in names_read(node))}
    files: set[Path] = set()
    read = partial(array_of, model_file=model_file, files=files)
    scope = Scope(location, [*used, *defined], channels_first_ranks(model.graph, nodes), read)
    scope.stored.update((tensor.name, tensor) for tensor in model.graph.initializer)
    interface = bind_shapes(_inputs(model, scope, location), {} if shapes is None else shapes)
    scope.start(with_constants(interface, constants))

    importer, opset = Importer(scope, set(names), exported_opset), opset_of(model)
    faults: list[tuple[NodeProto, Diagnostic]] = []
    failed: set[str] = set()
    for node in nodes:
        try:
            if failed.isdisjoint(names_read(node)):
                importer.translate(node, opset, used, _label(node))
                continue
            if not is_known(node, opset):
                raise unknown_operator(node)
        except IrcError as refusal:
            if refusal.diagnostics[0].rule == "onnx-external-data":
                raise  # every other node would say the same
            faults += ((node, diagnostic) for diagnostic in refusal.diagnostics)
        failed.update(filter(None, node.output))
    if faults:
        edge = _edge(scope, nodes, names, failed)
        raise IrcError(*_explained(faults, edge)).at(location)

    for name in names:
        scope.value(name)
    scope.graph.set_outputs(names)
    graph = scope.graph.pruned() if outputs is None else cut(scope.graph, names)
    graph.side_files = files
    return graph


def _inputs(model: ModelProto, scope: Scope, location: Location) -> Graph:
    graph = Graph(model.graph.name or "model")
    for declared in model.graph.input:
        if declared.name not in scope.stored:
            type = type_of(declared)
            type = TensorType(type.dtype, type.shape, scope.format(declared.name, type.rank))
            graph.add(declared.name, Data(type=type), (), location)
    return graph


def _edge(
    scope: Scope, nodes: Sequence[NodeProto], outputs: Sequence[str], failed: set[str]
) -> list[str]:
    """The last values that could be computed from the inputs, on the way to the outputs."""
    wanted = set(outputs)
    beyond = set(failed)
    for node in reversed(nodes):
        written = wanted.intersection(node.output)
        if any(name in failed or scope.is_sequence(name) for name in written):
            beyond.update(node.output)  # a graph cannot give a sequence either
            wanted.update(names_read(node))
    reached = (name for node in nodes for name in node.output if name in wanted)
    return [n for n in reached if n not in beyond and scope.depends_on(n) == "elements"]


def _explained(
    faults: Sequence[tuple[NodeProto, Diagnostic]], edge: Sequence[str]
) -> Iterator[Diagnostic]:
    """Each fault under its node's name. The last that is a limit of irc says where to cut."""
    limits = [fault for _, fault in faults if fault.rule in (*LIMITS, "onnx-not-constant")]
    cuts = " ".join(f"--cut {shlex.quote(name)}" for name in edge)
    for node, fault in faults:
        message = f"{node.op_type} node {_label(node)!r}: {fault.message}"
        if cuts and limits and fault is limits[-1]:
            message += f"; to compile what comes before (in Python, outputs=), pass {cuts}"
        yield replace(fault, message=message)


def _label(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output))
