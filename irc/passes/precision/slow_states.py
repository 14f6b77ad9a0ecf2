"""find-slow-states: a state with a long memory becomes a pair of float16, or stays in float32.

In `state = 0.998 * state + 0.002 * x`, a step's rounding error takes 500 steps to fade. So errors
of 2^-12 add up to 500 times that, and the state stalls 13% short of x.

The memory is measured and not read from the formula. The graph runs on one probe and then on
another. If an element's change shrinks by a factor g each step, its memory is 1 / (1 - g) steps.

Written as `state + (-1.024 * state + 1.024 * x) / 512`, the state is a sum, which `carry-states`
keeps on the NPU as a pair. That counts in units of 1/512, so the increments do not underflow.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import permutations

import numpy as np

from irc import ops
from irc.diagnostics import IrcError
from irc.ir.facts import Float32
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ops.traits import Product, is_move
from irc.passes.analysis.flow import downstream
from irc.passes.precision.evaluator import Evaluator
from irc.passes.precision.probes import probes
from irc.passes.precision.search import Search
from irc.passes.rewrite import Pass, PassContext, Rewriter, rewriting, rule
from irc.passes.step.sums import additions, scaled, unit_for
from irc.tensor import Array, DType

_ROUNDING = 2.0**-12  # This is a typical relative error of float16.
_SECONDS, _FEWEST_STEPS, _MOST_STEPS = 3, 8, 96
_ARITHMETIC = (ops.Add, ops.Sub, ops.Mul, ops.Div)


def _update(graph: Graph, state: str, following: str) -> set[str]:
    """Return the nodes that lead from a state to its next value without passing through a layer.

    If there are none, return those of a linear update, such as `state @ A + x`.
    """
    for through in (lambda node: not isinstance(node.op, Product), _is_linear):
        if following in (reached := downstream(graph, [state], through)):
            return graph.ancestry([following], stop=graph.names - reached.keys() | {state})
    return set()


def _is_linear(node: AnyNode) -> bool:
    return isinstance(node.op, (Product, *_ARITHMETIC)) or is_move(node.op)


def _sequence(graph: Graph, states: Mapping[str, str]) -> Iterator[dict[str, Array]]:
    """Yield the states after each step. The inputs switch from one probe to another half way."""
    if not (trials := [x for x in probes(graph) if x.slack == 1]):
        return
    evaluator = Evaluator(graph, trials[0])
    steps = int(np.clip(_SECONDS // evaluator.seconds, _FEWEST_STEPS, _MOST_STEPS))
    held = {name: np.zeros(graph[name].type.shape, graph[name].type.dtype.numpy) for name in states}
    for step in range(steps):
        trial = trials[-1 if step < steps // 2 else 0]
        run = evaluator.run(trial._replace(steps=[{**trial.steps[0], **held}]))
        values = {node.name: x.array for _, node, x in run if graph.is_output(node.name)}
        yield (held := {name: values.get(states[name], held[name]) for name in states})


def _accumulated_error(first: Array, second: Array, third: Array) -> float:
    """The relative error that float16 would build up in a state with these successive values."""
    earlier, later = (second - first).astype(float), (third - second).astype(float)
    is_moving = (np.abs(later) > _ROUNDING * np.abs(third)) & (earlier != 0)
    memory = np.where(is_moving, 1 / np.maximum(1 - later / earlier, _ROUNDING), 1)
    return float(np.linalg.norm(memory * _ROUNDING * third) / np.linalg.norm(third))


def _as_sum(graph: Graph, context: PassContext, state: str) -> Graph:
    """Rewrite `a * state + rest` as `state + ((a - 1) * state + rest)`, if a is constant."""
    following = context.options.states[state]

    @rule(on=ops.Add)
    def increment(rw: Rewriter, node: AnyNode) -> AnyNode | None:
        for kept, rest in permutations(rw.inputs(node)) if node.name == following else ():
            for x, a in permutations(rw.inputs(kept)) if kept and kept.op == ops.Mul() else ():
                if x and a and rest and x.name == state and rw.is_constant(a):
                    unit = unit_for(rate := rw.values(a) - 1)
                    loss = rw.add(ops.Mul(), x, rw.const(rate / unit, DType.FLOAT32))
                    change = rw.add(ops.Add(), loss, scaled(rw, rest, 1 / unit))
                    return rw.add(ops.Add(), x, scaled(rw, change, unit))
        return None

    return rewriting(increment)(graph, context)


def _remedied(graph: Graph, context: PassContext, state: str, update: set[str]) -> Graph:
    if (summed := _as_sum(graph, context, state)) is not graph:
        return summed
    reason = f"the state {state} settles so slowly that float16's errors would add up"
    search = Search(graph, context, context.options.error_budget)
    search.promote({x: Float32(reason, isinstance(graph[x].op, Product)) for x in sorted(update)})
    return search.graph


def _run(graph: Graph, context: PassContext) -> Graph:
    states, inputs, outputs = context.options.states, graph.inputs, graph.outputs
    fits = (
        x in inputs and y in outputs and inputs[x].shape == outputs[y].shape
        for x, y in states.items()
    )
    if not (all(fits) and context.options.computes_in_float16(DType.FLOAT32)):
        return graph  # carry-states reports a state that does not fit.
    updates = {}
    for name, following in states.items():
        nodes = _update(graph, name, following)
        # A plain sum is left out, as it becomes a pair of float16 values.
        rounds = any(isinstance(graph[x].op, (Product, *_ARITHMETIC)) for x in nodes)
        if rounds and inputs[name].dtype is DType.FLOAT32 and not additions(graph, name, following):
            updates[name] = nodes
    last: deque[dict[str, Array]] = deque(maxlen=3)
    with suppress(IrcError), np.errstate(all="ignore"):
        last.extend(_sequence(graph, states) if updates else ())
        for name, nodes in updates.items() if len(last) == 3 else ():
            if _accumulated_error(*(x[name] for x in last)) > context.options.error_budget / 2:
                graph = _remedied(graph, context, name, nodes)
    return graph


find_slow_states = Pass(
    "find-slow-states",
    "Write the update of a state with a long memory as a sum, or keep it in float32.",
    _run,
    Accuracy.ROUNDING,
)
