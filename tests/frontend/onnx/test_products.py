"""The operators that become matrix products and convolutions, against onnxruntime."""

import numpy as np
import pytest

import irc
from irc.frontend.onnx import from_model
from tests.compiling import matching_program
from tests.frontend.onnx.models import (
    computed,
    fixed,
    model_of,
    needs_new_onnxruntime,
    node,
    random,
    single,
)
from tests.refusals import rules


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bythwc,hkc->bythwk", [(2, 1, 2, 3, 4, 5), (3, 6, 5)]),
        ("bqc,bchw->bqhw", [(2, 3, 4), (2, 4, 5, 6)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("bij,bij->b", [(2, 3, 4), (2, 3, 4)]),
        ("i,j->ji", [(3,), (4,)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("bii,bj->ij", [(2, 3, 3), (2, 4)]),
        ("aB, Bc", [(2, 3), (3, 4)]),
        pytest.param("ijk->kj", [(2, 3, 4)], marks=needs_new_onnxruntime),
    ],
)
def test_einsum(equation, shapes, symbolic):
    dims = {"x0": ["N", *shapes[0][1:]]} if symbolic and "ii" not in equation else None
    single("Einsum", *(random(*shape) for shape in shapes), equation=equation, dims=dims)


def test_an_einsum_of_two_is_one_product():
    graph = single("Einsum", random(2, 3, 4, 5), random(2, 3, 6, 5), equation="bhid,bhjd->bhij")
    assert computed(graph) == ["Transpose", "MatMul"]


@pytest.mark.parametrize("equation", ["ij", "ij,jk->iz", "ijk,jk", "i.j,jk", "ij,jk->ii"])
def test_an_equation_that_does_not_fit(equation):
    model = model_of([node("Einsum", ["x", "x"], ["y"], equation=equation)], {"x": random(2, 2)})
    assert rules(from_model, model) == ["onnx-invalid"]


GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def weights(kind, directions, size=4):
    width = GATES[kind] * size
    return [
        fixed(random(directions, *dims) / 2) for dims in ((width, 3), (width, size), [2 * width])
    ]


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", {}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.5}),
        ("LSTM", {"clip": 0.5}),
        ("LSTM", {"input_forget": 1}),
    ],
    ids=str,
)
def test_recurrent_layers_with_sequences_of_several_lengths(kind, attributes, direction):
    count, is_lstm = 1 + (direction == "bidirectional"), kind == "LSTM"
    operands = [random(5, 2, 3), *weights(kind, count), np.int32([5, 3]), random(count, 2, 4)]
    operands += [random(count, 2, 4) + 1, fixed(random(count, 12))] * is_lstm
    single(kind, *operands, results=2 + is_lstm, hidden_size=4, direction=direction, **attributes)


def test_an_lstm_with_other_activations_and_a_symbolic_batch():
    activations = {
        "activations": ["HardSigmoid", "Tanh", "ScaledTanh"],
        "activation_alpha": [0.3, 1.5],
        "activation_beta": [0.4, 0.7],
    }
    operands = random(3, 2, 3), *weights("LSTM", 1)
    single("LSTM", *operands, hidden_size=4, dims={"x0": [3, "N", 3]}, **activations)


def test_a_gru_over_a_symbolic_length_gives_its_last_states():
    operands = random(3, 2, 3), *weights("GRU", 2), np.int32([3, 1])
    attributes = {"hidden_size": 4, "direction": "bidirectional"}
    single("GRU", *operands, results=2, dims={"x0": ["T", "N", 3]}, **attributes)


QKV = [random(2, 4, 5, 8) + i for i in range(3)]


def test_attention_is_a_product_a_softmax_and_a_product():
    graph = single("Attention", *QKV, is_causal=1, opset=23)
    assert computed(graph) == ["Transpose", "Mul", "MatMul", "Add", "Softmax", "MatMul"]


def test_attention_over_a_symbolic_batch_and_length():
    dims = {name: ["N", "T", width] for name, width in (("x0", 16), ("x1", 8), ("x2", 8))}
    operands = random(2, 5, 16), random(2, 5, 8), random(2, 5, 8) + 1
    single("Attention", *operands, q_num_heads=4, kv_num_heads=2, is_causal=1, opset=23, dims=dims)


@pytest.mark.parametrize("dtype", [np.uint8, pytest.param(np.int8, marks=needs_new_onnxruntime)])
def test_integer_products_are_exact(dtype):
    rng = np.random.default_rng(0)

    def drawn(*shape):
        return rng.integers(0, 256, shape).astype(dtype)

    single("MatMulInteger", drawn(2, 5, 900), fixed(drawn(900, 4)), drawn(), fixed(drawn(4)))
    operands = drawn(1, 4, 5, 6), fixed(drawn(6, 2, 3, 3)), drawn(), fixed(drawn())
    single("ConvInteger", *operands, pads=[1, 2, 0, 1], group=2)


@pytest.mark.parametrize(
    ("shape", "taps", "attributes"),
    [
        ((8, 1200), [3], {"dilations": [512], "pads": [512, 512]}),
        ((2, 3, 300), [2, 1, 3], {"dilations": [1, 1, 256], "pads": [0, 0, 256] * 2}),
        (
            (2, 302, 2),
            [1, 2, 1],
            {"dilations": [1, 300, 1], "strides": [1, 2, 1], "pads": [0, 3, 0] * 2},
        ),
    ],
)
def test_dilations_beyond_those_of_conv3d(shape, taps, attributes):
    x = random(1, 8, *shape[-len(taps) :])
    graph = single("Conv", x, fixed(random(8, 8, *taps)), fixed(random(8)), **attributes)
    assert irc.parse(str(graph)) == graph
    matching_program(graph)


def test_col2im_with_rows_that_no_block_reaches():
    geometry = {"strides": [2, 3], "pads": [1, 0, 1, 0], "dilations": [1, 2]}
    single("Col2Im", random(2, 18, 6), fixed([6, 8]), fixed([3, 2]), **geometry)
