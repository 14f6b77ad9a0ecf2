"""Buffers, jobs, registers between tasks, and words that make no sense."""

from contextlib import suppress

import numpy as np
import pytest

from irc.diagnostics import IrcError
from irc.npu.decode.conv import Filter
from irc.npu.decode.data import Element
from irc.runtime import Simulator
from irc.runtime.simulator import weights
from tests.streams import (
    INPUT,
    OUTPUT,
    WEIGHTS,
    Board,
    bits,
    conv,
    memory_fed,
    pool,
    with_lut,
    with_operand,
)


def ones(count):
    return np.ones(count, np.float16).view(np.uint8)


def buffers():
    return {INPUT: ones(32 * 30), WEIGHTS: ones(32 * 32), OUTPUT: ones(32 * 30)}


def test_buffers_need_no_slack_and_constants_may_be_read_only():
    memory = buffers()
    memory[WEIGHTS].flags.writeable = False
    Simulator.over(memory).execute(conv().words)
    assert (memory[OUTPUT].view(np.float16) == 32).all()


@pytest.mark.parametrize("strict", [False, True])
def test_an_access_may_not_run_on_into_the_next_buffer(strict):
    memory = buffers() | {OUTPUT: ones(8), OUTPUT + 16: ones(4096)}
    with pytest.raises(IrcError, match=r"outside-buffer.*DPU.DST_BASE_ADDR"):
        Simulator.over(memory, strict).execute(conv().words)


def test_a_read_only_buffer_is_not_written():
    memory = buffers()
    memory[OUTPUT].flags.writeable = False
    with pytest.raises(IrcError, match="read-only"):
        Simulator.over(memory).execute(conv().words)


@pytest.mark.parametrize(
    "memory",
    [
        {0: bytearray(16)},
        {0: np.zeros(4, np.float32)},
        {0: np.zeros((4, 4), np.uint8)},
        {0: ones(16)[::2]},
        {-16: ones(8)},
        {2**32 - 8: ones(8)},
        {0: ones(16), 16: ones(8)},
    ],
)
def test_bad_memory(memory):
    with pytest.raises(IrcError, match="bad-memory"):
        Simulator.over(memory)


def test_each_core_and_each_job_starts_with_an_empty_cbuf():
    first, reuse = Simulator.over(buffers()), conv().cna(WEIGHT_REUSE=1).words
    first.execute(conv().words)
    first.execute(reuse)
    with pytest.raises(IrcError, match="reuse-not-resident"):
        first.another_core().execute(reuse)
    first.begin_job()
    with pytest.raises(IrcError, match="reuse-not-resident"):
        first.execute(reuse)


def test_the_lut_lasts_for_a_job():
    board = Board().put_cube(INPUT, np.zeros((16, 3, 5)), "float16")
    board.run(with_lut(memory_fed(), np.full(1025, 7)))
    board.run(with_lut(memory_fed()).dpu(OUT_CVT_OFFSET=1))
    assert (board.cube((16, 3, 5), "float16") == 8).all()
    board.simulator.begin_job()
    with pytest.raises(IrcError, match="lut-not-loaded"):
        board.run(with_lut(memory_fed()))


def test_a_foreign_task_inherits_the_registers_that_it_leaves_out():
    board = Board(strict=False).put_cube(INPUT, np.zeros((16, 3, 5)), "float16")
    partial = memory_fed().dpu(BS_CFG=0x20050).without("DPU.BS_ALU_CFG")
    partial.without("DPU.DST_BASE_ADDR")
    for addend, address in ((3, OUTPUT), (5, OUTPUT + 4096)):
        board.run(memory_fed().dpu(BS_ALU_CFG=bits(addend, np.float32), DST_BASE_ADDR=address))
        assert (board.run(partial).cube((16, 3, 5), "float16", address) == addend).all()


def test_words_may_be_a_list():
    memory = {INPUT: ones(16 * 42), OUTPUT: ones(16 * 25) * 0}
    Simulator.over(memory).execute(pool().words.tolist())
    assert (memory[OUTPUT].view(np.float16) == 1).all()


def test_the_cache_of_weights_is_bounded(monkeypatch):
    shape, stream = Filter(Element.FLOAT16, False, 32, 1, 1, 32), ones(1024)
    stream.flags.writeable = False
    cache = weights.WeightCache()
    first = cache.fetch(0, shape, stream)
    monkeypatch.setattr(weights, "CACHE_BYTES", 2 * first.size)
    second, _ = (cache.fetch(address, shape, stream) for address in (16, 32))
    assert cache.fetch(0, shape, stream) is first
    assert cache.fetch(16, shape, stream) is not second


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "words",
    [
        [],
        None,
        "words",
        [1.5],
        [-1],
        [1 << 64],
        [[1], [2, 3]],
        conv().words[:-1],
        conv().words.reshape(2, -1),
        conv().words.astype(np.float64),
        np.tile(conv().words, 2),
        np.roll(conv().words, 8),
        np.zeros(131074, np.uint64),
    ],
)
def test_malformed_words(words, strict):
    with pytest.raises(IrcError, match="malformed-task"):
        Board(strict).simulator.execute(words)


TASKS = {
    "conv": with_operand(conv(kernel=(3, 3), pads=(1, 1)), 0x108202C0, 30),
    "int8": conv("int8", kernel=(2, 3)).dpu(OD_BYPASS=0, OW_OP=3, BS_CFG=0x20040),
    "depthwise": conv("int8", shape=(64, 5, 6), depthwise=True).dpu(OD_BYPASS=0, OW_OP=3),
    "packed": conv("int8").cna(NONALIGN_DMA=1, GROUP_LINE_OFF=1, ARGB_IN=10, CVT_BYPASS=0),
    "memory-fed": with_operand(memory_fed("int8"), 0x904202C0, 15).dpu(BN_CFG=0x20040),
    "lut": with_lut(memory_fed(), np.arange(1025)),
    "pool": pool(method=0, pads=(1, 1)),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", TASKS)
def test_flipped_bits_run_or_are_refused(name, strict):
    random, board, original = np.random.default_rng(0), Board(strict), TASKS[name].words
    in_use = np.flatnonzero(original[:130] >> 16 & 0xFFFFFFFF)
    ran = 0
    for _ in range(200):
        words = original.copy()
        for index in random.choice(in_use if random.integers(4) else len(words), 2):
            words[index] ^= np.uint64(1 << random.integers(16, 48))
        with suppress(IrcError):
            board.simulator.execute(words)
            ran += 1
    assert 0 < ran < 200
