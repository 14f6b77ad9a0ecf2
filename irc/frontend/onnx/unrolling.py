"""Bounds the size of an unrolled loop from below, so that a huge one is refused quickly."""

from collections.abc import Callable
from typing import TypeAlias

from onnx import GraphProto, NodeProto, TensorProto, helper

from irc.data.limits import MAX_TRIPS
from irc.frontend.onnx.model import names_defined, needed_nodes
from irc.frontend.onnx.scope import Scope

# Maps a name to its value, if that is one number which is the same in every iteration.
Numbers: TypeAlias = Callable[[str], int | None]


def least_loop_nodes(loop: NodeProto, scope: Scope) -> int:
    """Return a lower bound on the nodes that unrolling `loop` translates, inner Loops included.

    A Loop of 4,000 trips around another of 4,000, whose body has two nodes, takes at least 48
    million. Trips count only where their number is a constant and the condition cannot end them.
    """

    def outer(name: str) -> int | None:
        is_constant = name in scope and scope.is_tensor(name) and not scope.depends_on(name)
        if not is_constant or scope.value(name).type.size != 1:
            return None
        return int(scope.elements(scope.value(name)).astype("int64").item())

    return _least_nodes(loop, scope, outer)


def _least_nodes(loop: NodeProto, scope: Scope, outer: Numbers) -> int:
    body = next((each.g for each in loop.attribute if each.name == "body"), GraphProto())
    if len(loop.input) < 2 or len(body.input) < 2 or not body.output:
        return 0
    known: dict[str, int | None] = dict.fromkeys(names_defined(body))
    known[body.input[1].name] = 1  # The condition is true in every iteration that starts.

    def number(name: str) -> int | None:
        return known[name] if name in known else outer(name)

    def scalar(value: object) -> int | None:
        if isinstance(value, TensorProto) and value.dims in ([], [1]):
            value = scope.array(value).item()
        return value if isinstance(value, int) else None

    known.update((tensor.name, scalar(tensor)) for tensor in body.initializer)
    size = len(body.node) + 1
    for node in needed_nodes(body.node, [value.name for value in body.output]):
        if node.op_type == "Constant" and node.attribute:
            known[node.output[0]] = scalar(helper.get_attribute_value(node.attribute[0]))
        elif node.op_type == "Identity" and node.input:
            known[node.output[0]] = number(node.input[0])
        elif node.op_type == "Loop":
            size += _least_nodes(node, scope, number)
    trips, condition = loop.input[:2]
    never_stops = not condition or (outer(condition) and number(body.output[0].name))
    return size * min(max(outer(trips) or 0, 0), MAX_TRIPS) if never_stops else 0
