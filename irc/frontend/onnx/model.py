"""Reads an ONNX file, and normalizes the model to the form that the mappings expect."""

import copy
from collections.abc import Container, Iterable, Iterator, Sequence
from mmap import ACCESS_READ, mmap
from pathlib import Path

import networkx as nx
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, NodeProto, checker, helper, inliner, version_converter

from irc.data.files import open_regular, reading
from irc.diagnostics import error

OLDEST_OPSET = 13
_RESIZE_MODES_OPSET = 11
_LAYER_NORM_OPSET = 17
_TENSORFLOW_SAMPLING = {b"tf_half_pixel_for_nn": b"half_pixel", b"floor": b"round_prefer_ceil"}
_OLD_SAMPLING = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
STANDARD_DOMAINS = ("", "ai.onnx")
# This is protobuf's limit. Larger models store their weights as external data.
_LARGEST_FILE = 1 << 31


def read_model(path: Path) -> ModelProto:
    """Read and sanity-check a model file. Its external data is not loaded."""
    with reading(path), open_regular(path) as stream:
        if (size := path.stat().st_size) >= _LARGEST_FILE:
            message = (
                f"this file has {size / 2**30:.1f} GiB, and ONNX's format, protobuf, cannot "
                "read 2 GiB or more; export the model with its weights as external data"
            )
            raise error("onnx-file", message)
        if not size:
            return parse_model(b"")
        # Parsing copies the weights, so reading them first would copy them twice.
        with mmap(stream.fileno(), 0, access=ACCESS_READ) as mapped, memoryview(mapped) as data:
            return parse_model(data)


def parse_model(data: bytes | memoryview) -> ModelProto:
    model = ModelProto()
    try:
        model.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        model = ModelProto()
    if not (model.graph.output and model.opset_import and _names_are_text(model.graph)):
        raise error("onnx-file", "this is not an ONNX model, or it is cut short or damaged")
    return model


def _names_are_text(graph: GraphProto) -> bool:
    """Whether all the names are valid UTF-8. protobuf returns invalid ones as bytes, not str."""
    names = []
    for body in nested_graphs(graph):
        names += [body.name, *(v.name for v in (*body.input, *body.output, *body.initializer))]
        for node in body.node:
            names += [node.name, node.op_type, node.domain, *node.input, *node.output]
            names += [attribute.name for attribute in node.attribute]
    return all(isinstance(name, str) for name in names)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def nested_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield `graph`, and the bodies of its branches and loops at any depth."""
    yield graph
    for body in (body for node in graph.node for body in subgraphs(node)):
        yield from nested_graphs(body)


def opset_of(model: ModelProto) -> int:
    versions = (entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS)
    return max(versions, default=OLDEST_OPSET)


def modernized(model: ModelProto) -> ModelProto:
    """Inline the model's local functions, and upgrade it to at least `OLDEST_OPSET`."""
    opset, newest = opset_of(model), onnx.defs.onnx_opset_version()
    if opset > newest:
        message = f"the model uses opset {opset}, and onnx {onnx.__version__} knows up to {newest}"
        raise error("onnx-opset", f"{message}; upgrade onnx, or export at an older opset")
    try:
        if model.functions:
            model = inliner.inline_local_functions(model)
        model = _with_standard_sampling(model)
        if opset < OLDEST_OPSET:
            model = version_converter.convert_version(model, OLDEST_OPSET)
        if opset < _RESIZE_MODES_OPSET:
            _keep_old_sampling(model.graph)
    except Exception as failure:  # onnx's C++ code raises many unrelated exception types.
        reason = first_line(failure).rpartition("failed: ")[2]
        message = f"onnx cannot bring the model from opset {opset} to a plain graph ({reason})"
        raise error("onnx-opset", f"{message}; export at opset {OLDEST_OPSET} or later") from None
    return model


def _with_standard_sampling(model: ModelProto) -> ModelProto:
    """Rewrite TensorFlow's nearest resize mode, which opset 13 dropped and tf2onnx still writes."""
    if not any(map(_samples_as_tensorflow, model.graph.node)):
        return model
    model = copy.deepcopy(model)
    for node in filter(_samples_as_tensorflow, model.graph.node):
        for attribute in (a for a in node.attribute if a.s in _TENSORFLOW_SAMPLING):
            attribute.s = _TENSORFLOW_SAMPLING[attribute.s]
    return model


def _samples_as_tensorflow(node: NodeProto) -> bool:
    modes = {attribute.s for attribute in node.attribute}
    return modes >= _TENSORFLOW_SAMPLING.keys() and modes.isdisjoint((b"linear", b"cubic"))


def _keep_old_sampling(graph: GraphProto) -> None:
    """Give an upgraded Resize the sampling modes that it had before opset 11.

    Before onnx 1.24, the version converter leaves it with the new defaults, which differ.
    """
    for node in (node for body in nested_graphs(graph) for node in body.node):
        given = {attribute.name for attribute in node.attribute}
        if node.op_type == "Resize":
            missing = (item for item in _OLD_SAMPLING.items() if item[0] not in given)
            node.attribute.extend(helper.make_attribute(*item) for item in missing)


def names_defined(graph: GraphProto) -> list[str]:
    values = (value.name for value in (*graph.input, *graph.initializer))
    return list(dict.fromkeys([*values, *(n for node in graph.node for n in node.output if n)]))


def names_read(node: NodeProto) -> list[str]:
    """Return the names of the node's inputs, and of the outer values that its subgraphs read."""
    names = list(node.input)
    for body in subgraphs(node):
        read = [name for inner in body.node for name in names_read(inner)]
        own = set(names_defined(body))
        names += [name for name in (*read, *(v.name for v in body.output)) if name not in own]
    return [name for name in names if name]


def needed_nodes(
    nodes: Iterable[NodeProto], outputs: Sequence[str], given: Container[str] = ()
) -> Sequence[NodeProto]:
    """Return the nodes that compute `outputs` from the model's inputs and the `given` values.

    They are sorted topologically, with ties in file order.
    """
    nodes = list(nodes)
    producers = {n: i for i, node in enumerate(nodes) for n in node.output if n and n not in given}
    flow: nx.DiGraph[int] = nx.DiGraph()
    end = len(nodes)
    flow.add_node(end)
    for index, names in enumerate([*map(names_read, nodes), outputs]):
        flow.add_edges_from((producers[name], index) for name in names if name in producers)
    flow.remove_nodes_from(set(flow) - nx.ancestors(flow, end))
    try:
        return [nodes[index] for index in nx.lexicographical_topological_sort(flow)]
    except nx.NetworkXUnfeasible:
        raise error("onnx-invalid", "the model's nodes form a cycle") from None


def checked_schema(node: NodeProto, opset: int) -> onnx.defs.OpSchema:
    """Validate `node` with onnx's checker, and return its operator's schema."""
    # onnxruntime's optimizer writes this operator even at opsets that predate it.
    if node.op_type == "LayerNormalization":
        opset = max(opset, _LAYER_NORM_OPSET)
    context = checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        # The checker is skipped where it would wrongly refuse: for deprecated operators, external
        # data, and subgraphs that read outer values.
        holds_more = node.op_type == "Constant" or subgraphs(node)
        if not (node.domain or schema.deprecated or holds_more):
            checker.check_node(node, context)
        return schema
    except (checker.ValidationError, onnx.defs.SchemaError, UnicodeDecodeError) as failure:
        raise error("onnx-invalid", first_line(failure)) from None


def first_line(failure: BaseException) -> str:
    return str(failure).strip().partition("\n")[0]


def node_label(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output))
