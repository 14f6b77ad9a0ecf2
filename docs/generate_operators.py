"""Writes operators.md from the operators' declarations: `python -m docs.generate_operators`."""

from collections import defaultdict
from pathlib import Path

from irc.frontend.text.operator_help import operator_help
from irc.ops import npu
from irc.ops.base import OPERATORS, Op

PAGE = Path(__file__).parent / "reference/operators.md"

INTRODUCTION = """\
# Operators

<!-- Generated from irc/ops/ by `python -m docs.generate_operators`. -->

Each operator has the same name, inputs and attributes in [the language](language.md) and in
Python (`irc.ops.Conv3D`). An input marked `?` is optional, and `...` stands for any number. A
broken rule is reported under its name, as in `error[x-rank]`. Arithmetic on integers wraps around.
"""

CONV3D = """\
Conv3D mirrors the Conv3D operator of Huawei's CANN. Its attributes and rules follow that operator's
documentation and, where that is silent, the source and tests in
[hicann/ops-nn](https://github.com/hicann/ops-nn) (`conv/conv3d`), which deserve the credit for it.
irc's own target is the RK3588; it does not run on these products, for which CANN documents:

| Product | CANN's Conv3D |
|---|---|
| Ascend 950PR, Ascend 950DT | supported |
| Atlas A3, Atlas A2, Atlas 200I/500 A2 inference | not supported |
| Atlas inference series, Atlas training series | not supported |

| x and filter | bias | y | NCDHW, filter NCDHW | NDHWC, filter DHWCN |
|---|---|---|---|---|
| float16 | float16 | float16 | yes | yes |
| bfloat16 | bfloat16 | bfloat16 | yes | yes |
| float32 | float32 | float32 | yes | yes |
| hifloat8 | float32 | hifloat8 | yes | no |
| int8 | int32 | int32 | yes | yes |

Each output axis is `(in + before + after - span) / stride + 1`, truncated, where `span` is
`dilation * (taps - 1) + 1`. `"SAME"` pads to `ceil(in / stride)` outputs and puts an odd pad last.
"""

LOWERED = (npu.DepthWindow, npu.Conv2D, npu.StackFrames, npu.Unfold)

LOWERED_INTRODUCTION = """\
# Operators that passes create

The dump after `decompose-conv3d` shows a Conv3D as the first three operators below. `npu.Unfold`
comes before them if the layer has few input channels. These operators can be parsed and evaluated
like any other, but they may change between releases.
"""


def page() -> str:
    names = defaultdict(list)
    for name, operator in OPERATORS.items():
        if name not in ("Data", "Const") and not name.startswith("npu."):
            names[operator].append(name)
    operators = sorted(names, key=lambda op: (op.name != "Conv3D", op.name.lower()))
    links = [f"[{op.name}](#{op.name.lower().replace('.', '')})" for op in (*operators, *LOWERED)]
    index = " · ".join([*links, "[Const](language.md#constants)\n"])
    public = [section(operator, names[operator]) for operator in operators]
    lowered = [section(operator, []) for operator in LOWERED]
    return "\n".join([INTRODUCTION, index, *public, LOWERED_INTRODUCTION, *lowered])


def section(operator: type[Op], names: list[str]) -> str:
    notes = CONV3D.rstrip() if operator.name == "Conv3D" else ""
    return f"## {operator.name}\n\n{operator_help(operator, names, notes)}\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
