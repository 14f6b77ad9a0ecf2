import pytest

from irc.npu.axes import Axis, PickedAxis
from irc.npu.tiler import tilings
from irc.npu.tiling import ConvLayer
from irc.tensor import DType

ONE = Axis(1, 1)


def layer(depth=ONE, height=ONE, width=ONE):
    return ConvLayer(DType.FLOAT16, DType.FLOAT16, 1, 32, 32, 1, depth, height, width)


def doubling(size):
    return Axis(size, 2 * size, kernel=2, before=1, upsampling=2)


HALVINGS = [Axis(8, 4, stride=2), PickedAxis(8, 4, picks=(0, 2, 4, 6))]


@pytest.mark.parametrize(
    "axes", [axes for half in HALVINGS for axes in ((half, doubling(8)), (doubling(8), half))]
)
def test_a_deconvolution_never_strides(axes):
    found = tilings(layer(ONE, *axes))
    assert found
    for tiling in found:
        strides = {run.window.stride for s in tiling.rows + tiling.columns for run in s.runs}
        assert strides == {1} or not tiling.deconvolves
