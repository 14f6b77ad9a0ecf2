"""Translates a model's nodes one by one.

A node is translated by irc's mapping for its operator, or else by inlining the function body with
which ONNX defines it. If neither works and its inputs are constants, it is evaluated at once.
"""

import contextlib
import copy
import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from irc.data.limits import MAX_NESTING, check_node_count
from irc.diagnostics import IrcError, error
from irc.frontend.onnx.bodies import definition, has_definition, renamed
from irc.frontend.onnx.call import MAPPINGS, Call, Site, needs_shapes, unsupported
from irc.frontend.onnx.model import (
    STANDARD_DOMAINS,
    checked_schema,
    names_defined,
    names_read,
    needed_nodes,
    nested_graphs,
    subgraphs,
)
from irc.frontend.onnx.scope import Result, Scope

# These error rules mean that irc lacks a feature, not that the model is invalid.
LIMITS = ("unknown-operator", "onnx-unsupported", "onnx-dtype", "resize-coordinate-mode")
# After these errors a constant node is folded instead, as a product of int64 matrices is.
_FOLDABLE = (*LIMITS, "x-dtype", "operand-dtypes")
UNSIZED = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


class Importer:
    """Translates ONNX nodes into the graph that `scope` is building."""

    def __init__(self, scope: Scope, outputs: Collection[str], exported_opset: int) -> None:
        self._scope = scope
        self._outputs = outputs
        self._exported_opset = exported_opset
        self._inlined = 0

    def translate(self, node: NodeProto, opset: int, used: Collection[str], origin: str) -> None:
        """Translate `node`, and bind those of its outputs that are `used` to their ONNX names."""
        try:
            results = self._results(node, opset, origin)
            for position, name in enumerate(node.output):
                result = next(results, None)
                if result is not None and name in used:
                    self._scope.bind(name, result, origin, needs_node=name in self._outputs)
                elif name in used:
                    raise unsupported(f"its output {position + 1} ({name})")
        except IrcError as refusal:
            if refusal.diagnostics[0].rule not in _FOLDABLE or not self._fold(node, opset):
                raise

    def _results(self, node: NodeProto, opset: int, origin: str) -> Iterator[Result | None]:
        """Yield a result for each of the node's outputs.

        A mapping must read all of its attributes before it gives its first result.
        """
        if not is_known(node, opset):
            raise unknown_operator(node)
        mapping = MAPPINGS.get(_full_name(node))
        schema = (mapping and mapping.schema) or checked_schema(node, opset)
        if node.op_type in ("Loop", "Scan"):
            node = self._with_weights_outside(node)
        inline = partial(self._inline, opset=opset, origin=origin)
        call = Call(Site(self._scope, origin, self._exported_opset, inline), node, schema)
        if mapping:
            results = call.results(mapping)
            first = next(results, None)
            call.check_attributes(mapping.ignored)
            yield first
            yield from results
            return
        types = [self._type_proto(name) for name in node.input]
        try:
            body, version = definition(node, schema, opset, types)
        except onnx.shape_inference.InferenceError as refusal:
            raise error("onnx-invalid", str(refusal)) from None
        if not body.node:
            raise unsupported("it with these attributes and inputs")
        inputs = [self._scope.result(name) for name in node.input if name]
        results = iter(self._inline(body, inputs, max(version, 13), origin, node.output[0]))
        yield from (next(results, None) if name else None for name in node.output)

    def _inline(
        self, body: GraphProto, inputs: Sequence[Result], opset: int, origin: str, prefix: str = ""
    ) -> list[Result]:
        """Translate a subgraph into the current graph under fresh names, and return its outputs."""
        scope = self._scope
        self._inlined += len(body.node) + 1
        check_node_count(self._inlined)
        if len(inputs) != len(body.input):
            raise error("onnx-invalid", f"its body takes {len(body.input)} inputs")
        stems = {name: f"{prefix}_{name}" if prefix else name for name in names_defined(body)}
        body = renamed(body, {name: scope.names.take(stem) for name, stem in stems.items()})
        scope.stored.update((tensor.name, tensor) for tensor in body.initializer)
        for declared, given in zip(body.input, inputs, strict=True):
            scope.alias(declared.name, given)
        outputs = [value.name for value in body.output]
        nodes = needed_nodes(body.node, outputs)
        used = {*outputs, *(name for node in nodes for name in names_read(node))}
        for node in nodes:
            self.translate(node, opset, used, origin)
        return [scope.result(name) for name in outputs]

    def _with_weights_outside(self, loop: NodeProto) -> NodeProto:
        """Move the weights in a loop's body to the scope, or each trip would get its own copy."""
        scope, loop = self._scope, copy.deepcopy(loop)
        bodies = [inner for outer in subgraphs(loop) for inner in nested_graphs(outer)]
        own = {name for body in bodies for name in names_defined(body)}

        def alias(name: str, tensor: TensorProto) -> NodeProto:
            outer = next(fresh for fresh in map(scope.names.take, repeat(name)) if fresh not in own)
            scope.stored[outer] = copy.deepcopy(tensor)
            return helper.make_node("Identity", [outer], [name])

        for body in bodies:
            for node in body.node:
                if (
                    node.op_type == "Constant"
                    and node.attribute
                    and _is_weight(node.attribute[0].t)
                ):
                    node.CopyFrom(alias("".join(node.output), node.attribute[0].t))
            for tensor in list(filter(_is_weight, body.initializer)):
                body.node.append(alias(tensor.name, tensor))
                body.initializer.remove(tensor)
        return loop

    def _fold(self, node: NodeProto, opset: int) -> bool:
        """Try to evaluate `node` as a constant with onnx's evaluator, and say if that worked."""
        scope, names = self._scope, names_read(node)
        sources = set(map(scope.depends_on, names))
        if "elements" in sources or not _is_evaluable(node):
            return False
        if "shapes" in sources:
            raise needs_shapes(scope.graph, "its result, which follows from the inputs' shapes,")
        results = _folded(node, {name: self._operand(name) for name in names}, opset)
        for name, result in zip(filter(None, node.output), results or (), strict=False):
            if name in scope:
                continue  # The mapping already gave this output, and failed only on a later one.
            if isinstance(result, list):
                items = {scope.names.take(name): np.asarray(item) for item in result}
                scope.stored.update(items)
                scope.alias(name, list(map(scope.value, items)))
            else:
                scope.stored[name] = np.asarray(result)
        return results is not None

    def _operand(self, name: str) -> Any:
        """Return a constant as a numpy value for onnx's evaluator, even if irc lacks its dtype."""
        scope = self._scope
        if isinstance(stored := scope.stored.get(name), np.ndarray):
            return stored
        if stored and stored.data_location != TensorProto.EXTERNAL:
            # A damaged tensor is reported by `scope.result`, below.
            with contextlib.suppress(ValueError, TypeError, KeyError):
                return numpy_helper.to_array(stored)
        if isinstance(result := scope.result(name), list):
            return [scope.graph.constant(item.name).array for item in result]
        return scope.graph.constant(result.name).array

    def _type_proto(self, name: str) -> TypeProto:
        if not name:
            return TypeProto()
        type = self._scope.value(name).type
        dims = [dim if dim >= 0 else None for dim in type.shape] if type.has_rank else None
        code = helper.np_dtype_to_tensor_dtype(type.dtype.numpy)
        return helper.make_tensor_type_proto(code, dims)


def is_known(node: NodeProto, opset: int) -> bool:
    """Whether irc has a mapping for the node's operator, or ONNX has a function body for it."""
    if _full_name(node) in MAPPINGS:
        return True
    if node.domain not in STANDARD_DOMAINS or not onnx.defs.has(node.op_type, opset):
        return False
    return node.op_type not in _RANDOM and has_definition(onnx.defs.get_schema(node.op_type, opset))


def unknown_operator(node: NodeProto) -> IrcError:
    message = f"irc does not know the operator {_full_name(node)}"
    if node.op_type in UNSIZED:
        message += ", whose output has no fixed shape"
    elif node.domain == "com.microsoft.nchwc":
        message += ", which onnxruntime made for one CPU; save at ORT_ENABLE_EXTENDED or below"
    return error("unknown-operator", message)


def _full_name(node: NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


# These operators give different values on each run, so they must never be folded.
_RANDOM = {
    *("Bernoulli", "Dropout", "Multinomial"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}


def _is_evaluable(node: NodeProto) -> bool:
    """Whether onnx's evaluator may run `node`.

    Nodes with subgraphs are excluded, because the evaluator does not limit a loop's iterations.
    """
    is_plain = not subgraphs(node) and node.op_type not in _RANDOM
    return is_plain and onnx.defs.has(node.op_type, node.domain)


def _folded(node: NodeProto, operands: Mapping[str, Any], opset: int) -> list[Any] | None:
    """Evaluate `node` on constant `operands`. Returns its outputs, or None if that fails."""
    from onnx.reference import ReferenceEvaluator  # The import is slow, and seldom needed.

    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (node.input, node.output)
    )
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            graph = helper.make_graph([node], "constant", inputs, outputs)
            evaluator = ReferenceEvaluator(graph, opsets={"": opset, "ai.onnx.ml": 3})
            return list(evaluator.run(None, dict(operands)))
    except Exception:  # The evaluator lets any of numpy's exceptions through.
        return None


def _is_weight(tensor: TensorProto) -> bool:
    return math.prod(tensor.dims) > MAX_NESTING
