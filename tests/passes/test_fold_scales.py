import pytest

from irc.ops.traits import is_move
from irc.passes.manager import passes_of, select
from irc.passes.pipeline import PIPELINE
from irc.passes.simplify.fold_scales import fold_scales
from tests.passes.rewritten import rewritten, work

# The types of x and the weights, the layer, and the shape of a value for each of its 6 channels.
LAYERS = [
    (
        "[1, 4, 5, 6] NCHW",
        "[6, 2, 2, 1] NCHW",
        'Conv2D(x, w, b, strides=[1, 1, 1, 1], pads=[1], data_format="NCHW")',
        "[6, 1, 1]",
    ),
    (
        "[1, 2, 6, 6, 4] NDHWC",
        "[1, 2, 1, 4, 6] DHWCN",
        "Conv3D(x, w, strides=[1, 1, 1, 1, 1], pads=[0])",
        "[6]",
    ),
    (
        "[1, 4, 3, 3] NCHW",
        "[4, 3, 2, 2]",
        "Conv2DTranspose(x, w, b, strides=[2], groups=2)",
        "[1, 6, 1, 1]",
    ),
    ("[1, 3, 3, 4] NHWC", "[2, 1, 3, 4] HWCN", "Conv2DTranspose(x, w, groups=2)", "[6]"),
    ("[6, 6]", "[6, 6]", "MatMul(x, w, b)", "[6]"),
    ("[6, 6]", "[6, 6]", "MatMul(x, w, transpose_x2=true)", "[1, 6]"),
]


def folded(text):
    """The operators that fold-scales leaves, apart from moves."""
    graph = rewritten(text, *passes_of(select(["fold-scales"], PIPELINE)))
    return [node.op.name for node in graph.computed_nodes() if not is_move(node.op)]


def after_layer(layer, statements, outputs="y"):
    x, w, call, per_channel = layer
    return f"""graph g(x: float32{x}) {{
      w = Const(seed=1) : float32{w}
      b = Const(seed=2) : float32[6]
      v = Const(value=[0.5, 1, 2, 3, 4, 5]) : float32[6]
      k = Reshape(v, shape={per_channel})
      zero = Const(value=0) : float32[]
      vast = Const(value=1e6) : float32[]
      column = Const(seed=3) : float32[6, 1]
      c = {call}
      {statements}
      return {outputs}
    }}"""


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    "statements",
    [
        "y = BatchNorm(c, v, b, b, v)",
        "d = Mul(k, c) e = Sub(d, k) f = Div(e, k) g = Sub(k, f) y = Add(g, k)",
    ],
)
def test_folding(layer, statements):
    assert folded(after_layer(layer, statements)) in (["npu.Conv2D"], ["npu.Conv3D"])


@pytest.mark.parametrize("norm", ["InstanceNorm(x)", "GroupNorm(x, v, b, groups=2)"])
def test_a_norm_takes_scales_as_a_convolution_does(norm):
    layer = "[1, 6, 5, 4] NCHW", "[1]", norm, "[6, 1, 1]"
    statements = "d = BatchNorm(c, v, b, b, v) e = Sub(k, d) y = Div(e, k)"
    assert folded(after_layer(layer, statements)) == [norm.split("(")[0]]


@pytest.mark.parametrize(
    ("statements", "outputs", "left"),
    [
        ("y = BatchNorm(c, v, b, b, v)", "y, c", ["npu.Conv2D", "Mul", "Add"]),
        ("y = Div(k, c)", "y", ["npu.Conv2D", "Div"]),
        ("y = Div(c, zero)", "y", ["npu.Conv2D", "Div"]),
        ("y = Mul(c, column)", "y", ["npu.Conv2D", "Mul"]),
        ("y = Mul(c, vast)", "y", ["npu.Conv2D", "Mul"]),
        ("y = Div(c, vast)", "y", ["npu.Conv2D", "Div"]),
    ],
)
def test_what_stays(statements, outputs, left):
    assert folded(after_layer(LAYERS[4], statements, outputs)) == left


@pytest.mark.parametrize(("mask", "left"), [("4, 6, 6", ["Add"]), ("3, 1, 1, 6", ["Add", "Add"])])
def test_a_bias_and_a_mask_are_added_together_unless_their_sum_is_larger(mask, left):
    text = f"""graph g(x: float32[3, 4, 6, 6]) {{
        bias = Const(seed=1) : float32[6, 6]  mask = Const(seed=2) : float32[{mask}]
        biased = Add(x, bias)  y = Add(mask, biased)  return y }}"""
    assert work(rewritten(text, fold_scales)) == left
