"""Converts a whole ONNX model to a graph, or reports all of its errors and how to avoid them."""

import contextlib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx import NodeProto, shape_inference

from irc.diagnostics import Diagnostic, IrcError
from irc.frontend.boundary import check_starts_are_used, split_by_name, value_names
from irc.frontend.onnx.importer import LIMITS
from irc.frontend.onnx.model import node_label
from irc.frontend.onnx.tensors import type_of
from irc.frontend.onnx.translation import Model, Translation
from irc.ir.graph import Graph
from irc.tensor import UNKNOWN_RANK, DType, TensorType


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
