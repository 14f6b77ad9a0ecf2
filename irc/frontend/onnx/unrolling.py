"""Counts the nodes that unrolling a Loop or a Scan would translate, to refuse a huge one quickly.

The count comes from a dry run that follows only integer scalars, such as counters and conditions,
and the shapes that a Scan iterates over. A loop ends as soon as its condition is unknown, so the
count is a lower bound. `while i < 4000` around `while j < 4000`, with a body of three nodes, passes
the limit in the 13th outer iteration, and nothing has been translated by then.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import TypeAlias

from onnx import GraphProto, NodeProto, TensorProto, helper, shape_inference

from irc.data.limits import MAX_TRIPS, check_node_count
from irc.frontend.onnx.call import unsupported
from irc.frontend.onnx.model import names_read, needed_nodes
from irc.frontend.onnx.scope import Scope
from irc.tensor import DType

Number: TypeAlias = int | None  # None stands for any value that the dry run does not follow.
Numbers: TypeAlias = dict[str, Number]
Shapes: TypeAlias = dict[str, Sequence[int]]
# A step takes the numbers that are in scope and those of its inputs, and returns its outputs'.
Step: TypeAlias = Callable[[Numbers, list[Number]], Sequence[Number]]

_INTEGERS = (TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64)
_ARITHMETIC: dict[str, Callable[..., int]] = {
    "Identity": int,
    "Not": operator.not_,
    "And": operator.and_,
    "Or": operator.or_,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


def check_trips(count: int) -> None:
    if count > MAX_TRIPS:
        raise unsupported(f"a loop of more than {MAX_TRIPS} trips")


def check_unrolled_size(loop: NodeProto, scope: Scope) -> None:
    """Raise if unrolling this Loop or Scan is sure to pass the limit on nodes or on trips."""
    read = {x: scope.value(x) for x in names_read(loop) if x in scope and scope.is_tensor(x)}
    numbers: Numbers = {
        name: int(scope.elements(x).item())
        for name, x in read.items()
        if x.type.dtype in (DType.BOOL, DType.INT32, DType.INT64)
        and not scope.depends_on(name)
        and x.type.size == 1
    }
    shapes: Shapes = {name: x.type.shape for name, x in read.items() if x.type.is_static}
    if _has_inner_scan(loop):
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(read[name].type.dtype.numpy), shape
            )
            for name, shape in shapes.items()
        ]
        model = helper.make_model(helper.make_graph([loop], "loop", inputs, []))
        loop = shape_inference.infer_shapes(model).graph.node[0]
    _DryRun(scope).step(loop, shapes)(numbers, list(map(numbers.get, loop.input)))


def _has_inner_scan(loop: NodeProto) -> bool:
    inner = (node for attribute in loop.attribute for node in attribute.g.node)
    return any(node.op_type == "Scan" or _has_inner_scan(node) for node in inner)


class _DryRun:
    """Turns nodes into steps once, since reading a protobuf in every iteration would be slow."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._nodes = scope, 0

    def step(self, node: NodeProto, shapes: Shapes) -> Step:
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        match node.op_type, given:
            case "Loop", {"body": GraphProto() as body} if len(node.input) > 1 and body.output:
                has_limit, has_condition = map(bool, node.input[:2])
                return partial(_loop, self._body(body, shapes), has_limit, has_condition)
            case "Scan", {"body": GraphProto() as body, "num_scan_inputs": int(scanned)}:
                return partial(_scan, self._body(body, shapes), _scan_length(node, scanned, shapes))
            case "Constant", _:
                constants = list(map(self._number, given.values()))
                return lambda known, inputs: constants
            case "Cast", {"to": int(to)} if to in _INTEGERS:
                return partial(_computed, bool if to == TensorProto.BOOL else int)
        return partial(_computed, _ARITHMETIC.get(node.op_type))

    def _body(self, body: GraphProto, outer: Shapes) -> Step:
        shapes = outer | {
            value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            for value in (*body.input, *body.value_info)
        }
        constants = {tensor.name: self._number(tensor) for tensor in body.initializer}
        parameters, outputs = [x.name for x in body.input], [y.name for y in body.output]
        nodes = needed_nodes(body.node, outputs)
        steps = [(self.step(node, shapes), [*node.input], [*node.output]) for node in nodes]

        def run(known: Numbers, inputs: list[Number]) -> list[Number]:
            self._nodes += len(body.node) + 1
            check_node_count(self._nodes)
            known = known | constants | dict(zip(parameters, inputs, strict=False))
            for step, reads, writes in steps:
                results = step(known, list(map(known.get, reads)))
                known.update(zip(writes, results, strict=False))
            return list(map(known.get, outputs))

        return run

    def _number(self, value: object) -> Number:
        if isinstance(value, TensorProto) and value.dims in ([], [1]):
            return int(self._scope.array(value).item()) if value.data_type in _INTEGERS else None
        return value if isinstance(value, int) else None


def _loop(
    body: Step, has_limit: bool, has_condition: bool, known: Numbers, inputs: list[Number]
) -> list[Number]:
    most, going, *carried = inputs
    for trip in range(most or 0) if has_limit else count():
        if has_condition and not going:
            break
        check_trips(trip + 1)
        going, *carried = body(known, [trip, True, *carried])[: 1 + len(carried)]
    return []


def _scan_length(scan: NodeProto, scanned: int, shapes: Shapes) -> int:
    """Return the number of a Scan's trips, or 0 if it is unknown or the node is invalid."""
    axes = [axis for each in scan.attribute if each.name == "scan_input_axes" for axis in each.ints]
    try:
        return shapes[scan.input[-scanned]][axes[0] if axes else 0]
    except LookupError:
        return 0


def _scan(body: Step, length: int, known: Numbers, inputs: list[Number]) -> list[Number]:
    check_trips(length)
    for _ in range(length):
        body(known, [])
    return []


def _computed(
    function: Callable[..., int] | None, known: Numbers, inputs: list[Number]
) -> list[Number]:
    """Apply an operator to known integers. A result past int32 may have wrapped, and is unknown."""
    try:
        result = function(*inputs) if function and None not in inputs else None
    except TypeError:  # The node has a wrong number of inputs, which its translation reports.
        return []
    return [result] if result is not None and abs(result) < 1 << 31 else []
