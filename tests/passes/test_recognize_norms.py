import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import irc
from irc import ops
from irc.compiler import pass_context
from irc.options import Options
from irc.passes.recognize.recognize_norms import recognize_norms
from irc.passes.simplify.fold_constants import fold_constants
from tests.compiling import matching_program
from tests.passes.rewritten import rewritten, work

ADD, SUB, MUL, DIV = ops.Add(), ops.Sub(), ops.Mul(), ops.Div()
MOVES = {"Reshape", "Transpose"}


class Parts:
    """Writes a norm of x, seen in `shape`, along `axes`."""

    def __init__(self, shape, axes, whole=None, varying=()):
        self.builder, self.names = irc.Builder(), itertools.count()
        self.whole, self.shape, self.axes = whole or shape, shape, axes
        self.x = self(ops.Reshape(shape=shape), self.builder.input("x", "float32", self.whole))
        self.count = math.prod(shape[axis] for axis in axes)
        dims = [dim if axis in varying else 1 for axis, dim in enumerate(shape)]
        self.gamma, self.beta = np.random.default_rng(0).uniform(0.5, 2, (2, *dims))

    def __call__(self, op, *operands):
        def value(x):
            if not isinstance(x, int | float | np.ndarray):
                return x
            return self.builder.const(f"k{next(self.names)}", np.array(x, np.float32))

        return self.builder.add(op, *map(value, operands))

    def mean(self, x):
        return self(ops.ReduceMean(axes=self.axes, keep_dims=True), x)

    def graph(self, y):
        return self.builder.build(self(ops.Reshape(shape=self.whole), y))

    def affine(self, y):
        return self(ADD, self(MUL, y, self.gamma), self.beta)


def as_pytorch(p):
    centred = p(SUB, p.x, p.mean(p.x))
    variance = p.mean(p(ops.Pow(), centred, 2))
    return p.affine(p(DIV, centred, p(ops.Sqrt(), p(ADD, variance, 1e-2))))


def as_keras_2(p):
    def weighted_mean(x):
        weighted = p(MUL, np.ones(p.shape), x)
        mean = p(DIV, p(ops.ReduceSum(axes=p.axes, keep_dims=True), weighted), p.count)
        return p(ops.Select(), p(ops.Equal(), p.count, 0), 0, mean)

    mean = weighted_mean(p.x)
    variance = weighted_mean(p(ops.Square(), p(SUB, p.x, mean)))
    scale = p(MUL, p(ops.Rsqrt(), p(ADD, variance, 1e-2)), p.gamma)
    return p(ADD, p(MUL, p.x, scale), p(SUB, p.beta, p(MUL, mean, scale)))


def as_keras_3(p):
    centred = p(SUB, p.x, p.mean(p.x))
    rest = p.mean(centred)
    variance = p(ops.Maximum(), p(SUB, p.mean(p(MUL, centred, centred)), p(MUL, rest, rest)), 0)
    inverse = p(ops.Reciprocal(), p(ops.Sqrt(), p(ADD, variance, 1e-2)))
    return p(ADD, p(MUL, centred, p(MUL, inverse, p.gamma)), p.beta)


def unbiased_from_flat_sums(p):
    def mean(x):
        return p(MUL, p(ops.ReduceSum(axes=p.axes), x), 1 / p.count)

    def placed(x):
        return p(ops.Reshape(shape=[1 if a in p.axes else n for a, n in enumerate(p.shape)]), x)

    first = mean(p.x)
    variance = p(SUB, mean(p(MUL, p.x, p.x)), p(ops.Square(), first))
    inverse = p(ops.Pow(), p(ADD, p(MUL, variance, p.count / (p.count - 1)), 1e-2), -0.5)
    return p.affine(p(MUL, p(ADD, p.x, p(ops.Neg(), placed(first))), placed(inverse)))


SPELLINGS = [as_pytorch, as_keras_2, as_keras_3, unbiased_from_flat_sums]


def recognized(graph):
    return rewritten(graph, fold_constants, recognize_norms, tolerance=2e-4)


@st.composite
def parts(draw):
    """Any axes of any view of x, with parameters along any axes."""
    shape = draw(st.lists(st.integers(1, 3), min_size=1, max_size=6))
    subsets = st.sets(st.sampled_from(range(len(shape))))
    shape[summed := draw(st.sampled_from(range(len(shape))))] += 1
    cuts = sorted(draw(subsets) | {0, len(shape)})
    whole = [math.prod(shape[start:end]) for start, end in itertools.pairwise(cuts)]
    return Parts(shape, sorted(draw(subsets) | {summed}), whole, draw(subsets))


@settings(max_examples=200)
@given(parts(), st.sampled_from(SPELLINGS))
def test_any_spelling_along_any_axes_becomes_one_norm(p, spelling):
    [norm] = set(work(recognized(p.graph(spelling(p))))) - MOVES
    assert norm in ("LayerNorm", "GroupNorm")


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("shape", "axes", "whole", "varying"),
    [
        ([2, 4, 6, 6, 4, 8], [1, 2, 3, 5], [2, 4, 6, 6, 32], [4, 5]),
        ([2, 4, 8, 36], [2, 3], [2, 32, 6, 6], [1, 2]),
        ([2, 16, 6, 6], [2, 3], [2, 16, 6, 6], [1]),
    ],
    ids=["channels last", "channels first", "instance"],
)
def test_a_group_norm_in_parts_holds_for_loud_values(spelling, shape, axes, whole, varying):
    p = Parts(shape, axes, whole, varying)
    loud = np.random.default_rng(0).normal(0, 300, whole).astype(np.float32)  # squares overflow
    program = matching_program(p.graph(spelling(p)), inputs={"x": loud})
    assert program.summary()["host_ops"] in ([], ["GroupNorm"])


def length(p):
    return p(ops.Sqrt(), p(ops.ReduceSum(axes=p.axes, keep_dims=True), p(ops.Square(), p.x)))


def as_pytorch_normalize(p):
    floored = p(ops.BroadcastTo(shape=p.shape), p(ops.Clip(min=1e-12), length(p)))
    return p(MUL, p(DIV, p.x, floored), p.gamma)


def as_tensorflow_l2(p):
    squares = p(ops.ReduceSum(axes=p.axes, keep_dims=True), p(MUL, p.x, p.x))
    return p(MUL, p.x, p(ops.Rsqrt(), p(ops.Maximum(), squares, 1e-12)))


def as_vector_norm(p):
    squares = p(ops.Pow(), p(ops.Abs(), p.x), 2)
    root = p(ops.Pow(), p(ops.ReduceSum(axes=p.axes, keep_dims=True), squares), 0.5)
    return p(DIV, p.x, p(ADD, root, 1e-8))


def as_llama(p):
    scale = p(ops.Rsqrt(), p(ADD, p.mean(p(ops.Pow(), p.x, 2)), 1e-2))
    return p.affine(p(MUL, p.x, scale))


@settings(max_examples=60)
@given(parts(), st.sampled_from([as_pytorch_normalize, as_tensorflow_l2, as_vector_norm, as_llama]))
def test_rms_and_l2_norms_become_norms_that_are_not_centred(p, spelling):
    graph = recognized(p.graph(spelling(p)))
    [norm] = [n.op for n in graph if n.operands and n.op.name not in MOVES]
    assert not norm.centred


def test_a_norm_with_no_epsilon_and_a_gamma_of_zero():
    p = Parts([3, 4], [1])
    graph = recognized(p.graph(p(MUL, p(DIV, p.x, length(p)), np.arange(4.0))))
    assert [n.op.epsilon for n in graph if n.op.name == "LayerNorm"] == [0]


def test_a_batch_norm_with_the_tensor_s_own_moments():
    p = Parts([1, 6, 8, 1], [0, 2, 3], [2, 3, 8])
    mean = p.mean(p.x)
    squares = p(ops.ReduceSum(axes=p.axes), p(ops.Square(), p(SUB, p.x, mean)))
    flat = p(ops.Reshape(shape=[6]), p(ops.Transpose(perm=[0, 2, 3, 1]), mean))
    y = p(ops.BatchNorm(), p.x, np.ones(6), np.zeros(6), flat, p(DIV, squares, 8))
    assert work(recognized(p.graph(y)))[0] == "LayerNorm"


def standardized(p, centred=None, variance=None, epsilon=1e-2):
    exact = p(SUB, p.x, p.mean(p.x))
    variance = variance or p.mean(p(ops.Square(), exact))
    return p(DIV, centred or exact, p(ops.Sqrt(), p(ADD, variance, epsilon)))


def flat_mean(p):
    return p(ops.ReduceMean(axes=p.axes), p.x)


NEAR_MISSES = {
    "not centred": lambda p: standardized(p, p.x),
    "root mean square": lambda p: standardized(p, variance=p.mean(p(ops.Square(), p.x))),
    "most of the mean": lambda p: standardized(p, p(SUB, p.x, p(MUL, p.mean(p.x), 0.999))),
    "a mean that broadcasts along the other axis": lambda p: standardized(
        p, p(SUB, p.x, flat_mean(p))
    ),
    "a mean along other axes": lambda p: standardized(
        p, p(SUB, p.x, p(ops.ReduceMean(axes=[0], keep_dims=True), p.x))
    ),
    "a transposed mean": lambda p: standardized(
        p, p(SUB, p.x, p(ops.Transpose(perm=[1, 0]), p.mean(p.x)))
    ),
    "an epsilon for each row": lambda p: standardized(p, epsilon=np.arange(1.0, 5)[:, None]),
    "weighted squares": lambda p: standardized(
        p, variance=p.mean(p(MUL, p(ops.Square(), p(SUB, p.x, p.mean(p.x))), np.arange(4.0)))
    ),
    "a floor on the length": lambda p: p(DIV, p.x, p(ops.Clip(min=0.01), length(p))),
    "a ceiling on the length": lambda p: p(DIV, p.x, p(ops.Clip(min=0, max=1), length(p))),
    "sizes over the length": lambda p: p(DIV, p(ops.Abs(), p.x), length(p)),
    "a small floor on the length": lambda p: p(DIV, p.x, p(ops.Clip(min=1e-4), length(p))),
    "a high ceiling on the length": lambda p: p(DIV, p.x, p(ops.Clip(min=0, max=1e9), length(p))),
    "a floor on the variance": lambda p: standardized(
        p, variance=p(ops.Maximum(), p.mean(p(ops.Square(), p(SUB, p.x, p.mean(p.x)))), 0.3)
    ),
}


@pytest.mark.parametrize("spelling", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_what_is_nearly_a_norm_stays(spelling):
    p = Parts([4, 4], [1])
    graph = p.graph(spelling(p))
    assert recognize_norms.run(graph, pass_context(Options())) is graph


def test_a_faint_term_of_another_kind_is_kept():
    p = Parts([4, 4], [1])
    y = p(ADD, standardized(p), p(MUL, p(ops.Square(), p.x), 9e-7))
    assert "Square" in work(recognized(p.graph(y)))


def test_a_norm_with_several_users_is_computed_once():
    p = Parts([4, 4], [1])
    y = standardized(p)
    graph = p.builder.build(p(MUL, y, 2), p(MUL, y, 3))
    assert work(recognized(graph)).count("LayerNorm") == 1


def test_a_constant_channel_with_a_tiny_epsilon_does_not_overflow():
    p, x = Parts([1, 16, 8, 8], [2, 3]), np.random.default_rng(0).normal(size=(1, 16, 8, 8))
    x[:, 0] = 0
    matching_program(p.graph(standardized(p, epsilon=1e-12)), inputs={"x": np.float32(x)})


def test_stacked_norms_and_a_shared_mean():
    p = Parts([3, 8], [1], varying=[1])
    mean, p.x = p.mean(p.x), as_keras_3(p)
    graph = p.builder.build(as_pytorch(p), mean)
    assert sorted(set(work(recognized(graph))) - MOVES) == ["LayerNorm", "ReduceMean"]
