"""Recurrent layers, with the equations, the operand shapes and the gate orders of ONNX.

Each layer's equations are written once, in `advance`. They run on numpy arrays in the reference
and in the host's kernel, and on graph values when lower-recurrent unrolls the layer for the NPU.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from irc.ops.activations import Elu, HardSigmoid, LeakyRelu, Relu, Sigmoid, Softplus, Softsign, Tanh
from irc.ops.base import Floats, attributes, choice, constraint, operator
from irc.ops.common_constraints import OnFloats, listed, mixed_dtypes
from irc.ops.elementwise import Unary
from irc.ops.shapes import agree
from irc.ops.traits import Steppable, Types
from irc.tensor import Array, Shape, Tensor, TensorType

Value: TypeAlias = Any  # A [batch, size] array, or a graph value that supports +, - and *.
# An activation is a plain function if irc has no operator for it.
Activation: TypeAlias = Unary | Callable[[Array], Array]

# For each activation: its constructor, which takes alpha and beta, and their defaults.
ACTIVATIONS: dict[str, tuple[Callable[..., Activation], Floats]] = {
    **{op.name: (op, ()) for op in (Relu, Tanh, Sigmoid, Softsign, Softplus)},
    "LeakyRelu": (lambda alpha: LeakyRelu(negative_slope=alpha), (0.01,)),
    "Elu": (lambda alpha: Elu(alpha=alpha), (1.0,)),
    "HardSigmoid": (lambda alpha, beta: HardSigmoid(alpha=alpha, beta=beta), (0.2, 0.5)),
    "ThresholdedRelu": (lambda alpha: lambda x: x * (x > alpha), (1.0,)),
    "Affine": (lambda alpha, beta: lambda x: alpha * x + beta, (1.0, 0.0)),
    "ScaledTanh": (lambda alpha, beta: lambda x: alpha * np.tanh(beta * x), (1.0, 1.0)),
}
_RUNS_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class Cell(NamedTuple):
    """The recurrent product, activations and peepholes that one direction's equations use."""

    # Gates lie side by side in the columns, and these two take a first gate and a count of gates.
    gates: Callable[[Value, int, int], Value]  # those columns of a value
    product: Callable[[Value, int, int], Value]  # a state times their weights, plus their bias
    activations: Sequence[Callable[[Value], Value]]
    peepholes: Value | None


@attributes
class Recurrent(OnFloats, Steppable):
    """x is [time, batch, features], and the result [time, directions, batch, size] holds the state
    after each step.

    w is [directions, gates * size, features], r is [directions, gates * size, size], and each bias
    is [directions, gates * size]. Without w, x holds the products with it, direction after
    direction. A sequence keeps its state once it is past its entry in `lengths`. The first state
    h is [directions, batch or 1, size], and zero by default.

    `direction` is "forward", "reverse" or "bidirectional". `activations` has ONNX's names, for one
    direction after the other, and each one that has parameters takes the next of `alphas` and
    `betas`. `clip` bounds the gates' sums before their activations.
    """

    gates: ClassVar[int]
    keeping_gate: ClassVar[int | None] = None  # the gate that scales the old state, if there is one
    default_activations: ClassVar[tuple[str, ...]]

    direction: str = choice("recurrent-direction", *_RUNS_BACKWARD, default="forward")
    activations: tuple[str, ...] = ()
    alphas: Floats = ()
    betas: Floats = ()
    clip: float | None = None

    @constraint(
        "recurrent-activations", needs=["recurrent-direction"], otherwise="they are {activations}"
    )
    def activations_are_known(self) -> bool:
        """activations, if they are set, must be ONNX's, and enough for each direction."""
        counts = (0, len(self.default_activations) * len(self.runs_backward))
        return len(self.activations) in counts and ACTIVATIONS.keys() >= set(self.activations)

    @constraint("recurrent-clip", otherwise="it is {clip}")
    def clip_is_positive(self) -> bool:
        """clip, if it is set, must be positive."""
        return self.clip is None or self.clip > 0

    @constraint("recurrent-weights", needs=["recurrent-direction"])
    def weights_fit(self, x: TensorType, w: TensorType | None, r: TensorType | None) -> str | None:
        """r must be given, and x, w and r must have one dtype and the shapes above."""
        if not (r and r.is_static and r.size and x.rank == r.rank == 3):
            return listed([x, w, r])
        rows = (len(self.runs_backward), self.gates * r.shape[2])
        features = x.shape[2] if w else rows[0] * rows[1]
        return _misfit(x, (r, (*rows, -1)), (w, (*rows, features)), (x, (-1, -1, features)))

    @constraint("recurrent-operands", needs=["recurrent-weights"])
    def other_operands_fit(
        self,
        x: TensorType,
        r: TensorType,
        w_bias: TensorType | None,
        r_bias: TensorType | None,
        lengths: TensorType | None,
        h: TensorType | None,
    ) -> str | None:
        """The biases and h must have x's dtype and the shapes above, and lengths be integers."""
        if lengths and (lengths.dtype.numpy.kind != "i" or not _fits(lengths, x.shape[1:2])):
            return f"lengths is {lengths} and x is {x}"
        return _misfit(x, (w_bias, r.shape[:2]), (r_bias, r.shape[:2]), (h, _state_shape(x, r, h)))

    @property
    def runs_backward(self) -> tuple[bool, ...]:
        """For each direction, whether it goes from the last step to the first."""
        return _RUNS_BACKWARD[self.direction]

    @property
    def shown_states(self) -> int:
        """The number of states that are concatenated in the result: h, and possibly c."""
        return 1

    @cached_property
    def functions(self) -> list[list[Activation]]:
        """The activations of each direction, with their parameters."""
        names = self.activations or self.default_activations * len(self.runs_backward)
        given, count = (iter(self.alphas), iter(self.betas)), len(self.default_activations)
        made = [
            make(*map(next, given, defaults))
            for make, defaults in map(ACTIVATIONS.__getitem__, names)
        ]
        return [made[first : first + count] for first in range(0, len(made), count)]

    def advance(self, cell: Cell, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
        """The states after one step, given the product of that step's input with w.

        Only an LSTM has a cell state c. The others pass it on unread.
        """
        raise NotImplementedError

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        """Map an operand's batch axis to the result's, as a batch's sequences are independent."""
        batch_axis = None if position in (1, 2) else {3: 1, 1: 0}.get(types[position].rank)
        return 2 if axis == batch_axis else None

    def infer(
        self,
        x: TensorType,
        w: TensorType | None = None,
        r: TensorType | None = None,
        w_bias: TensorType | None = None,
        r_bias: TensorType | None = None,
        lengths: TensorType | None = None,
        h: TensorType | None = None,
    ) -> TensorType:
        assert r
        return TensorType(
            x.dtype, (x.shape[0], r.shape[0], x.shape[1], r.shape[2] * self.shown_states)
        )

    def reference(self, *operands: Tensor | None) -> Array:
        x, w, r, w_bias, r_bias, lengths, h, c, peepholes = padded_operands(
            [tensor and tensor.values for tensor in operands]
        )
        (steps, batch, _), (directions, _, size) = x.shape, r.shape
        x = x if w is None else x @ w.reshape(directions * self.gates * size, -1).T
        x = x if w_bias is None else x + w_bias.ravel()
        x = x.reshape(steps, batch, directions, self.gates * size)
        y = np.empty((steps, directions, batch, self.shown_states, size), x.dtype)
        for d, backward in enumerate(self.runs_backward):
            cell = self._cell(d, r, r_bias, peepholes)
            state = [np.zeros((1, size), x.dtype) if s is None else s[d] for s in (h, c)]
            for t in range(steps)[:: -1 if backward else 1]:
                new = self.advance(cell, x[t, :, d], *state)
                ended = None if lengths is None else (lengths <= t)[:, np.newaxis]
                state = list(new if ended is None else map(partial(np.where, ended), state, new))
                for index in range(self.shown_states):
                    y[t, d, :, index] = state[index]
        return y.reshape(steps, directions, batch, -1)

    def _cell(self, d: int, r: Array, bias: Array | None, peepholes: Array | None) -> Cell:
        """Build the `Cell` of direction number `d`, for computing on numpy arrays."""
        size = r.shape[2]
        weights, biases = r[d].T, np.zeros(r.shape[1], r.dtype) if bias is None else bias[d]

        def gates(x: Array, first: int, count: int) -> Array:
            return x[..., first * size : (first + count) * size]

        functions = [f.apply if isinstance(f, Unary) else f for f in self.functions[d]]
        return Cell(
            gates,
            lambda h, *which: h @ gates(weights, *which) + gates(biases, *which),
            self.clipped(functions, lambda x, bound: x.clip(-bound, bound)),
            None if peepholes is None else peepholes[d],
        )

    def clipped(
        self, functions: Sequence[Callable[[Value], Value]], clamp: Callable[[Value, float], Value]
    ) -> Sequence[Callable[[Value], Value]]:
        """The activations, with `clip` before those of the gates: all but an LSTM's third."""
        if (bound := self.clip) is None:
            return functions
        return [*(lambda x, f=f: f(clamp(x, bound)) for f in functions[:2]), *functions[2:]]


@operator
class RNN(Recurrent):
    """`h = f(x w' + h r')` at each step. The activation f is Tanh by default."""

    gates = 1
    default_activations = ("Tanh",)

    def advance(self, cell: Cell, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
        return cell.activations[0](cell.product(h, 0, 1) + x), c


@operator
class GRU(Recurrent):
    """A gated recurrent unit, whose gates are in the order update, reset, candidate.

    The activations are Sigmoid and Tanh by default. With `linear_before_reset`, as in PyTorch, the
    reset gate multiplies the candidate's product, and otherwise the state that goes into it.
    """

    gates, keeping_gate = 3, 0
    default_activations = ("Sigmoid", "Tanh")

    linear_before_reset: bool = False

    def advance(self, cell: Cell, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
        gates, product, (f, g), _ = cell
        products = product(h, 0, 3 if self.linear_before_reset else 2)
        opened = f(gates(products, 0, 2) + gates(x, 0, 2))
        update, reset = gates(opened, 0, 1), gates(opened, 1, 1)
        if self.linear_before_reset:
            candidate = g(gates(products, 2, 1) * reset + gates(x, 2, 1))
        else:
            candidate = g(product(h * reset, 2, 1) + gates(x, 2, 1))
        return (h - candidate) * update + candidate, c


@operator
class LSTM(Recurrent):
    """A long short-term memory, whose gates are in the order input, output, forget, candidate.

    The first cell state c is shaped like h, and `peepholes` is [directions, 3 * size]. The
    activations are Sigmoid, Tanh and Tanh by default. With `input_forget` the forget gate is one
    less the input gate. With `cell_states` the result has each cell state after its h.
    """

    gates, keeping_gate = 4, 2
    default_activations = ("Sigmoid", "Tanh", "Tanh")

    input_forget: bool = False
    cell_states: bool = False

    @constraint("lstm-operands", needs=["recurrent-weights"])
    def cell_operands_fit(
        self, x: TensorType, r: TensorType, c: TensorType | None, peepholes: TensorType | None
    ) -> str | None:
        """c and the peepholes must have x's dtype and the shapes above."""
        return _misfit(x, (c, _state_shape(x, r, c)), (peepholes, (r.shape[0], 3 * r.shape[2])))

    @property
    def shown_states(self) -> int:
        return 1 + self.cell_states

    def infer(
        self,
        x: TensorType,
        w: TensorType | None = None,
        r: TensorType | None = None,
        w_bias: TensorType | None = None,
        r_bias: TensorType | None = None,
        lengths: TensorType | None = None,
        h: TensorType | None = None,
        c: TensorType | None = None,
        peepholes: TensorType | None = None,
    ) -> TensorType:
        return super().infer(x, w, r)

    def advance(self, cell: Cell, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
        gates, product, (f, g, squash), peepholes = cell
        sums = product(h, 0, 4) + x
        opened = f(gates(sums, 0, 3)) if peepholes is None else None

        def gate(index: int, memory: Value) -> Value:
            if peepholes is None:
                return gates(opened, index, 1)
            return f(memory * gates(peepholes, index, 1) + gates(sums, index, 1))

        admitted, candidate = gate(0, c), g(gates(sums, 3, 1))
        if self.input_forget:
            c = (candidate - c) * admitted + c
        else:
            c = gate(2, c) * c + candidate * admitted
        return squash(c) * gate(1, c), c


def padded_operands(operands: Sequence[Any]) -> list[Any]:
    """Pad a layer's operands with None to the nine that an LSTM can have."""
    return [*operands, *[None] * (len(LSTM.signature.names) - len(operands))]


def _state_shape(x: TensorType, r: TensorType, state: TensorType | None) -> Shape:
    """Return the shape that an initial state must have. A batch of 1 is shared by all."""
    return r.shape[0], 1 if state and state.shape[1:2] == (1,) else x.shape[1], r.shape[2]


def _fits(given: TensorType, shape: Shape) -> bool:
    return given.rank == len(shape) and all(map(agree, given.shape, shape))


def _misfit(x: TensorType, *expected: tuple[TensorType | None, Shape]) -> str | None:
    """Describe the first operand that is given, and lacks x's dtype or its expected shape."""
    for given, shape in expected:
        if given and not _fits(given, shape):
            return f"one is {given} where {list(shape)} is needed"
    return mixed_dtypes(x, *(given for given, _ in expected))
