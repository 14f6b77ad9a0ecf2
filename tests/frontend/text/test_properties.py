"""Seeded properties: any edit gives a graph or an IrcError, and printing loses nothing."""

import contextlib
import random
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import irc
from irc.ops.base import OPERATORS
from irc.ops.registry import decode_op, encode_op
from irc.ops.sources import Const
from irc.tensor import DType, Format
from tests.tiers import slow

SAMPLE = Path(__file__).with_name("version1.ir")
SPLICES = [
    *"()[]{},:=.`'\"\\#-\n\0\u201c\uff0c\udcff",
    *("-1", "-2", "0", "1e400", "9" * 19, "9" * 5000, "nan", "[]", "[[]]", "none", "true"),
    *("return", "op", "graph", "Const", "Conv2D", "npu.", "hifloat8", "NCHW", "\\u{110000}"),
]


def mutated(text, rng):
    tokens = re.findall(r"\w+|\s+|.", text)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(tokens))
        alike = [t for t in tokens if t[:1].isalpha() == tokens[at][:1].isalpha()]
        choices = [[], [tokens[at]] * 2, [rng.choice(SPLICES)], [rng.choice(alike)]]
        tokens[at : at + 1] = rng.choice(choices)
    return "".join(tokens)


@pytest.mark.parametrize("rounds", [300, *slow(750)])
@pytest.mark.parametrize("sample", [SAMPLE, SAMPLE.with_stem("version2")], ids=["1", "2"])
def test_mutated_text_gives_a_graph_or_a_located_error(sample, rounds):
    text = re.sub(r"(//|#).*", "", sample.read_text(encoding="utf-8"))
    rng, accepted = random.Random(0), 0
    for _ in range(rounds):
        try:
            graph = irc.parse(mutated(text, rng), SAMPLE)
        except irc.IrcError as refusal:
            assert all(d.line and d.column for d in refusal.diagnostics)
            assert str(refusal).encode()
        else:
            assert irc.parse(str(graph)) == graph
            accepted += 1
    assert rounds // 20 < accepted < rounds // 2


ATTRIBUTE_VALUES = [
    *(-1, 0, 1, 2, 1 << 62, 0.1, -0.0, 1e-30, float("inf"), float("nan"), True, None),
    *(
        [],
        [0],
        [1],
        [-1],
        [1, 0],
        [2, 2],
        [1, 1, 1, 1],
        [1, 2, 2, 1],
        [1] * 5,
        [0.5, float("-inf")],
    ),
    *("", "SAME", "VALID", "NCHW", "NCDHW", "int8", "float16"),
]
INPUT_TYPES = [
    *(([2, 2], "ND"), ([2], "ND"), ([], "ND"), ([-2], "ND"), ([0, -1], "ND")),
    *(([2, 2, 2, 2], "NHWC"), ([2, 2, 2, 2], "NCHW"), ([-1, 2, 2, 2, 2], "NDHWC"), ([-2], "NDHWC")),
]


def random_attributes(operator, rng):
    attributes = {}
    for name, kind in operator.kinds().items():
        for value in rng.sample(ATTRIBUTE_VALUES, len(ATTRIBUTE_VALUES) * (rng.random() < 0.6)):
            with contextlib.suppress(ValueError):
                attributes[name] = kind.convert(value)
                break
    return attributes


@pytest.mark.parametrize(
    "name", [n for n in OPERATORS if n not in ("Data", "Const") and "." not in n]
)
def test_any_use_of_an_operator_is_refused_or_prints_and_parses_back(name, rounds=40):
    operator, rng = OPERATORS[name], random.Random(name)
    for _ in range(rounds):
        builder = irc.Builder()
        count = len(operator.signature.names) + 2 * bool(operator.signature.variadic)
        dtype, first = (
            rng.choice(["float16", "float16", "int8", "int64", "bool"]),
            rng.choice(INPUT_TYPES),
        )
        inputs = [
            builder.input(f"x{n}", dtype, *rng.choice([first, first, rng.choice(INPUT_TYPES)]))
            for n in range(rng.randint(len(operator.signature.required), count))
        ]
        with contextlib.suppress(irc.IrcError):
            op = operator(**random_attributes(operator, rng))
            assert decode_op(*encode_op(op)) == op
            graph = builder.build(builder.add(op, *inputs))
            try:
                assert irc.parse(str(graph)) == graph
            except irc.IrcError as refusal:
                pytest.fail(str(refusal))


@settings(max_examples=150)
@given(
    names=st.lists(
        st.text(min_size=1) | st.sampled_from(["return", "x", "a\\"]),
        min_size=3,
        max_size=3,
        unique=True,
    ),
    dtype=st.sampled_from(DType),
    shape=st.lists(st.integers(0, 9), max_size=3),
    seed=st.integers(0, 1 << 30),
)
def test_any_name_and_any_bits_print_and_parse_back(names, dtype, shape, seed):
    size = int(np.prod(shape)) * dtype.itemsize
    bits = np.random.default_rng(seed).integers(
        0, 2 if dtype is DType.BOOL else 256, size, np.uint8
    )
    builder = irc.Builder(names[0])
    const = Const.of(bits.view(dtype.numpy).reshape(shape), Format.ND, dtype)
    graph = builder.build(builder.add(const, name=names[1]), builder.input(names[2], dtype, shape))
    again = irc.parse(str(graph))
    assert again == graph
    assert str(again) == str(graph)
    assert again[names[1]].op.stored.tobytes() == bits.tobytes()
