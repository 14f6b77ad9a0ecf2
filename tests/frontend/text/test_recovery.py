"""One run reports every syntax error, and none that only follows from another."""

import random

import pytest

import irc
from irc.data.limits import MAX_SYNTAX_ERRORS
from tests.refusals import refusal

# Each is one mistake in a statement that defines the name put for @.
MISTAKES = [
    "@ = Relu(x",
    "@ = Relu x)",
    "@ Relu(x)",
    "@ = (x)",
    "@ == Relu(x)",
    "3 = Relu(x)",
    "@ = Relu(x))",
    "@ = Relu(x);",
    "@ = Relu(x) $",
    "@ = Add(x x)",
    "@ = Add(x,, x)",
    "@ = Relu(Relu(x))",
    "@ = Relu\uff08x)",
    "@.b = Relu(x)",
    '@ = Cast(x, dtype="int8)',
    "@ = Cast(x, dtype=)",
    "@ = Reshape(x, shape=[1, 2)",
    "@ = Reshape(x, shape=(1, 2))",
    "@ = Const(value=1e999)",
    "@ = Relu(x) : float16(2)",
    "@ = Relu(x) : [2]",
    "@ = Pad(x,,\n    pads=[1, 1],\n    mode=edge,\n  ) : float16[4]",
    "@ = Pad(x\n    pads=[1, 1]\n  )",
]
SOUND = [
    "@ = Relu(x)",
    "@ = Relu(x) : float16[2] ND // z = Relu(",
    "@ = Pad(\n    x,\n    pads=[1, 1],\n  )\n  : float16[4]",
    "@, @_b = Both(x)",
]


def lines_of_errors(text):
    found = refusal(irc.parse, text)
    assert {d.rule for d in found} == {"syntax"}
    return [d.line for d in found]


@pytest.mark.parametrize("indent", ["", "  "])
def test_each_broken_statement_is_one_error(indent):
    rng = random.Random(0)
    for _ in range(150):
        chosen = [rng.choice(rng.choice([MISTAKES, SOUND])) for _ in range(5)] + [MISTAKES[0]]
        rng.shuffle(chosen)
        text, spans = "graph g(x: float16[2]) {\n", []
        for index, statement in enumerate(chosen):
            first = text.count("\n") + 1
            text += indent + statement.replace("@", f"v{index}") + "\n"
            if statement in MISTAKES:  # what is left open shows only on the next line
                spans.append(range(first, text.count("\n") + 2))
        lines = lines_of_errors(text + "return x\n}")
        assert len(lines) == len(spans), text
        assert all(line in span for line, span in zip(lines, spans, strict=True)), text


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("graph g(x float16[2]) {\na = Relu(x;\nreturn a b\n}", [1, 2, 3]),
        (
            "graph g(\n  x: int8[2]\n  w: int8[2],\n  v: int8[2],\n) {\na = Relu(,)\nreturn a }",
            [3, 6],
        ),
        ("graph g(x: int8[2])\na = Relu(x)\nb = Relu(,)\nreturn a }", [2, 3]),
        ("op A(x) {\ny = Relu(x)\n}\ngraph g(x: int8[2]) {\ny = A(x x)\nreturn y\n", [3, 5, 6]),
        ("op A(x) {\nreturn x\n\ngraph g(x: int8[2]) {\ny = A(x x)\nreturn y }", [4, 5]),
        ("op A(x, k=) { return x }\ngrpah g(x: int8[2]) {\ny = A(x x)\nreturn y }", [1, 2, 3]),
        ("graph g(x: int8[2]) { a = Relu(x b = Relu(a a) c = Relu(b); return c }", [1, 1, 1]),
        ("graph g(x: int8[2]) {\n= Relu(x)\n= Relu(x)\nreturn x }", [2, 3]),
        ("A title\ngraph g(x: int8[2]) {\ny = Relu(x]\nreturn y }", [1, 3]),
    ],
)
def test_mistakes_around_statements(text, lines):
    assert lines_of_errors(text) == lines


def test_the_search_stops_at_its_limit_and_says_so():
    found = refusal(irc.parse, "graph g() {\n" + "y = Relu(x);\n" * 3 * MAX_SYNTAX_ERRORS)
    assert len(found) == MAX_SYNTAX_ERRORS
    assert "stops here" in found[-1].message
