"""Each rule is provoked by a task that breaks no other, and each limit is met at its edge."""

import numpy as np
import pytest

from irc.diagnostics import IrcError
from irc.npu.hazards import RULES, Validator
from irc.npu.registers import BY_NAME, command
from tests.streams import (
    INPUT,
    OPERAND,
    OUTPUT,
    SIZE,
    Board,
    conv,
    memory_fed,
    pool,
    with_lut,
    with_operand,
    with_scalar,
)

ADD, MULTIPLY = 0x108202C0, 0x108003C4
MAX, MIN = 1, 2


def write(register, value):
    return BY_NAME[register].word(value)


def streaming(banks):
    """Groups of 18432 bytes, which hang in one bank and pass in two."""
    task = conv(shape=(64, 5, 6), kernels=128, kernel=(3, 3))
    return task.cna(DATA_BANK=12 - banks, WEIGHT_BANK=banks)


def tall(banks):
    return conv(shape=(32, 129, 4)).cna(DATA_BANK=banks, WEIGHT_BANK=12 - banks)


def interleaved(gap):
    """Input and output surfaces of 15 atoms take turns in one buffer."""
    task = memory_fed().dma(SURF_NOTCH_ADDR=15)
    return task.dpu(DST_BASE_ADDR=INPUT + 16 * gap, DST_SURF_STRIDE=16 * 30, SURF_ADD=30)


def row(dtype, channels, width, depthwise=False):
    return conv(
        dtype, "float32" if dtype == "tf32" else None, (channels, 1, width), depthwise=depthwise
    )


def packed_until(end):
    """Five rows of 6 pixels, of 8 bytes each. The last is fetched as if it had 8."""
    task = conv().cna(NONALIGN_DMA=1, GROUP_LINE_OFF=1, ARGB_IN=11, LINE_STRIDE=8, DATA_ENTRIES=40)
    return task.cna(FEATURE_DATA_ADDR=end - 320)


def padded_pool(dtype, method, value, pads=(1, 1)):
    return pool(dtype, method=method, pads=pads).set("PPU", PAD_VALUE_0=value)


def halving(dtype, width):
    return pool(dtype, (16, 4, width), kernel=(2, 2), strides=(2, 2))


def rectified_lut(dtype):
    return with_lut(memory_fed(dtype), np.zeros(1025)).dpu(EW_RELU_BYPASS=0)


def tf32_half_group():
    task = conv("tf32", "float32", kernels=24).set("CORE", DATAOUT_CHANNEL=23).dma(CHANNEL=23)
    return task.dpu(CHANNEL=23, ORIG_CHANNEL=23, CHANNEL_WDMA=23)


def widening():
    return memory_fed(output="float32")


# The rule, a field that its message names, and the tasks of a job whose last one breaks it.
BROKEN = [
    ("malformed-task", "enable", conv().words[:-2]),
    ("unmodelled-mode", "CNA.CONV_CON3.NN_MODE", conv().cna(NN_MODE=1)),
    ("unmodelled-mode", "CONV_X_STRIDE", conv().cna(CONV_X_STRIDE=0)),
    ("unmodelled-mode", "DPU.DATA_FORMAT.PROC_PRECISION", conv().dpu(PROC_PRECISION=7)),
    ("unmodelled-mode", "OUTPUT_MODE", conv().dpu(OUTPUT_MODE=1)),
    ("unmodelled-mode", "PPU.DATA_FORMAT.PROC_PRECISION", pool().set("PPU", PROC_PRECISION=5)),
    ("operand-not-fetched", "BS_ALU_SRC", conv().dpu(BS_CFG=0x20150)),
    ("operand-not-fetched", "EW_OP_SRC", memory_fed().dpu(EW_CFG=ADD)),
    ("operand-not-fetched", "MRDMA_DISABLE", memory_fed().dma(MRDMA_DISABLE=1)),
    ("task-too-large", "RDMA_SRC_BASE_ADDR", memory_fed(shape=(4096, 4096, 4096))),
    ("outside-buffer", "DPU.DST_BASE_ADDR", conv().dpu(DST_BASE_ADDR=SIZE - 1904)),
    ("outside-buffer", "FEATURE_DATA_ADDR", conv().cna(SURF_STRIDE=-100)),
    ("register-not-written", "CNA.PAD_CON0", conv().without("CNA.PAD_CON0")),
    ("register-not-written", "DPU.BS_CFG", memory_fed().without("DPU.BS_CFG")),
    ("register-not-written", "CNA.FEATURE_DATA_ADDR", conv().without("CNA.FEATURE_DATA_ADDR")),
    ("task-trailer", "marker", np.append(conv().words, np.zeros(2, np.uint64))),
    ("odd-word-count", "words", np.insert(conv().words, 0, 0)),
    ("unknown-register", "0x7038", pool().followed_by(command(0x8001, 0x7038, 1))),
    ("reserved-bits", "FEATURE_GRAINS", conv().cna(CONV_CON2=(2048 + 9) << 4)),
    ("driver-register", "CNA.S_POINTER", conv().followed_by(write("CNA.S_POINTER", 0xE))),
    ("driver-register", "CORE.S_POINTER", conv().followed_by(write("CORE.S_POINTER", 0xE))),
    ("driver-register", "MAC_GATING", conv().followed_by(write("CORE.MAC_GATING", 0))),
    ("register-pointer", "DPU.S_POINTER", conv().dpu(S_POINTER=0)),
    ("conv-mismatch", "DATAOUT_ATOMICS is 29, not 30", conv().cna(DATAOUT_ATOMICS=29)),
    ("weight-size", "WEIGHT_BYTES_PER_KERNEL", conv().cna(WEIGHT_BYTES_PER_KERNEL=32)),
    ("line-stride", "LINE_STRIDE", conv().cna(LINE_STRIDE=28)),
    ("bank-split", "WEIGHT_BANK", conv().cna(WEIGHT_BANK=10)),
    ("bank-split", "FC_DATA_BANK", conv().cna(FC_DATA_BANK=1)),
    ("data-entries", "DATA_ENTRIES", conv().cna(DATA_ENTRIES=7)),
    ("feature-banks", "DATA_BANK", tall(1)),
    ("wide-row", "DATAIN_WIDTH is 293", row("float16", 256, 293)),
    ("wide-row", "DATAIN_WIDTH is 1024", row("float16", 96, 1024)),
    ("wide-row", "DATAIN_WIDTH is 90", row("float16", 768, 90)),
    ("wide-row", "DATAIN_WIDTH is 1024", row("int8", 160, 1024)),
    ("wide-row", "DATAIN_WIDTH is 293", row("tf32", 128, 293)),
    ("wide-row", "DATAIN_WIDTH is 293", row("float16", 256, 293, depthwise=True)),
    ("weight-banks", "WEIGHT_BANK", streaming(1)),
    (
        "weight-banks",
        "WEIGHT_BANK",
        conv(shape=(1024, 5, 5), kernel=(5, 5), depthwise=True).cna(DATA_BANK=11, WEIGHT_BANK=1),
    ),
    ("feature-grains", "FEATURE_GRAINS", conv(shape=(32, 54, 8)).cna(FEATURE_GRAINS=52)),
    ("int8-kernels", "WEIGHT_KERNELS", conv("int8", kernels=48)),
    ("int8-depthwise-channels", "DATAIN_CHANNEL", conv("int8", depthwise=True)),
    ("pad-bytes", "PAD_VALUE", conv("int8", pads=(0, 1)).cna(PAD_VALUE=-128)),
    ("deconvolution", "DECONV_X_STRIDE", conv(spreads=(2, 3))),
    ("deconvolution", "PAD_TOP", conv(spreads=(2, 2), pads=(12, 0))),
    ("reuse-both", "DATA_REUSE", conv(), conv().cna(DATA_REUSE=1, WEIGHT_REUSE=1)),
    ("cube-mismatch", "RDMA_DATA_CUBE_WIDTH", conv().dma(WIDTH=4)),
    ("precision-mismatch", "IN_PRECISION", memory_fed().dma(IN_PRECISION=0)),
    (
        "output-channels",
        "DPU.DATA_CUBE_CHANNEL",
        conv().cna(WEIGHT_KERNELS=48, WEIGHT_BYTES=48 * 64),
    ),
    ("output-channels", "groups of 16", tf32_half_group()),
    ("size-e", "SIZE_E_0", widening().dpu(SIZE_E_0=3, SIZE_E_1=3, SIZE_E_2=3, SURF_ADD=60)),
    ("surface-add", "SURF_ADD", widening().dpu(SURF_ADD=45)),
    ("size-e", "SIZE_E_0", conv("int8").dpu(BS_OW_CFG=0x36C, SURF_ADD=120)),
    (
        "size-e",
        "OUT_PRECISION",
        conv("int8", "int32", (64, 5, 6), depthwise=True).dpu(SURF_ADD=240),
    ),
    ("surface-add", "SURF_ADD", conv().dpu(SURF_ADD=120)),
    ("int8-output-path", "OD_BYPASS", conv("int8", "int32").dpu(OD_BYPASS=0)),
    ("int8-output-path", "QD_EN", conv("int8").set("CORE", QD_EN=0)),
    ("conv-fed-dma", "MRDMA_DISABLE", conv().dma(MRDMA_DISABLE=0)),
    ("conv-fed-dma", "MRDMA_DISABLE", with_operand(conv(), ADD, 30).dma(MRDMA_DISABLE=1)),
    ("memory-fed-dma", "COMB_USE", with_operand(memory_fed(), ADD, 15).dma(COMB_USE=5)),
    ("unused-fetch", "ERDMA_DISABLE", conv().dma(ERDMA_DISABLE=0)),
    ("unused-fetch", "BRDMA_DATA_USE", conv().dma(RDMA_BRDMA_CFG=2)),
    (
        "bn-table",
        "NRDMA_DATA_USE",
        conv("int8").dpu(BN_CFG=0x20140, BN_MUL_CFG=1).dma(RDMA_NRDMA_CFG=0xE),
    ),
    ("conv-int32-operand", "EDATA_SIZE", with_operand(conv("int8", "int32"), 0x10C203C0, 30)),
    ("conv-float32-operand", "EDATA_SIZE", with_operand(conv("tf32", "float32"), 0x10C203C0, 30)),
    ("one-pixel-operand", "EW_OP_SRC", with_operand(conv(shape=(32, 1, 1)), ADD, 1)),
    ("memory-int32-to-int8", "OUT_PRECISION", memory_fed("int32", output="int8")),
    ("kernel-count", "WEIGHT_KERNELS", conv(shape=(16, 1, 1), kernels=8192)),
    ("ew-converter", "EW_OP_CVT_BYPASS", with_operand(memory_fed(), MULTIPLY & ~0x100, 15)),
    ("ew-converter", "EW_OP_CVT_BYPASS", with_operand(memory_fed(), ADD | 0x100, 15)),
    ("ew-surface-stride", "EW_SURF_STRIDE", with_operand(conv(), ADD, 30).dma(EW_SURF_STRIDE=12)),
    ("relu-after-lut", "EW_RELU_BYPASS", rectified_lut("int8")),
    ("ew-registers", "EW_OPERAND_7", with_scalar(memory_fed(), 0x20280, 5).dpu(EW_OP_VALUE_7=0)),
    ("float-conversion", "FP32TOFP16_EN", conv().dpu(FP32TOFP16_EN=0)),
    ("cube-size", "DATA_CUBE_WIDTH", memory_fed(shape=(8, 1, 8177))),
    ("pool-mismatch", "RDMA_DATA_FORMAT", pool("int8").set("PPU_RDMA", IN_PRECISION=0)),
    ("pool-window", "KERNEL_WIDTH", pool(shape=(8, 9, 9), kernel=(2, 9))),
    ("pool-stride", "KERNEL_STRIDE_HEIGHT", pool(strides=(3, 1))),
    ("pool-width", "CUBE_OUT_WIDTH", pool(shape=(8, 4, 67), kernel=(2, 3))),
    ("pool-width", "CUBE_OUT_WIDTH", pool(shape=(8, 4, 35), kernel=(3, 3))),
    ("pool-width", "CUBE_OUT_WIDTH", pool(shape=(8, 5, 19), kernel=(5, 3))),
    ("pool-int8-width", "CUBE_OUT_WIDTH", halving("int8", 132)),
    ("pool-unread-row", "7 of those 8", pool(shape=(8, 8, 7), kernel=(3, 3), strides=(2, 2))),
    ("pool-empty-window", "PAD_TOP", padded_pool("float16", MAX, 0xFC00, pads=(2, 0))),
    (
        "pool-empty-window",
        "PAD_RIGHT",
        pool(method=0).set("PPU", PAD_RIGHT=3, CUBE_OUT_WIDTH=7, DST_SURF_STRIDE=640),
    ),
    ("pool-pad-ignored", "PAD_VALUE_0", padded_pool("float16", MAX, 0)),
    ("pool-pad-ignored", "PAD_VALUE_0", padded_pool("float16", MIN, 0xFC00)),
    ("pool-pad-ignored", "PAD_VALUE_0", padded_pool("int8", MAX, 0x7FF81)),
    ("pool-pad-ignored", "PAD_VALUE_0", padded_pool("int8", MIN, 0)),
    ("packed-row-end", "FEATURE_DATA_ADDR", packed_until(SIZE + 16)),
    ("address-alignment", "FEATURE_DATA_ADDR", conv().cna(FEATURE_DATA_ADDR=8)),
    ("output-overlap", "EW_BASE", with_operand(conv(), ADD, 30).dpu(DST_BASE_ADDR=OPERAND)),
    ("output-overlap", "twice", conv().dpu(DST_SURF_STRIDE=16 * 29, SURF_ADD=58)),
    ("output-overlap", "RDMA_SRC_BASE_ADDR", interleaved(16)),
    ("reuse-not-resident", "DATA_REUSE", conv().cna(DATA_REUSE=1)),
    ("reuse-not-resident", "streamed", streaming(2), streaming(2).cna(WEIGHT_REUSE=1)),
    ("reuse-not-resident", "DATA_BANK", tall(2), tall(3).cna(WEIGHT_REUSE=1)),
    ("reuse-not-resident", "shape", conv(), conv(kernels=16).cna(WEIGHT_REUSE=1)),
    ("reuse-not-resident", "shape", conv(), conv(shape=(32, 6, 5)).cna(DATA_REUSE=1)),
    ("lut-not-loaded", "EW_LUT_BYPASS", with_lut(memory_fed(), np.zeros(1024))),
]

AT_THE_EDGE = [
    tall(2),
    streaming(2),
    with_operand(conv(shape=(32, 2, 2)), ADD, 4),
    conv(shape=(16, 1, 1), kernels=8128),
    conv().dpu(DST_BASE_ADDR=SIZE - 1920),
    conv(shape=(32, 54, 32)).cna(FEATURE_GRAINS=52),
    conv("int8").cna(PAD_VALUE=-128),
    conv(spreads=(2, 4), pads=(11, 15)),
    conv().without("DPU.BS_ALU_CFG"),
    memory_fed(shape=(8, 1, 8176)),
    pool(shape=(8, 4, 66), kernel=(2, 3)),
    pool(shape=(8, 4, 256), kernel=(2, 2), strides=(2, 2)),
    pool(shape=(8, 8, 23), kernel=(8, 8)),
    interleaved(15),
    row("float16", 256, 292),
    row("float16", 96, 1023),
    row("float16", 768, 89),
    row("int8", 128, 2047),
    packed_until(SIZE),
    widening(),
    rectified_lut("float16"),
    halving("int8", 130),
    pool(shape=(8, 7, 7), kernel=(3, 3), strides=(2, 2)),
    padded_pool("float16", MAX, 0xFBFF, pads=(1, 2)),
    padded_pool("int8", MAX, 0x7FF80),
    padded_pool("int8", MIN, 127),
    padded_pool("int8", 0, 5),
]


@pytest.mark.parametrize("static", [True, False], ids=["validator", "simulator"])
@pytest.mark.parametrize("case", BROKEN, ids=lambda case: case[0])
def test_a_broken_rule_is_named_with_its_task_and_field(case, static):
    rule, field, *tasks = case
    *before, last = (getattr(task, "words", task) for task in tasks)
    take = Validator({0: SIZE}).check if static else Board().simulator.execute
    for words in before:
        take(words)
    with pytest.raises(IrcError) as caught:
        take(last, "block")
    assert {diagnostic.rule for diagnostic in caught.value.diagnostics} == {rule}
    assert field in str(caught.value)
    assert f"task {len(before)} of 'block'" in str(caught.value)


def test_every_rule_is_provoked():
    assert {case[0] for case in BROKEN} == set(RULES)


@pytest.mark.parametrize("task", AT_THE_EDGE)
def test_the_edge_of_a_limit_passes(task):
    Validator({0: SIZE}).check(task.words)


def test_addresses_are_checked_only_against_buffers():
    unrelocated = conv().dpu(DST_BASE_ADDR=INPUT).words
    Validator().check(unrelocated)
    with pytest.raises(IrcError, match="outside-buffer"):
        Validator({OUTPUT: 4096}).check(unrelocated)
