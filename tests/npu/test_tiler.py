import numpy as np
import pytest

from irc.data.limits import MAX_TASKS
from irc.npu.axes import Axis
from irc.npu.tiler import least_tasks, tilings
from irc.npu.tiling import ConvLayer
from irc.tensor import DType

ONE = Axis(1, 1)


def layer(depth=ONE, height=ONE, width=ONE):
    return ConvLayer(DType.FLOAT16, DType.FLOAT16, 1, 32, 32, 1, depth, height, width)


def doubling(size):
    return Axis(size, 2 * size, kernel=2, before=1, upsampling=2)


HALVING = Axis(8, 4, stride=2)


@pytest.mark.parametrize("axes", [(HALVING, doubling(8)), (doubling(8), HALVING)])
def test_a_deconvolution_never_strides(axes):
    found = tilings(layer(ONE, *axes))
    assert found
    for tiling in found:
        strides = {run.window.stride for s in tiling.rows + tiling.columns for run in s.runs}
        assert strides == {1} or not tiling.deconvolves


def random_axis(rng):
    size, kernel, before = rng.integers([1, 1, 0], [12, 6, 20]).tolist()
    dilation, step = rng.choice([1, 1, 2, 40]).item(), rng.choice([1, 2, 3, 9]).item()
    stride, upsampling = (1, step) if rng.random() < 0.3 else (step, 1)
    outputs = int(rng.integers(1, 12))
    return Axis(
        size, outputs, kernel, stride, dilation, before % (kernel * dilation + 1), upsampling
    )


@pytest.mark.parametrize("seed", range(100))
def test_no_tiling_has_fewer_than_the_least_tasks(seed):
    rng = np.random.default_rng(seed)
    drawn = layer(*(random_axis(rng) for _ in range(3)))
    assert bool(tilings(drawn)) == (drawn.width.upsampling == 1 or drawn.width.can_deconvolve)
    assert all(least_tasks(drawn) <= tiling.tasks for tiling in tilings(drawn))


def test_each_tap_of_a_depth_dilation_counts_as_a_task():
    adjacent, dilated = (Axis(5000, 1002, kernel=2000, dilation=step) for step in (1, 2))
    assert least_tasks(layer(dilated)) == 1002 * 2000 > MAX_TASKS > least_tasks(layer(adjacent))
