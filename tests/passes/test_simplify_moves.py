import math
import random

import numpy as np
import pytest

import irc
from irc import ops
from irc.compiler import pass_context
from irc.options import Options
from irc.passes.layout.assign_layouts import assign_layouts
from irc.passes.simplify.simplify_moves import simplify_moves
from tests.passes.rewritten import rewritten, work
from tests.tiers import seeds

FIRST, LAST = 'perm=[0, 3, 1, 2], format="NCHW"', "perm=[0, 2, 3, 1]"
CONV = 'strides=[1, 1, 1, 1], pads=[0], data_format="NCHW"'


def simplified(x, statements):
    source = f"""graph g(x: {x}) {{
      w = Const(seed=1) : float32[4, 4, 1, 1] NCHW
      k = Const(value=[1, 2, 3, 4]) : float32[4]
      {statements}
      return y
    }}"""
    graph = rewritten(source, assign_layouts, simplify_moves)
    assert simplify_moves.run(graph, pass_context(Options())) is graph
    return graph


@pytest.mark.parametrize(
    ("statements", "left"),
    [
        (
            f"""a = Reshape(x, shape=[2, 2, 5, 6]) b = Transpose(a, {LAST})
            c = Transpose(b, perm=[0, 3, 1, 2]) d = Reshape(c, shape=[1, 4, 5, 6], format="NCHW")
            y = Conv2D(d, w, {CONV})""",
            ["Conv2D"],
        ),
        (f"a = Transpose(x, {LAST}) b = Identity(a) y = Transpose(b, {LAST})", ["Transpose"]),
        ("y = Transpose(x, perm=[1, 2, 0, 3])", ["Reshape"]),
        (
            f"""a = Transpose(x, {LAST}) b = Reshape(a, shape=[5, 6, 4])
            c = Transpose(b, perm=[2, 0, 1]) y = Reshape(c, shape=[120])""",
            ["Reshape"],
        ),
        ('a = Cast(x, dtype="float64") b = Cast(a, dtype="float32") y = Neg(b)', ["Neg"]),
        ('a = Cast(x, dtype="float16") y = Cast(a, dtype="float32")', ["Cast", "Cast"]),
        (
            "a = Softmax(x) b = Reshape(a, shape=[20, 6]) c = Relu(b) y = Reshape(c, shape=[120])",
            ["Softmax", "Relu", "Reshape"],
        ),
    ],
)
def test_chains(statements, left):
    assert work(simplified("float32[1, 4, 5, 6] NCHW", statements)) == left


def test_a_channels_last_network_keeps_moves_only_at_its_edges():
    graph = simplified(
        "float32[1, 5, 6, 4]",
        f"""a = Sub(x, k) b = Pad(a, pads=[0, 0, 1, 0, 0, 2, 0, 0])
        c = Transpose(b, {FIRST}) d = Conv2D(c, w, {CONV}) e = Transpose(d, {LAST})
        mean = ReduceMean(e, axes=[1, 2]) unit = Reshape(mean, shape=[1, 4, 1, 1], format="NCHW")
        gate = Conv2D(unit, w, {CONV}) flat = Reshape(gate, shape=[1, 1, 1, 4]) s = Sigmoid(flat)
        f = Mul(e, s) g = Concat(f, b, axis=-1) h = Slice(g, starts=[2], ends=[6], axes=[3])
        i = Resize(h, scales=[2], axes=[1]) q = Quantize(i, scale=[0.1, 0.2, 0.3, 0.4], axis=3)
        r = Dequantize(q, scale=[0.1]) j = Transpose(r, {FIRST}) l = Conv2D(j, w, {CONV})
        m = Transpose(l, {LAST}) y = Softmax(m)""",
    )
    first, *inner, last = work(graph)
    assert (first, last) == ("Transpose", "Transpose")
    assert not {"Transpose", "Reshape"} & set(inner)


def test_a_batch_norm_follows_its_channels():
    graph = simplified(
        "float32[1, 4, 5, 6] NCHW",
        f"""a = Conv2D(x, w, {CONV}) b = Transpose(a, {LAST}, format="NHWC")
        c = BatchNorm(b, k, k, k, k) y = PRelu(c, k)""",
    )
    assert work(graph) == ["Conv2D", "BatchNorm", "PRelu", "Transpose"]


def test_one_dimensional_networks_stay_two_dimensional():
    lift = 'shape=[1, 4, 1, 7], format="NCHW"'
    graph = simplified(
        "float32[1, 4, 7]",
        f"""a = Reshape(x, {lift}) b = Conv2D(a, w, {CONV}) c = Reshape(b, shape=[1, 4, 7])
        d = Add(c, x) e = Reshape(d, {lift}) y = Conv2D(e, w, {CONV})""",
    )
    assert work(graph) == ["Reshape", "Conv2D", "Reshape", "Add", "Conv2D"]


def test_transposes_cancel_while_dims_are_unknown():
    graph = irc.parse(
        """graph g(x: float32[-1, 3, -1]) {
          a = Transpose(x, perm=[2, 0, 1]) b = Transpose(a, perm=[1, 2, 0]) y = Neg(b) return y
        }"""
    )
    assert work(simplify_moves.run(graph, pass_context(Options()))) == ["Neg"]


def random_graph(rng):
    """Moves and operators that they can cross, on shapes with repeated dims and dims of 1."""
    b = irc.Builder()
    values = [b.input("x", "float32", rng.choices([1, 2, 2, 3], k=4), rng.choice(["ND", "NCHW"]))]
    while len(values) < 14:
        x, other = rng.choice(values[-2:]), rng.choice(values)
        shape, rank = list(x.type.shape), x.type.rank
        axis = rng.randrange(-rank, rank) if rank else 0
        lifted = [dim for dim in shape if dim != 1 or rng.random() < 0.6]
        lifted.insert(rng.randint(0, len(lifted)), 1)

        def format(rank):
            return rng.choice(["ND", "NCHW", "NHWC"]) if rank == 4 else "ND"

        def constant(dims):
            elements = np.arange(1, math.prod(dims) + 1, dtype=np.float32).reshape(dims)
            return b.const(f"k{rng.random()}", elements / 4)

        vector = constant([rng.choice(shape or [1])])
        turn = ops.Transpose(perm=rng.sample(range(rank), rank), format=format(rank))
        op, *operands = rng.choice(
            [
                *[(turn, x)] * 5,
                *[(ops.Reshape(shape=lifted, format=format(len(lifted))), x)] * 2,
                (ops.Reshape(shape=other.type.shape, format=other.type.format), x),
                (ops.Reshape(shape=rng.sample(shape, rank)), x),
                (ops.Identity(), x),
                (ops.Sin(), x),
                (ops.Sub(), x, other),
                (ops.Maximum(), other, x),
                (ops.Sub(), constant(shape[rng.randint(0, rank) :]), x),
                (ops.PRelu(), x, rng.choice([vector, other])),
                (ops.BatchNorm(), x, *[vector] * 4),
                (ops.Concat(axis=axis), x, other),
                (ops.Softmax(axis=axis), x),
                (ops.Slice(starts=[-1], ends=[-3], axes=[axis], steps=[-1]), x),
                (ops.Pad(pads=rng.choices([0, 0, 0, 1], k=2 * rank)), x),
                (ops.Resize(scales=[1.5], axes=[axis]), x),
                (ops.ReduceMax(axes=[axis], keep_dims=rng.random() < 0.5), x),
                (ops.MaxPool(ksize=[1]), x),
            ]
        )
        if not op.violations([operand.type for operand in operands]):
            values.append(b.add(op, *operands))
    return b.build(values[-1], rng.choice(values[1:-1]))


@pytest.mark.parametrize("seed", seeds(4, quick=2))
def test_random_graphs_keep_their_values(seed):
    rng = random.Random(seed)
    graphs = [random_graph(rng).pruned() for _ in range(50)]
    results = [rewritten(graph, assign_layouts, simplify_moves) for graph in graphs]
    before, after = (sum(work(g).count("Transpose") for g in side) for side in (graphs, results))
    assert after < before


@pytest.mark.slow
def test_a_transpose_crosses_a_long_chain():
    b = irc.Builder()
    x = b.add(ops.Transpose(perm=[1, 0]), b.add(ops.Cos(), b.input("x", "float32", [2, 3])))
    for _ in range(2000):
        x = b.add(ops.Sin(), x)
    graph = rewritten(b.build(b.add(ops.Transpose(perm=[1, 0]), x)), assign_layouts, simplify_moves)
    assert work(graph) == ["Cos"] + ["Sin"] * 2000 + ["Identity"]
