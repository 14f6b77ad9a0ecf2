"""Decides whether a differing discrete output is only a near tie that rounding could flip.

For `ArgMax` over the scores 0.2, 0.7001 and 0.7, the reference gives 1. A result of 2 is a near tie
and is accepted; a result of 0 is wrong.
"""

from dataclasses import dataclass

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode, Graph
from irc.ops.logic import Comparison
from irc.ops.reductions import ArgReduction
from irc.ops.traits import is_move
from irc.tensor import Array, DType, Tensor

_BOTH_SIDES = 2  # Both of the compared values may be off by the tolerance.


@dataclass(frozen=True)
class Decision:
    """A node that turns floats into integers or bools, such as an ArgMax or a comparison.

    `moves` are the data-movement nodes between it and a graph output.
    """

    node: AnyNode
    moves: tuple[AnyNode, ...]

    @staticmethod
    def behind(graph: Graph, output: str) -> "Decision | None":
        node, moves = graph[output], list[AnyNode]()
        while node.operands:
            x = graph[node.operands[0]]
            decides = isinstance(node.op, ArgReduction | ops.ArgTopK | Comparison | ops.Cast)
            if decides and x.type.dtype.is_float and not node.type.dtype.is_float:
                is_step = isinstance(node.op, ops.Cast) and node.type.dtype is DType.BOOL
                return None if is_step else Decision(node, tuple(reversed(moves)))
            indices_are_known = all(map(graph.is_constant, node.operands[1:]))
            if (
                is_move(node.op)
                and indices_are_known
                and not (node.op.fills or isinstance(node.op, ops.Concat))
            ):
                moves.append(node)
            elif not isinstance(node.op, ops.Cast):
                break
            node = x
        return None

    def near_ties(
        self, graph: Graph, operands: list[Array], got: Array, expected: Array, tolerance: float
    ) -> Array:
        """Return a mask of the output elements at which rounding could explain the result `got`."""
        places, op = self._places(graph), self.node.op
        if isinstance(op, Comparison):
            a, b = (np.broadcast_to(x, self.node.type.shape).ravel()[places] for x in operands)
        # The float is compared with the nearest number that would truncate to `got`.
        elif isinstance(op, ops.Cast):
            a = operands[0].ravel()[places]
            b = np.clip(a, got - 1.0 * (got <= 0), got + 1.0 * (got >= 0))
        else:
            a, b = (self._scores(operands[0], places, x) for x in (got, expected))
        finite = operands[0][np.isfinite(operands[0])].astype(np.float64)
        typical = np.sqrt(np.square(finite).mean()) if finite.size else 0
        with np.errstate(invalid="ignore"):
            margin = _BOTH_SIDES * tolerance * np.maximum(np.minimum(abs(a), abs(b)), typical)
            return np.asarray(abs(a - b) <= margin)

    def _places(self, graph: Graph) -> Array:
        """Return, for each output element, its flat index in the decision node's own result."""
        type = self.node.type.with_dtype(DType.INT64)
        places = Tensor(type, np.arange(type.size).reshape(type.shape))
        for move in self.moves:
            places = move.op.evaluate([places, *map(graph.constant, move.operands[1:])])
        return places.array

    def _scores(self, scores: Array, places: Array, indices: Array) -> Array:
        """Return the scores that `indices` select. An index that is out of range gives NaN."""
        axis = self.node.op.axis % scores.ndim
        chosen = getattr(self.node.op, "k", 1)
        shape = (*scores.shape[:axis], chosen, *scores.shape[axis + 1 :])
        at = list(np.unravel_index(places, shape))
        at[axis] = indices.astype(np.int64).clip(0, scores.shape[axis] - 1)
        return np.where(at[axis] == indices, scores[tuple(at)], np.nan)
