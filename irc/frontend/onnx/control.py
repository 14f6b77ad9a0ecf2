"""Translates If, Loop and Scan. A branch is inlined or becomes a Select; loops are unrolled."""

import itertools
from collections.abc import Iterator, Sequence

from onnx import GraphProto

from irc import ops
from irc.diagnostics import IrcError, error
from irc.frontend.onnx.call import Call, Value, maps, unsupported
from irc.frontend.onnx.scope import Result
from irc.frontend.onnx.unrolling import check_trips, check_unrolled_size
from irc.tensor import DType


@maps("If", ignoring=["then_branch", "else_branch"])
def if_(call: Call) -> Iterator[Result]:
    """Inline the branch that a constant condition selects.

    Exporters emit If for tests on shapes, such as squeezing a dim only if it is 1.
    """
    if call[0].name in call.scope.run_time and (selected := _both_branches(call)):
        yield from selected
    else:
        yield from _branch(call, "then_branch" if call.number(0) else "else_branch")


def _branch(call: Call, name: str) -> list[Result]:
    branch = call.attribute(name)
    if not isinstance(branch, GraphProto) or len(branch.output) != len(call.node.output):
        raise error("onnx-invalid", "its branch is missing, or has other outputs than the node")
    return call.site.inline(branch, [])


def _both_branches(call: Call) -> list[Value] | None:
    """For a condition that is known only at run time, compute both branches and select.

    Returns None unless both translate, and give tensors of the same types.
    """
    try:
        branches = (map(_tensor, _branch(call, name)) for name in ("then_branch", "else_branch"))
        pairs = list(zip(*branches, strict=True))
    except IrcError:
        return None
    if any((a.type.dtype, call.shape(a)) != (b.type.dtype, call.shape(b)) for a, b in pairs):
        return None
    condition = call.reshape(call[0], ())
    return [call.broadcasting(ops.Select(), condition, *pair) for pair in pairs]


@maps("Loop")
def loop(call: Call) -> Iterator[Result]:
    body, most = call.attribute("body"), call.number(0)
    carried = [call.scope.result(name) for name in call.node.input[2:]]
    _check_body(body, 1 + len(call.node.output))
    check_unrolled_size(call.node, call.scope)
    going = call.optional(1) is None or bool(call.number(1))
    trips: list[Sequence[Result]] = []
    while going and (most is None or len(trips) < most):
        check_trips(len(trips) + 1)
        counters = call.const(len(trips)), call.const(True, DType.BOOL)
        condition, *results = call.site.inline(body, [*counters, *carried])
        carried = [_computed(call, result) for result in results[: len(carried)]]
        trips.append(results[len(carried) :])
        going = call.optional(1) is None or _holds(call, _tensor(condition))
    yield from carried
    yield from (call.stack(list(map(_tensor, parts)), 0) for parts in zip(*trips, strict=True))


@maps("Scan")
def scan(call: Call) -> Iterator[Result]:
    body, count = call.attribute("body"), call.attribute("num_scan_inputs", 0)
    if call.site.exported_opset < 9:
        raise unsupported("the batched Scan of opset 8")
    if not 0 < count <= len(call.inputs):
        raise error("onnx-invalid", f"num_scan_inputs is {count}")
    _check_body(body, len(call.node.output))
    state: Sequence[Result] = call.inputs[:-count]
    scanned = list(zip(call.inputs[-count:], _scan_axes(call, "input"), strict=False))
    check_trips(length := call.dim(scanned[0][0], scanned[0][1][0]))
    check_unrolled_size(call.node, call.scope)
    trips: list[Sequence[Result]] = []
    for trip in range(length):
        entries = [
            call.entry(x, axis, length - 1 - trip if backward else trip)
            for x, (axis, backward) in scanned
        ]
        results = call.site.inline(body, [*state, *entries])
        state = results[: len(state)]
        trips.append(results[len(state) :])
    gathered = zip(zip(*trips, strict=True), _scan_axes(call, "output"), strict=False)
    yield from state
    for parts, (axis, backward) in gathered:
        yield call.stack(list(map(_tensor, parts[::-1] if backward else parts)), axis)


def _scan_axes(call: Call, side: str) -> Iterator[tuple[int, int]]:
    """Yield (axis, is_backward) for each scanned input or output; `side` says which."""
    lists = (call.attribute(f"scan_{side}_{name}", ()) for name in ("axes", "directions"))
    axes, directions = (itertools.chain(given, itertools.repeat(0)) for given in lists)
    return zip(axes, directions, strict=True)


def _check_body(body: GraphProto | None, outputs: int) -> None:
    if body is None or len(body.output) != outputs:
        raise error("onnx-invalid", "its body is missing, or has other outputs than the node")


def _holds(call: Call, condition: Value) -> bool:
    if call.is_constant(condition):
        return bool(call.scope.elements(condition).all())
    if condition.name not in call.scope.run_time:
        raise call.needs_shapes("its number of trips")
    raise error("onnx-not-constant", "its number of trips depends on the model's inputs")


def _computed(call: Call, x: Result) -> Result:
    """Fold a small constant that a loop carries, such as a counter, into a single Const.

    Otherwise each iteration would evaluate all the earlier ones again.
    """
    if isinstance(x, list) or not call.is_constant(x) or x.type.rank > 1:
        return x
    return call.const(call.scope.elements(x), x.type.dtype)


def _tensor(result: Result) -> Value:
    if isinstance(result, list):
        raise error("onnx-invalid", "its body gives a sequence where a tensor belongs")
    return result
