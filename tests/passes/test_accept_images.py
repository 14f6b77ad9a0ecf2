import numpy as np
import pytest

import irc
from irc.compiler import options_of, pass_context
from irc.passes.resolve.accept_images import accept_images
from tests.commands import command, model

MEAN, STD = (124, 116, 104), (58, 57, 55)
CONV2D = """f = Reshape(m, shape={shape}, format="NCHW")
    w = Const(seed=1) : float32[4, {shape[1]}, 1, 1] NCHW
    y = Conv2D(f, w, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW")"""
CONV3D = """w = Const(seed=1) : float32[4, 3, 1, 1, 1] NCDHW
    y = Conv3D(m, w, strides=[1, 1, 1, 1, 1], pads=[0], data_format="NCDHW")"""
FRAMES_FIRST = 'm = Transpose(x, perm=[0, 2, 1, 3, 4], format="NCDHW") ' + CONV3D
APART = "".join(f"i{c} = Const(value={c}) : int32[] c{c} = Gather(x, i{c}, axis=3) " for c in "012")
APART += "".join(f"u{c} = Unsqueeze(c{c}, axes=[1]) " for c in "012")


def conv2d(moves, *shape):
    return f"{moves} {CONV2D.format(shape=list(shape))}"


def graph_of(shape, body):
    return irc.parse(f"graph g(x: float32{list(shape)}) {{ {body} return y }}")


def pixels_and_input(shape, axis, mean=MEAN, std=STD):
    pixels = np.moveaxis(np.random.default_rng(0).integers(0, 256, shape, np.uint8), axis, -1)
    return pixels, np.moveaxis((pixels - np.float32(mean)) / np.float32(std), -1, axis)


def check_axis(shape, body, axis, image):
    graph = irc.compiler.bound(graph_of(shape, body), options_of({}))
    pixels, x = pixels_and_input(shape, axis, image.mean, image.std)
    taken = accept_images.run(graph, pass_context(options_of({"images": {"x": image}})))
    expected = irc.evaluate(graph, {"x": x})["y"]
    np.testing.assert_allclose(irc.evaluate(taken, {"x": pixels})["y"], expected, atol=1e-5)


CLEAR = {
    "channels first": ((1, 3, 3, 3), conv2d("m = Relu(x)", 1, 3, 3, 3), 1),
    "channels last": (
        (1, 3, 3, 3),
        conv2d("n = Neg(x) m = Transpose(n, perm=[0, 3, 1, 2])", 1, 3, 3, 3),
        3,
    ),
    "three frames first": ((1, 3, 3, 4, 5), FRAMES_FIRST, 2),
    "frames in the batch": ((2, 3, 3, 4, 5), conv2d("m = Identity(x)", 6, 3, 4, 5), 2),
    "no batch": ((3, 3, 5), conv2d("m = Identity(x)", 1, 3, 3, 5), 0),
    "two frames joined": (
        (1, 3, 3, 4, 5),
        conv2d(
            "a = Slice(x, starts=[0], ends=[1], axes=[1])"
            "b = Slice(x, starts=[2], ends=[3], axes=[1]) m = Concat(a, b, axis=2)",
            *(1, 6, 4, 5),
        ),
        2,
    ),
    "patches": (
        (1, 3, 6, 3),
        conv2d(
            "p = Reshape(x, shape=[1, 3, 2, 3, 3]) m = Transpose(p, perm=[0, 3, 4, 1, 2])",
            *(1, 9, 3, 2),
        ),
        3,
    ),
    "colours apart": (
        (1, 3, 3, 3),
        conv2d(APART + "m = Concat(u2, u1, u0, axis=1)", 1, 3, 3, 3),
        3,
    ),
    "made grey": ((1, 3, 3, 3), conv2d("m = ReduceMean(x, axes=[3])", 1, 1, 3, 3), 3),
    "frames stacked as channels": ((1, 2, 3, 4, 5), conv2d("m = Identity(x)", 1, 6, 4, 5), 2),
    "no layer, and one axis of three": ((1, 4, 5, 3), "y = Relu(x)", 3),
}


@pytest.mark.parametrize("case", CLEAR)
def test_the_channels_are_those_of_the_first_layer(case):
    check_axis(*CLEAR[case], irc.ImageInput(MEAN, STD))


@pytest.mark.parametrize(("shape", "axis"), [((1, 4, 5, 1), 3), ((1, 1, 4, 5), 1)])
def test_a_grey_image_is_found_through_a_reshape(shape, axis):
    check_axis(shape, conv2d("m = Identity(x)", 1, 1, 4, 5), axis, irc.ImageInput(128, 64))


UNCLEAR = {
    "no layer": ((1, 3, 3, 4, 5), "y = Relu(x)"),
    "three frames stacked as channels": ((1, 3, 3, 4, 5), conv2d("m = Identity(x)", 1, 9, 4, 5)),
    "layers that disagree": (
        (1, 3, 3, 3),
        "t = Transpose(x, perm=[0, 2, 1, 3]) a = InstanceNorm(x) b = InstanceNorm(t) y = Add(a, b)",
    ),
}


@pytest.mark.parametrize("case", UNCLEAR)
def test_an_unclear_axis_is_refused_until_it_is_given(case):
    with pytest.raises(irc.IrcError, match=r"image-channel-axis") as refusal:
        irc.compile(graph_of(*UNCLEAR[case]), images={"x": irc.ImageInput(MEAN, STD)})
    assert "axis 1 or 2; give --channel-axis x=AXIS" in str(refusal.value)
    for axis in (1, 2, -len(UNCLEAR[case][0]) + 2):
        check_axis(*UNCLEAR[case], axis, irc.ImageInput(MEAN, STD, channel_axis=axis))


@pytest.mark.parametrize(
    ("axis", "rule"), [(4, "image-input"), (-5, "image-input"), ("1", "option-value")]
)
def test_an_axis_that_the_input_lacks_is_refused(axis, rule):
    with pytest.raises(irc.IrcError, match=rule):
        image = irc.ImageInput(channel_axis=axis)
        irc.compile(graph_of((1, 3, 4, 5), "y = Relu(x)"), images={"x": image})


@pytest.mark.parametrize("declared", [(1, -1, 3, -1, -1), (-1,) * 5])
@pytest.mark.parametrize("frames", [2, 3])
def test_unknown_dims_are_taken_from_the_pixels(declared, frames):
    graph = graph_of(declared, FRAMES_FIRST)
    pixels, x = pixels_and_input((1, frames, 3, 4, 5), 2)
    with irc.jit(graph, images={"x": irc.ImageInput(MEAN, STD)}) as run:
        y = run({"x": pixels})["y"]
    np.testing.assert_allclose(y, irc.evaluate(graph, {"x": x})["y"], atol=1e-2)


def test_the_flag_names_the_axis(tmp_path):
    source = model(tmp_path, str(graph_of(*UNCLEAR["no layer"])))
    flags = ["--image", "x=1,2,3/4", "--channel-axis", "x=2"]
    command("compile", source, "-o", tmp_path / "m.npu", *flags)
    command("run", tmp_path / "m.npu", "--source", source, *flags)
    assert irc.Program.load(tmp_path / "m.npu").inputs["x"].shape == (1, 3, 4, 5, 3)


def test_bgr_pixels_give_the_same_result_in_the_same_steps():
    graph = graph_of((1, 3, 8, 10), conv2d("m = Identity(x)", 1, 3, 8, 10))
    pixels, x = pixels_and_input((1, 3, 8, 10), 1)
    rgb, bgr = (
        irc.compile(graph, images={"x": irc.ImageInput(MEAN, STD, order=order)})
        for order in ("RGB", "BGR")
    )
    got = irc.Session(bgr).run({"x": pixels[..., ::-1]})["y"]
    np.testing.assert_allclose(got, irc.evaluate(graph, {"x": x})["y"], atol=0.01)
    assert list(map(type, bgr.steps)) == list(map(type, rgb.steps))
    assert bgr.summary()["estimated_us"] == rgb.summary()["estimated_us"]


def test_bgr_needs_three_colours():
    graph = graph_of((1, 4, 8, 10), conv2d("m = Identity(x)", 1, 4, 8, 10))
    with pytest.raises(irc.IrcError, match="x has 4 channels"):
        irc.compile(graph, images={"x": irc.ImageInput(order="BGR")})
    with pytest.raises(irc.IrcError, match="RGB or BGR, not 'GBR'"):
        irc.ImageInput(order="GBR")
