"""Whatever is done to a file, loading and running it ends in an `IrcError` or in outputs."""

import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import irc
from irc.data.arrays import random_inputs
from tests.program.files import opened, rewrite
from tests.runtime.programs import affine, every_step
from tests.tiers import slow

NUMBERS = [0, 1, 2, 3, 7, 16, 4096, -1, 1 << 20, 1 << 31, (1 << 32) - 1, 1 << 40, 1 << 62, 1 << 70]
OTHERS = [None, True, 0.5, [], {}, [[]], "", "x", "int8", "bool", "float64", "hifloat8", "NCHW"]
OTHERS += ["constants", "pack", "unpack", "rocket", "Const", "Data", "Relu", "Identity"]


def host_operators():
    return irc.compile(
        irc.parse("""graph g(x: int32[1, 2, 4, 4] NCHW) {
            p = Pad(x, pads=[0, 0, 0, 0, 1, 1, 1, 1], value=2)
            t = Tile(p, multiples=[1, 1, 2, 1])
            m = MaxPool(t, ksize=[1, 1, 3, 3], strides=[1, 1, 2, 2], pads=[1])
            h = Cast(m, dtype="float16")
            w = Const(seed=1) : float16[2, 2, 1, 1] NCHW
            y = Conv2D(h, w, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW")
            return y
        }""")
    )


def pixels():
    graph = irc.parse("""graph g(x: float32[1, 3, 32, 32] NCHW) {
        w = Const(seed=1) : float32[4, 3, 3, 3] NCHW
        y = Conv2D(x, w, strides=[1, 1, 2, 2], pads=[1], data_format="NCHW")
        return y
    }""")
    return irc.compile(graph, images={"x": irc.ImageInput((1, 2, 3), (40, 50, 60))})


def places(node):
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


def cut(path, dice):
    data = path.read_bytes()
    path.write_bytes(data[: dice.randrange(len(data))])


def flip(path, dice):
    data = bytearray(path.read_bytes())
    data[dice.randrange(dice.choice([600, len(data)]))] ^= 1 << dice.randrange(8)
    path.write_bytes(data)


def edit_manifest(path, dice):
    manifest, arrays = opened(path)
    for _ in range(dice.choice([1, 1, 2])):
        parent, key = dice.choice(list(places(manifest)))
        old, roll = parent[key], dice.random()
        if roll < 0.1:
            del parent[key]
        elif roll < 0.2 and isinstance(parent, list):
            parent.insert(dice.randrange(len(parent)), old)
        elif roll < 0.9 and isinstance(old, int):
            parent[key] = dice.choice([*NUMBERS, old + 1, old - 1, old * 2, old + 16])
        else:
            parent[key] = dice.choice([*OTHERS, *NUMBERS[:3]]) if roll < 0.95 else [old]
            break
    rewrite(path, manifest, arrays)


def edit_array(path, dice):
    manifest, arrays = opened(path)
    name = dice.choice(["templates"] * 6 + [name for name in sorted(arrays) if arrays[name].size])
    if dice.random() < 0.1:
        arrays[name] = arrays[name][1:] if dice.random() < 0.5 else arrays[name].astype(np.uint8)
    else:
        data = arrays[name].reshape(-1).view(np.uint8)
        data[dice.randrange(len(data))] ^= dice.choice([1 << dice.randrange(8), 0xFF])
    rewrite(path, manifest, arrays)


def outcomes(program, mutate, seeds, path):
    program.save(path)
    original, found = path.read_bytes(), Counter()
    tracemalloc.start()
    try:
        for seed in seeds:
            path.write_bytes(original)
            mutate(path, random.Random(seed))
            try:
                loaded = irc.Program.load(path)
                with irc.Session(loaded) as session:
                    outputs = session.run(random_inputs(program.inputs))
                assert outputs.keys() == loaded.outputs.keys()
                found["ran"] += 1
            except irc.IrcError as refusal:
                found[refusal.diagnostics[0].rule] += 1
            assert tracemalloc.get_traced_memory()[1] < 200 << 20, f"seed {seed}"
    finally:
        tracemalloc.stop()
    return found


@pytest.mark.parametrize("mutate", [cut, flip])
def test_damage_is_always_noticed(mutate, tmp_path):
    assert "ran" not in outcomes(every_step(), mutate, range(150), tmp_path / "a.npu")


@pytest.mark.parametrize("count", [50, *slow(1000)])
@pytest.mark.parametrize("make", [affine, every_step, host_operators, pixels])
@pytest.mark.parametrize("mutate", [edit_manifest, edit_array])
def test_edits_with_a_mended_checksum(mutate, make, count, tmp_path):
    found = outcomes(make(), mutate, range(count), tmp_path / "a.npu")
    assert found["ran"] and found["invalid-program"]
