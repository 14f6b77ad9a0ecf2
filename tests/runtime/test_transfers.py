"""Folded packs and unpacks give the bytes that their steps' references give one by one."""

import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import irc
from irc import ops
from irc.npu.layout import Layout
from irc.ops import npu
from irc.options import Place
from irc.program.folding import folded
from irc.program.steps import Address, Compute, Pack, Region, RegionKind, Unpack
from irc.runtime import blocks, casts, transfers
from irc.tensor import DType, Tensor, TensorType
from tests.runtime.programs import F16, F32, layer, program, refused

I8, U8 = DType.INT8, DType.UINT8


def random_operator(x, dice):
    def numbers(low, high, count):
        return tuple(dice.integers(low, high, count).tolist())

    spatial = x.rank - 2
    choices = [
        ops.Transpose(perm=dice.permutation(x.rank).tolist()),
        *[ops.Transpose(perm=[0, x.rank - 1, *range(1, x.rank - 1)])] * 2,
        ops.Reshape(shape=dice.permutation(x.shape).tolist()),
        ops.Slice(starts=[1], ends=[99], axes=[int(dice.integers(x.rank))], steps=numbers(1, 3, 1)),
        ops.Slice(starts=[-1], ends=[-99], axes=[int(dice.integers(x.rank))], steps=[-1]),
        ops.Tile(multiples=numbers(1, 3, x.rank)),
        ops.Cast(dtype=[F16, F32, DType.BFLOAT16][dice.integers(3)]),
        ops.Quantize(scale=[0.3], zero_point=numbers(-9, 9, 1)),
        ops.Quantize(scale=np.linspace(0.1, 1, x.shape[1]).tolist(), axis=1),
        ops.Dequantize(scale=[0.3], zero_point=[3]),
        npu.Recentre(),
        *[npu.Normalize(mean=numbers(0, 99, x.shape[-1]), std=[7], dtype=F32)] * 3,
        *[
            npu.Unfold(
                taps=numbers(1, 4, spatial),
                strides=numbers(1, 3, spatial),
                dilations=numbers(1, 3, spatial),
                pads=numbers(-1, 3, 2 * spatial),
                pad_value=-5 * (x.dtype is I8),
                interleaved=bool(dice.integers(2)),
                channel_pads=dice.normal(
                    size=x.shape[1] * dice.integers(2) * x.dtype.is_float
                ).tolist(),
            )
        ]
        * 3,
    ]
    usable = [op for op in choices if not op.violations([x]) and 0 < op.infer(x).size < 20_000]
    return usable[dice.integers(len(usable))]


def random_chain(dice):
    """A tensor, and steps from `v0` with the last one's result by their references."""
    dtype = [F32, F16, U8, I8, DType.INT32][dice.integers(5)]
    shape = (int(dice.integers(1, 3)), int(dice.choice([1, 3, 8, 20])))
    shape += tuple(dice.integers(2, 7, dice.integers(1, 4)).tolist())
    x = y = Tensor(TensorType(dtype, shape), dtype.narrow(dice.normal(0, 40, shape)))
    steps = []
    for n in range(dice.integers(1, 5)):
        op = random_operator(y.type, dice)
        steps.append(Compute(f"v{n + 1}", op, (f"v{n}",), (y.type,), 0))
        y = op.evaluate([y])
    return x, steps, y


def through_memory(x, y, steps, stored):
    made = program(
        {"x": x.type},
        {"y": y.type},
        steps,
        regions=(Region(RegionKind.EXCHANGE, stored.nbytes),),
        layers=(layer("edge", x.type, Place.EDGE),),
    )
    return folded(made)


@pytest.mark.parametrize("packs", [True, False])
def test_random_chains(packs, monkeypatch, tmp_path):
    monkeypatch.setattr(blocks, "BLOCK", 200)
    monkeypatch.setattr(transfers, "_LEAST_AREA", 8)
    monkeypatch.setattr(casts, "LEAST_FOR_OPENCV", 8)
    transfers._route.cache_clear()
    whole, parts = 0, set()
    for seed in range(400):
        x, chain, y = random_chain(np.random.default_rng(seed))
        at, stored = Address(0, 0), (y if packs else x).type
        layout = Layout(stored.dtype, stored.shape)
        if packs:
            chain[0] = replace(chain[0], inputs=("x",))
            steps = [*chain, Pack(chain[-1].value, layout, at, 0), Unpack("y", layout, at, 0)]
        else:
            chain[-1] = replace(chain[-1], value="y")
            steps = [Pack("x", layout, at, 0), Unpack("v0", layout, at, 0), *chain]
        through_memory(x, y, steps, layout).save(tmp_path / "a.npu")
        with irc.Session(irc.Program.load(tmp_path / "a.npu")) as session:
            assert_array_equal(session.run({"x": x.array})["y"], y.array, f"{seed}", strict=True)
            if packs:  # the padding too
                expected = np.empty(layout.nbytes, np.uint8)
                layout.pack(y.array, expected)
                assert session.convert("x", x.array).tobytes() == expected.tobytes(), seed
            whole += len(session.program.steps) == 2
            copy = session.program.steps[-2 if packs else 1].copy
            parts |= {part for part in ("border", "table", "affine") if getattr(copy, part, None)}
    assert whole > 200 and parts == {"border", "table", "affine"}


STEM = """graph g(x: float32[1, 3, 64, 64] NCHW) {
  w = Const(seed=1) : float32[16, 3, 3, 3] NCHW
  c = Conv2D(x, w, strides=[1, 1, 2, 2], pads=[1], data_format="NCHW")
  y = Transpose(c, perm=[0, 2, 3, 1])
  return y
}"""


@pytest.mark.parametrize("images", [{}, {"x": irc.ImageInput((1, 2, 3), (40, 50, 60))}])
def test_a_stem_is_one_pack_and_one_unpack(images):
    pack, _, unpack = irc.compile(irc.parse(STEM), images=images).steps
    assert (pack.value, pack.copy.dtype, unpack.value, unpack.copy.dtype) == ("x", F16, "y", F32)
    assert len(pack.copy.table) == (256 * 3 * 2 if images else 0)


def test_a_folded_transfer_is_charged_as_one_pass():
    graph = irc.parse("graph g(x: float32[1, 16, 50, 50]) { y = Relu(x) return y }")
    one_pass = irc.npu.cost.packing_us(4 * math.prod(graph.inputs["x"].shape))
    assert irc.compile(graph).summary()["estimated_host_us"] == 2 * one_pass


def test_a_folded_cast_names_the_value_that_overflows():
    with irc.Session(irc.compile(irc.parse(STEM))) as session:
        x = np.zeros((1, 3, 64, 64), np.float32)
        x[0, 2, 5, 7] = -65520
        with refused("float16-overflow", "x has the value -65520"):
            session.run({"x": x})


def test_a_value_with_another_reader_stays_a_step():
    x, half = TensorType(F32, (8,)), TensorType(F16, (8,))
    steps = [
        Compute("h", ops.Cast(dtype=F16), ("x",), (x,), 0),
        Pack("h", Layout(F16, (8,)), Address(0, 0), 0),
    ]
    made = program({"x": x}, {"h": half}, steps, layers=(layer("h", half, Place.EDGE),))
    assert folded(made).steps == made.steps
