"""Random chains of moves between two convolutions, against onnxruntime."""

import math
import random

import numpy as np
import pytest
from onnx import helper

from benchmarks.reference_model import SWEEP_BYTES_PER_US, modelled_us
from irc.frontend.onnx import from_model
from tests.compiling import run
from tests.frontend.onnx.models import model_of, onnxruntime_results
from tests.tiers import seeds


class Chain:
    """An ONNX graph of small whole numbers, which float16 and int8 steps hold exactly."""

    def __init__(self, shape, seed=0):
        self.rng, self.nodes, self.constants = random.Random(seed), [], {}
        self.input = np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)
        self.value, self.shape = "x", list(shape)

    def node(self, op, *operands, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in operands]
        self.nodes.append(helper.make_node(op, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, values):
        self.constants[name := f"c{len(self.constants)}"] = np.array(values)
        return name

    def apply(self, op, shape, *operands, **attributes):
        self.value, self.shape = self.node(op, self.value, *operands, **attributes), list(shape)
        return self

    def convolve(self, kernels):
        """With two taps along the last axis, so that its layout is fixed."""
        taps = [1] * (len(self.shape) - 3) + [2]
        rng = np.random.default_rng(len(self.nodes))
        weights = np.zeros((kernels, self.shape[1] * 2), np.float32)
        for kernel, channels in enumerate(
            np.resize(rng.permutation(weights.shape[1]), (kernels, 8))
        ):
            weights[kernel, channels] = rng.choice([-1, 1], 8)
        pads = [0] * (2 * len(taps) - 1) + [1]
        shape = [self.shape[0], kernels, *self.shape[2:]]
        return self.apply("Conv", shape, weights.reshape(kernels, -1, *taps), pads=pads)

    def with_dim(self, axis, size):
        return [size if other == axis else dim for other, dim in enumerate(self.shape)]

    def sliced(self, axis, start, end, step=1):
        return self.node("Slice", self.value, [start], [end], [axis], [step])

    def transpose(self, *perm):
        perm = perm or self.rng.sample(range(len(self.shape)), len(self.shape))
        return self.apply("Transpose", [self.shape[axis] for axis in perm], perm=perm)

    def reshape(self, *shape, rank=None):
        size, shape = math.prod(self.shape), list(shape)
        while not shape or math.prod(shape) < size:
            rest = size // math.prod(shape)
            is_last = len(shape) + 1 == (rank or self.rng.randint(len(shape) + 1, 6))
            divisors = [n for n in range(1, min(rest, 64) + 1) if rest % n == 0]
            shape.append(rest if is_last else self.rng.choice(divisors))
        shape += [1] * ((rank or 0) - len(shape))
        return self.apply("Reshape", shape, shape)

    def slice(self, axis):
        dim, step = self.shape[axis], self.rng.choice([1, 1, 2, 3, -1])
        start = self.rng.randrange(dim // 2 + 1) if step > 0 else dim - 1
        end = self.rng.randint(max(start + 1, dim // 2), dim) if step > 0 else -dim - 1
        self.value = self.sliced(axis, start, end, step)
        self.shape[axis] = len(range(dim)[start:end:step])

    def roll(self, axis, by=None):
        by = by or self.rng.randrange(self.shape[axis])
        parts = self.sliced(axis, by, self.shape[axis]), self.sliced(axis, 0, by)
        self.value = self.node("Concat", *parts, axis=axis)
        return self

    def concat(self, axis):
        other = self.node("Neg", self.value)
        self.apply("Concat", self.with_dim(axis, 2 * self.shape[axis]), other, axis=axis)

    def pad(self, axis):
        mode = self.rng.choice(["constant", "edge", "reflect"])
        sizes = [self.rng.randrange(min(4, self.shape[axis])) for _ in range(2)]
        pads = [size * (other == axis) for size in sizes for other in range(len(self.shape))]
        self.apply("Pad", self.with_dim(axis, self.shape[axis] + sum(sizes)), pads, mode=mode)

    def gather(self, axis):
        picks = self.rng.choices(range(self.shape[axis]), k=self.rng.randint(1, 20))
        self.apply("Gather", self.with_dim(axis, len(picks)), picks, axis=axis)

    def tile(self, axis):
        counts = [self.rng.choice([2, 3, 6]) if a == axis else 1 for a in range(len(self.shape))]
        self.apply("Tile", self.with_dim(axis, self.shape[axis] * counts[axis]), counts)

    def scale(self, axis):
        dims = [dim if other == axis else 1 for other, dim in enumerate(self.shape)]
        self.apply(
            "Mul", self.shape, np.float32(self.rng.choices([-1, 1], k=dims[axis])).reshape(dims)
        )

    def program(self, **options):
        """Compiled, with onnxruntime's results and no host step."""
        inputs = {"x": self.input}
        model = model_of(self.nodes, inputs, self.constants, [self.value])
        expected = onnxruntime_results(model, inputs)[self.value]
        program, outputs = run(from_model(model), inputs, **options)
        np.testing.assert_array_equal(outputs[self.value], expected)
        assert program.summary()["host_steps"] == []
        return program


def random_chain(seed):
    rng = random.Random(seed)
    extent = [rng.randint(1, 9) for _ in range(rng.randint(1, 3))]
    chain = Chain([rng.choice([1, 1, 2]), 8, *extent], seed)
    chain.convolve(rng.choice([3, 8, 12, 16, 24, 32, 40]))
    along_an_axis = [chain.slice, chain.roll, chain.concat, chain.pad, chain.gather, chain.tile]
    for _ in range(rng.randint(1, 5)):
        step = rng.choice([chain.transpose, chain.reshape] * 3 + along_an_axis + [chain.scale])
        step(*[rng.randrange(len(chain.shape))] * (step not in (chain.transpose, chain.reshape)))
    if not 3 <= len(chain.shape) <= 5 or chain.shape[1] > 512:
        chain.reshape(rank=4)
    return chain.convolve(chain.shape[1] // 4 + 1)


@pytest.mark.parametrize("seed", seeds(240, quick=24))
def test_random_chains_stay_on_the_npu(seed):
    options = [{}, {"cores": 3}, {"target": "rocket"}][seed % 3]
    random_chain(seed).program(**options)


def moving_tasks(program):
    return sum("Conv" not in program.layers[task.layer].operator for task in program.tasks)


def test_heads_and_frames_are_views():
    chain = Chain([1, 8, 4, 6, 6]).convolve(64).transpose(0, 2, 1, 3, 4).reshape(8, 32, 36)
    assert moving_tasks(chain.convolve(32).program()) == 0


def test_a_partition_into_windows_costs_little_more_than_its_copy():
    chain = Chain([1, 8, 28, 28]).convolve(96).reshape(96, 4, 7, 4, 7).transpose(1, 3, 0, 2, 4)
    assert modelled_us(chain.reshape(16, 96, 7, 7).convolve(32).program()) <= 130


def test_a_roll_is_one_copy_for_each_part():
    chain = Chain([1, 8, 4, 14, 14]).convolve(32).roll(axis=4, by=3)
    assert moving_tasks(chain.convolve(32).program()) == 2


def test_windows_that_are_joined_and_rolled_keep_their_atoms():
    chain = Chain([16, 8, 7, 7]).convolve(32).reshape(4, 4, 32, 7, 7).transpose(0, 3, 1, 4, 2)
    chain.reshape(1, 28, 28, 32).roll(axis=1, by=3).roll(axis=2, by=3).transpose(0, 3, 1, 2)
    assert not any("lanes" in layer.route for layer in chain.convolve(32).program().layers)


def test_a_temporal_shift_copies_each_part_once():
    chain = Chain([8, 8, 14, 14]).convolve(64)
    zero = np.zeros((1, 8, 14, 14), np.float32)
    later, earlier = (
        chain.node("Slice", chain.value, [first, low], [first + 7, low + 8], [0, 1])
        for first, low in ((1, 0), (0, 8))
    )
    parts = chain.node("Concat", later, zero, axis=0), chain.node("Concat", zero, earlier, axis=0)
    chain.value = chain.node("Concat", *parts, chain.sliced(1, 16, 64), axis=1)
    assert moving_tasks(chain.convolve(64).program()) == 5


def test_a_channel_shuffle_spelled_with_gathers():
    chain = Chain([1, 8, 44, 44]).convolve(48).reshape(24, 2, 44 * 44).transpose(1, 0, 2)
    chain.reshape(2, 1, 24, 44, 44).apply("Gather", [1, 24, 44, 44], np.int64(1))
    assert moving_tasks(chain.convolve(24).program()) == 1


@pytest.mark.parametrize("perm", [(0, 1, 3, 2), (0, 3, 2, 1), (0, 2, 3, 1), (3, 1, 2, 0)])
def test_a_transpose_takes_time_by_its_bytes(perm):
    chain = Chain([1, 8, 128, 160]).convolve(32).transpose(*perm)
    one_pass_us = 2 * (32 * 128 * 160 * 2) / SWEEP_BYTES_PER_US
    assert modelled_us(chain.convolve(8).program()) <= 4.1 * one_pass_us  # the two layers included


@pytest.mark.parametrize("options", [{}, {"proven_only": True}, {"cores": 3}], ids=str)
def test_the_padding_is_written_for_pixels_that_are_copied_apart(options):
    """Nine channels become pixels as eight and one, and only the one fills the second surface."""
    chain = Chain([1, 8, 3, 21]).convolve(9).transpose(0, 2, 3, 1).reshape(1, 3, 1, 189)
    chain.convolve(8).program(**options)
