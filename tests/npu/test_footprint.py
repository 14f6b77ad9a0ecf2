import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from irc.npu.decode import decode
from irc.npu.footprint import Access, accesses
from irc.npu.registers import BY_NAME, split_command
from tests.streams import BS_TABLE, INPUT, OPERAND, OUTPUT, WEIGHTS, Board, conv, with_operand

REPEATS = st.lists(st.tuples(st.integers(2, 5), st.integers(-40, 40)), max_size=2).map(tuple)
ACCESSES = st.builds(
    Access,
    st.just(BY_NAME["DPU.DST_BASE_ADDR"]),
    st.none(),
    st.booleans(),
    st.integers(0, 60),
    st.integers(1, 9),
    REPEATS,
)


def touched(access):
    steps = ([index * step for index in range(count)] for count, step in access.repeats)
    return [access.start + sum(parts) for parts in itertools.product(range(access.run), *steps)]


@given(ACCESSES, ACCESSES)
def test_extents_and_overlaps_are_exact(first, second):
    visits = touched(first)
    assert (first.low, first.high, first.size) == (min(visits), max(visits) + 1, len(visits))
    assert first.overlaps(second) == bool(set(visits) & set(touched(second)))
    assert first.overlaps_itself() == (len(set(visits)) < len(visits))


def test_each_access_names_its_register_and_its_word():
    words = with_operand(conv(), 0x108202C0, 30, 50).dpu(BS_CFG=0x20150).dma(RDMA_BRDMA_CFG=2).words
    found = accesses(words)
    assert [(a.register.name, a.writes, a.start, a.run, a.repeats) for a in found] == [
        ("FEATURE_DATA_ADDR", False, INPUT, 1920, ()),
        ("DCOMP_ADDR0", False, WEIGHTS, 2048, ()),
        ("RDMA_SRC_BASE_ADDR", False, OPERAND, 480, ((2, 1600),)),
        ("RDMA_EW_BASE_ADDR", False, OPERAND + 800, 480, ((2, 1600),)),
        ("RDMA_BS_BASE_ADDR", False, BS_TABLE, 128, ()),
        ("DST_BASE_ADDR", True, OUTPUT, 1920, ()),
    ]
    for access in found:
        assert split_command(int(words[access.word]))[1:] == (access.register.offset, access.start)


def test_the_writes_are_the_bytes_that_change():
    task = conv().dpu(NOTCH_ADDR_0=3, DST_SURF_STRIDE=16 * 50, SURF_ADD=130)
    board = Board(strict=False)
    board.memory[:OUTPUT] = 0
    changed = OUTPUT + np.flatnonzero(board.run(task).memory[OUTPUT:] == 0)
    writes = [access for access in accesses(task.words) if access.writes]
    assert sorted(byte for access in writes for byte in touched(access)) == changed.tolist()


def test_a_reused_operand_is_not_read():
    names = [access.register.name for access in accesses(conv().cna(WEIGHT_REUSE=1).words)]
    assert names == ["FEATURE_DATA_ADDR", "DST_BASE_ADDR"]


def test_tasks_that_differ_in_addresses_share_their_decoding():
    first, second = (decode(conv().dpu(DST_BASE_ADDR=address).words) for address in (0, 4096))
    assert first.body is second.body
    assert second.addresses[BY_NAME["DPU.DST_BASE_ADDR"]] == 4096
