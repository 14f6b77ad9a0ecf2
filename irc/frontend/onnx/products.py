"""Translates Gemm and Einsum to transposes, reshapes and matrix products.

In `bhid,bhjd->bhij`, b and h are in both operands and the result, so they are the batch; i gives
the rows and j the columns; d is summed over. That is [b, h, i, d] @ [b, h, d, j].
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from irc import ops
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, Value, maps
from irc.frontend.onnx.sizes import Sizes
from irc.tensor import INT64_MAX


@maps("Gemm")
def gemm(call: Call) -> Value:
    a, b, c = call[0], call[1], call.optional(2)
    if call.rank(b) != 2:
        raise error("matmul-rank", f"its second operand must be a matrix, not {b.type}")
    alpha, beta = call.attribute("alpha"), call.attribute("beta")
    transposed = bool(call.attribute("transA")) and call.rank(a) > 1, bool(call.attribute("transB"))
    op = ops.MatMul(transpose_x1=transposed[0], transpose_x2=transposed[1])
    if c and beta != 1:
        c = call.broadcasting(ops.Mul(), c, beta) if beta else None
    columns = op.result_type([a.type, b.type]).shape[-1]
    if c and alpha == 1 and c.type.shape in ((columns,), (1, columns)) and columns >= 0:
        bias = c if c.type.rank == 1 else call.add(ops.Reshape(shape=(columns,)), c)
        return call.add(op, a, b, bias)
    y = call.add(op, a, b)
    y = y if alpha == 1 else call.broadcasting(ops.Mul(), y, alpha)
    return call.add(ops.Add(), y, c) if c else y


_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


@dataclass(frozen=True)
class Labelled:
    """A tensor with an einsum label for each axis. Axes under `...` get "-1", "-2" and so on."""

    call: Call
    value: Value
    labels: Sequence[str]

    def sizes(self, labels: Iterable[str]) -> Sizes:
        return Sizes.of(self.call, self.value, [self.labels.index(label) for label in labels])

    def dim(self, label: str) -> int:
        return self.value.type.shape[self.labels.index(label)]

    def ordered(self, labels: Iterable[str]) -> Value:
        return self.call.transpose(self.value, [self.labels.index(label) for label in labels])

    def summed(self, labels: Iterable[str]) -> "Labelled":
        axes = tuple(self.labels.index(label) for label in labels)
        if not axes:
            return self
        ones = all(self.value.type.shape[axis] == 1 for axis in axes)
        total = self.call.add((ops.Squeeze if ones else ops.ReduceSum)(axes=axes), self.value)
        return Labelled(self.call, total, [x for i, x in enumerate(self.labels) if i not in axes])

    def keeping(self, wanted: Sequence[str]) -> "Labelled":
        return self.summed(label for label in self.labels if label not in wanted)

    def as_matrices(self, batch: list[str], rows: list[str], columns: list[str]) -> Value:
        x = self.ordered(batch + rows + columns)
        if len(rows) == len(columns) == 1:
            return x
        merged = (self.sizes(labels).product() for labels in (rows, columns))
        return self.sizes(batch).followed_by(*merged).shaping(x)


@maps("Einsum")
def einsum(call: Call) -> Value:
    terms, result = _parsed(call)
    operands = [_diagonals(Labelled(call, *pair)) for pair in zip(call.inputs, terms, strict=True)]
    y, *others = operands
    while others:
        other, *others = others
        y = _product(y, other, [*result, *(label for x in others for label in x.labels)])
    return y.keeping(result).ordered(result)


def _parsed(call: Call) -> tuple[list[list[str]], list[str]]:
    """Parse the equation into the axis labels of each operand, and those of the result."""
    equation = call.attribute("equation").replace(" ", "")
    invalid = error("onnx-invalid", f"the equation {equation!r} does not fit its inputs")
    left, arrow, right = equation.partition("->")
    texts = left.split(",")
    if len(texts) != len(call.inputs) or not all(re.fullmatch(_TERM, t) for t in (*texts, right)):
        raise invalid

    def labels(text: str, hidden: int) -> list[str]:
        before, dots, after = text.partition("...")
        return [*before, *map(str, range(-hidden if dots else 0, 0)), *after]

    ranks = [call.rank(x) for x in call.inputs]
    hidden = [rank - len(text.replace(".", "")) for text, rank in zip(texts, ranks, strict=True)]
    terms = list(map(labels, texts, hidden))
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(x for x, n in counts.items() if n == 1 and x.isalpha()))
    result = labels(right, max(hidden))
    if list(map(len, terms)) != ranks or len(counts.keys() & result) != len(result):
        raise invalid
    return terms, result


def _diagonals(x: Labelled) -> Labelled:
    """Take the diagonal over each label that x repeats, so that every label occurs once.

    The diagonal of [n, n] is every (n + 1)th element of the flattened [n * n].
    """
    call = x.call
    for label in [label for label, count in Counter(x.labels).items() if count > 1]:
        axes = [axis for axis, other in enumerate(x.labels) if other == label]
        rest = [axis for axis in range(len(x.labels)) if axis not in axes]
        shape = call.shape(x.value)
        size = shape[axes[0]]
        flat = [*(shape[axis] for axis in rest), size ** len(axes)]
        rows = call.reshape(call.transpose(x.value, rest + axes), flat)
        diagonal = call.slice(rows, -1, 0, INT64_MAX, sum(size**i for i in range(len(axes))))
        x = Labelled(call, diagonal, [*(x.labels[axis] for axis in rest), label])
    return x


def _product(a: Labelled, b: Labelled, wanted: Sequence[str]) -> Labelled:
    """Multiply two operands, and sum over every label that is not in `wanted`."""
    call = a.call
    # An axis of size 1 broadcasts against the other operand, so it can simply be removed.
    a = a.summed(x for x in a.labels if x in b.labels and a.dim(x) == 1 != b.dim(x) >= 0)
    b = b.summed(x for x in b.labels if x in a.labels and b.dim(x) == 1 != a.dim(x) >= 0)
    a, b = a.keeping([*wanted, *b.labels]), b.keeping([*wanted, *a.labels])
    shared = [x for x in a.labels if x in b.labels]
    batch, inner = [x for x in shared if x in wanted], [x for x in shared if x not in wanted]
    rows, columns = ([x for x in operand.labels if x not in shared] for operand in (a, b))
    labels = batch + rows + columns
    if not (inner and a.value.type.dtype.is_float):
        order = [*dict.fromkeys(x for x in wanted if x in labels), *inner]
        terms = call.broadcasting(ops.Mul(), _spread(a, order), _spread(b, order))
        return Labelled(call, terms, order).summed(inner)
    left, right = a.as_matrices(batch, rows, inner), b.as_matrices(batch, inner, columns)
    product = call.add(ops.MatMul(), left, right)
    if not len(rows) == len(columns) == 1:
        product = a.sizes(batch + rows).followed_by(b.sizes(columns)).shaping(product)
    return Labelled(call, product, labels)


def _spread(x: Labelled, labels: Sequence[str]) -> Value:
    """Arrange x's axes in the order of `labels`, inserting size 1 for the labels that it lacks."""
    y = x.ordered(label for label in labels if label in x.labels)
    missing = tuple(axis for axis, label in enumerate(labels) if label not in x.labels)
    return x.call.add(ops.Unsqueeze(axes=missing), y) if missing else y
