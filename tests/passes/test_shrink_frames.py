"""A frame that the graph shrinks is not converted at full size first."""

import numpy as np
import pytest

import irc
from irc.data.arrays import random_inputs
from irc.npu.cost import packing_us
from tests.compiling import matching_program, relative_error, run

SHRINKS = {
    "linear": 'Resize(d, sizes=[13, 20], mode="linear")',
    "whole factor": 'Resize(d, sizes=[16, 22], mode="linear")',
    "antialias": 'Resize(d, sizes=[13, 20], mode="cubic", antialias=true)',
    "one axis grows": 'Resize(d, sizes=[50, 9], mode="linear", coordinate_mode="align_corners")',
    "nearest": "Resize(d, sizes=[13, 20])",
    "crop": "Slice(d, starts=[5, -3], ends=[20, 2], axes=[-2, 3], steps=[1, -2])",
}
LAYER = """w = Const(seed=1) : float32[8, 3, 3, 3] NCHW
  y = Conv2D(s, w, strides=[1, 1, 1, 1], pads=[1], data_format="NCHW")
  return y"""
FRAME = 48 * 66 * 3


def largest_float_map(program):
    maps = (x.type for x in program.layers if x.type.dtype.is_float and 3 in x.type.shape)
    return max(type.size for type in maps)


def converting(shrink, factors="[3, 1, 1]"):
    return f"""graph g(x: uint8[1, 48, 66, 3]) {{
      f = Cast(x, dtype=float32)
      t = Transpose(f, perm=[0, 3, 1, 2], format="NCHW")
      k = Const(seed=2) : float32{factors}
      m = Mul(t, k)
      c = Const(value=30.0)
      d = Sub(m, c)
      s = {shrink}
      {LAYER}
    }}"""


@pytest.mark.parametrize("name", SHRINKS)
def test_a_graph_that_converts_its_own_pixels(name):
    assert largest_float_map(matching_program(converting(SHRINKS[name]))) < FRAME / 2


@pytest.mark.parametrize("name", ["linear", "whole factor", "crop"])
def test_only_the_small_part_of_a_float_frame_is_packed(name):
    source = f"graph g(d: float32[1, 3, 480, 660] NCHW) {{ s = {SHRINKS[name]}\n{LAYER} }}"
    summary = matching_program(source).summary()
    whole_frame = 3 * 480 * 660 * 4
    assert summary["packed_input_bytes"] < whole_frame / 10
    assert summary["estimated_host_us"] < packing_us(whole_frame)


def test_a_factor_for_each_pixel_keeps_its_place():
    assert largest_float_map(matching_program(converting(SHRINKS["linear"], "[48, 66]"))) == FRAME


@pytest.mark.parametrize("order", ["RGB", "BGR"])
@pytest.mark.parametrize("name", SHRINKS)
def test_an_image_input(name, order, tmp_path):
    graph = irc.parse(f"graph g(d: float32[1, 3, 48, 66] NCHW) {{ s = {SHRINKS[name]}\n{LAYER} }}")
    mean, std = np.float32([120, 110, 100]), np.float32([60, 50, 40])
    pixels = random_inputs({"d": irc.TensorType(irc.tensor.DType.UINT8, (1, 48, 66, 3))})["d"]
    image = irc.ImageInput(mean, std, order=order)
    given = {"d": pixels[..., ::-1] if order == "BGR" else pixels}
    program, outputs = run(graph, given, images={"d": image})
    expected = irc.evaluate(graph, {"d": ((pixels - mean) / std).transpose(0, 3, 1, 2)})
    assert relative_error(outputs["y"], expected["y"]) < 2e-3
    assert largest_float_map(program) < FRAME / 2
    program.save(tmp_path / "a.npu")
    with irc.Session(irc.Program.load(tmp_path / "a.npu")) as session:
        np.testing.assert_array_equal(session.run(given)["y"], outputs["y"])
