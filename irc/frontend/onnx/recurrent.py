"""Translates RNN, GRU and LSTM. Each becomes one irc operator, sliced into ONNX's outputs."""

from collections.abc import Iterator
from typing import Any

from irc import ops
from irc.frontend.onnx.call import Call, Value, maps, unsupported
from irc.frontend.onnx.sizes import Sizes
from irc.ops.recurrent import ACTIVATIONS, Recurrent
from irc.tensor import INT64_MAX


@maps("RNN", "GRU", "LSTM", ignoring=["hidden_size"])
def recurrent(call: Call) -> Iterator[Value]:
    """Translate a recurrent layer, and yield its outputs Y, Y_h and, for an LSTM, Y_c."""
    op, batch_first = _operator(call), call.attribute("layout")

    def time_major(x: Value | None) -> Value | None:
        return x and call.transpose(x, (1, 0, 2)) if batch_first else x

    x, size, bias = time_major(call[0]), call.dim(call[2], 2), call.optional(3)
    assert x
    call.rank(x)  # This raises if the rank is unknown.
    biases = call.split(bias, 1, [op.gates * size] * 2) if bias else [None, None]
    lengths, h, c, peepholes = map(call.optional, range(4, 8))
    operands = [x, call[1], call[2], *biases, lengths, time_major(h), time_major(c), peepholes]
    states = call.add(op, *operands[: len(op.signature.names)])
    y = call.slice(states, 3, 0, size)
    if lengths:  # ONNX outputs zeros after a sequence has ended.
        times = call.add(ops.Unsqueeze(axes=(1, 2, 3)), Sizes.of(call, x, [0]).positions())
        ends = call.add(ops.Unsqueeze(axes=(1,)), call.cast(lengths, times.type.dtype))
        y = call.broadcasting(
            ops.Select(), call.add(ops.Less(), times, ends), y, call.const(0, x.type.dtype)
        )
    results = [call.transpose(y, (2, 0, 1, 3)) if batch_first else y]
    for part in call.split(states, 3, [size] * op.shown_states) if call.node.output[1:] else ():
        last = _last_states(call, op, part)
        results.append(call.transpose(last, (1, 0, 2)) if batch_first else last)
    return iter(results)


def _operator(call: Call) -> Recurrent:
    spellings = {name.lower(): name for name in ACTIVATIONS}
    names = [name.decode(errors="replace").lower() for name in call.attribute("activations", ())]
    if unknown := [name for name in names if name not in spellings]:
        raise unsupported(f"the activation {unknown[0]}")
    # ONNX's default lists two activations, even for a single direction.
    if call.op_type == "RNN" and call.attribute("direction") != "bidirectional":
        names = names[:1]
    shared: dict[str, Any] = {
        "activations": [spellings[name] for name in names],
        "alphas": call.attribute("activation_alpha", ()),
        "betas": call.attribute("activation_beta", ()),
        "clip": call.attribute("clip") or None,
    }
    if call.op_type == "LSTM":
        return call.operator(ops.LSTM, **shared, cell_states=any(call.node.output[2:]))
    return call.operator(ops.GRU if call.op_type == "GRU" else ops.RNN, **shared)


def _last_states(call: Call, op: Recurrent, states: Value) -> Value:
    """Each direction's state after its last step, as [directions, batch, size]."""
    ends = [(0, 1) if backward else (-1, INT64_MAX) for backward in op.runs_backward]
    lasts = [call.slice(call.slice(states, 1, d, d + 1), 0, *end) for d, end in enumerate(ends)]
    return call.add(ops.Squeeze(axes=(0,)), call.concat(lasts, 1))
