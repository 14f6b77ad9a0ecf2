"""Translates ONNX's sequence operators. A sequence is a Python list at import, and has no node."""

from irc.data.limits import check_node_count
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, Value, maps


@maps("SequenceEmpty", "SequenceConstruct", ignoring=["dtype"])
def sequence(call: Call) -> list[Value]:
    return call.inputs


@maps("SplitToSequence")
def split_to_sequence(call: Call) -> list[Value]:
    x, axis, keep = call[0], call.attribute("axis"), call.attribute("keepdims")
    size, lengths = call.dim(x, axis), call.ints(1)
    if lengths is None or call[1].type.rank == 0:
        [step] = lengths or [1]
        check_node_count(size // max(step, 1))
        lengths = (*[step] * (size // step), *filter(None, [size % step])) if step > 0 else (step,)
    if min(lengths, default=0) < 0 or sum(lengths) != size:
        raise error("onnx-invalid", f"it cuts {x.type} into {list(lengths)} along axis {axis}")
    if not (keep or call.optional(1)):
        return [call.entry(x, axis, index) for index in range(size)]
    return call.split(x, axis, lengths)


@maps("SequenceAt")
def sequence_at(call: Call) -> Value:
    items = call.sequence(0)
    return items[_position(call, 1, len(items), len(items) - 1)]


@maps("SequenceInsert")
def sequence_insert(call: Call) -> list[Value]:
    items = call.sequence(0)
    items.insert(_position(call, 2, len(items), len(items)), call[1])
    return items


def _position(call: Call, input: int, length: int, last: int) -> int:
    position = call.integer(input, last)
    if not -length <= position <= last:
        raise error("onnx-invalid", f"the position {position} is outside a sequence of {length}")
    return position


@maps("SequenceLength")
def sequence_length(call: Call) -> Value:
    return call.const(len(call.sequence(0)))


@maps("ConcatFromSequence")
def concat_from_sequence(call: Call) -> Value:
    join = call.stack if call.attribute("new_axis") else call.concat
    return join(call.sequence(0), call.attribute("axis"))
