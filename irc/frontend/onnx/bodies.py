"""Handles ONNX subgraphs: the bodies of branches and loops, and operators' function bodies."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import FunctionProto, GraphProto, NodeProto, TypeProto, helper
from onnx.defs import OpSchema

# Schemas are typed as Any here, because onnx's stubs omit their function-related members.


def has_definition(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def definition(
    node: NodeProto, schema: Any, opset: int, types: Sequence[TypeProto]
) -> tuple[GraphProto, int]:
    """Return the standard function body that defines `node`, and the opset that the body uses.

    The body has one input for each input that the node supplies, and likewise for outputs.
    """
    node = _with_defaults(node, schema)
    fixed = schema.function_opset_versions
    versions = fixed or schema.context_dependent_function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if fixed:
        serialized = schema.get_function_with_opset_version(version)
    else:
        serialized = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [type.SerializeToString() for type in types]
        )
    function = FunctionProto.FromString(serialized)
    given = {attribute.name: attribute for attribute in node.attribute}
    for inner in function.node:
        for attribute in [a for a in inner.attribute if a.ref_attr_name]:
            inner.attribute.remove(attribute)
            if attribute.ref_attr_name in given:
                inner.attribute.append(given[attribute.ref_attr_name])
                inner.attribute[-1].name = attribute.name
    inputs = [formal for formal, name in zip(function.input, node.input, strict=False) if name]
    outputs = [formal for formal, name in zip(function.output, node.output, strict=False) if name]
    declare = helper.make_empty_tensor_value_info
    body = helper.make_graph(
        function.node, node.op_type, list(map(declare, inputs)), list(map(declare, outputs))
    )
    return renamed(body, dict.fromkeys(set(function.input) - set(inputs), "")), version


def _with_defaults(node: NodeProto, schema: OpSchema) -> NodeProto:
    node, given = copy.deepcopy(node), {attribute.name for attribute in node.attribute}
    defaults = (declared.default_value for declared in schema.attributes.values())
    node.attribute.extend(d for d in defaults if d.type and d.name not in given)
    return node


def renamed(graph: GraphProto, names: Mapping[str, str]) -> GraphProto:
    """Return a copy of `graph` with values renamed by `names`, in nested subgraphs too."""
    graph = copy.deepcopy(graph)
    _rename(graph, names)
    return graph


def _rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    for value in (*graph.input, *graph.initializer, *graph.output):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)
