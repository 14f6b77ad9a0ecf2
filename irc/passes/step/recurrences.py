"""Operators whose result at each frame follows from their result at the frame before.

A step runs such an operator on its own frames, starting from the last result of the step before:

    y = GRU(x, w, r)        h = npu.Recall(clock)
                            y = GRU(x, w, r, h=h)
                            npu.Carry(y[-1:], clock)
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from irc import ops
from irc.ir.facts import Facts, Float32
from irc.ir.graph import AnyNode, Graph
from irc.ops import npu
from irc.ops.recurrent import Recurrent, padded_operands
from irc.passes.step.frames import Frames, NeedsAllFrames, StepBuilder, resized
from irc.passes.step.operators import Operand
from irc.passes.step.sums import WIDE
from irc.tensor import DType, TensorType

# In float16, a state's error grows by about this much for each step that the state remembers.
_ERROR_A_STEP = 2.0**-14
_SLOW = Facts(float32=Float32("its state lasts so long that float16's errors would add up in it"))


def running_sum(b: StepBuilder, op: ops.CumSum, x: Frames) -> Frames:
    """A CumSum in steps. The total stays in float32, because float16 stops counting at 2,048."""
    dtype = x.clip.dtype
    total = DType.FLOAT32 if dtype.is_float and dtype.itemsize < 4 else dtype
    b.inherited = WIDE.over(b.inherited) if total is DType.FLOAT32 else b.inherited

    def run(frames: AnyNode, before: AnyNode) -> AnyNode:
        frames = b.cast(frames, total)
        return b.add(ops.Add(), b.add(op, frames) if x.cadence.rate > 1 else frames, before)

    state = TensorType(total, resized(x.clip.shape, x.time.axis, 1))
    return Frames(b.cast(_carried(b, x, run, state), dtype), x.clip, x.time, x.cadence, x.cropped)


def recurrent_layer(
    b: StepBuilder, op: Recurrent, x: Frames, others: Sequence[Operand], budget: float
) -> Frames:
    """An RNN, a GRU or an LSTM in steps. `others` are its operands after x.

    `budget` is the relative error that the user allows.
    """
    if op.direction != "forward":
        kind = "bidirectional" if op.direction == "bidirectional" else "a backward layer"
        raise NeedsAllFrames(f"is {kind}, and starts from the last frame")
    _, *weights, lengths, h, c, peepholes = padded_operands([x, *others])
    if lengths or any(isinstance(operand, Frames) for operand in others):
        raise NeedsAllFrames("takes lengths, or weights or a first state that vary with time")
    if _memory(b.graph, op, weights[2:]) * _ERROR_A_STEP > budget:
        b.inherited = _SLOW.over(b.inherited)
    layer = replace(op, cell_states=True) if isinstance(op, ops.LSTM) else op
    clip, dtype = op.infer(x.clip, None, weights[1].type), x.clip.dtype
    batch, size = clip.shape[2], weights[1].type.shape[2]

    def run(frames: AnyNode, before: AnyNode) -> AnyNode:
        rows = b.reshape(before, before.type.shape[1:])
        states = [b.part(rows, 2, index * size, size) for index in range(layer.shown_states)]
        return b.add(layer, frames, *weights, None, *states, *filter(None, [peepholes]))

    given = [h, c][: layer.shown_states]
    state, first = TensorType(dtype, (1, 1, batch, len(given) * size)), None
    if any(
        s and (not b.graph.is_constant(s.name) or b.graph.constant(s.name).values.any())
        for s in given
    ):
        zero = b.const(np.zeros(1), dtype)
        parts = (b.add(ops.BroadcastTo(shape=(1, 1, batch, size)), s or zero) for s in given)
        first = b.add(ops.Concat(axis=3), *parts)
    y = _carried(b, x, run, state, first)
    return Frames(b.part(y, 3, 0, clip.shape[3]), clip, x.time, x.cadence, x.cropped)


def _memory(graph: Graph, op: Recurrent, biases: Sequence[AnyNode | None]) -> float:
    """Estimate from the layer's biases for how many steps its units keep their state.

    A gate with a bias of 7 keeps sigmoid(7) of the state in each step, so that lasts 1,100 steps.
    """
    known = [graph.constant(x.name).values for x in biases if x and graph.is_constant(x.name)]
    if not known or op.keeping_gate is None:
        return 1
    logits = np.sum(known, 0, np.float64).reshape(op.gates, -1)[op.keeping_gate]
    return 1 + float(np.sqrt(np.mean(np.exp(2 * logits.clip(max=30)))))


def _carried(
    b: StepBuilder,
    x: Frames,
    run: Callable[[AnyNode, AnyNode], AnyNode],
    state: TensorType,
    first: AnyNode | None = None,
) -> AnyNode:
    """The results of `run(frames, state)` on a step's frames. The last result is the next state.

    A recalled value starts as zeros, so what is kept is the state less `first`, its first value.

    If x is delayed, the first steps bring frames from before the sequence, and the state that they
    leave must be dropped. With 4 frames a step and a delay of 5, frame 0 comes second in step 1.
    So every step is cut after its first frame, and the state is zeroed there in steps 0 and 1.
    """
    axis, rate, name = x.time.axis, x.cadence.rate, b.names.take(f"{b.current.origin}_state")
    early_steps, cut = divmod(x.cadence.delay, rate)
    rows = (state.size // state.shape[-1], state.shape[-1], 1)
    results: list[AnyNode] = []

    def advanced(kept: AnyNode, start: int, count: int) -> AnyNode:
        before = b.reshape(kept, state.shape)
        before = b.add(ops.Add(), before, first) if first else before
        results.append(run(b.part(x.node, axis, start, count), before))
        after = b.part(results[-1], axis, count - 1, 1)
        return b.reshape(b.add(ops.Sub(), after, first) if first else after, rows)

    kept: AnyNode = b.add(npu.Recall(state=name, dtype=state.dtype, shape=rows), b.clock)
    kept = advanced(kept, 0, cut) if cut else kept
    if x.cadence.delay:  # This ring keeps no frames, and only zeroes those before the sequence.
        ring = npu.Ring(state=f"{name} start", axis=2, keep=0, border="constant")
        kept = b.add(replace(ring, delay=early_steps + 1, lengths=x.cadence.lengths), kept, b.clock)
    b.add(npu.Carry(state=name), advanced(kept, cut, rate - cut), b.clock)
    return b.concat(results, axis)
