import re

import numpy as np
import pytest

from irc.npu.modes import MODES, Evidence, modes_of
from tests.reference_data import SHARED, needs_shared
from tests.streams import conv, memory_fed, pool, with_lut, with_operand, with_scalar

ADD, ADD_RELU, TABLES = 0x108202C0, 0x108200C0, np.zeros(1025)


def biased(task):
    return task.dpu(BS_CFG=0x20150).dma(RDMA_BRDMA_CFG=2)


def sloped(task):
    return task.dpu(BN_CFG=0x62, BN_MUL_CFG=1).dma(RDMA_NRDMA_CFG=8)


def packed(task):
    return task.cna(NONALIGN_DMA=1, GROUP_LINE_OFF=1, ARGB_IN=10)


def rescaling_add():
    task = with_operand(memory_fed("int8"), 0x904200C0, 15).dpu(EW_OP_CVT_SCALE=9000)
    return task.dpu(BS_CFG=0x20040, BS_MUL_CFG=0x40000000, OUT_CVT_SHIFT=14)


def depthwise(dtype):
    return conv(dtype, shape=(64, 5, 6), depthwise=True)


def row_major(output):
    task = conv("float16", output, (32, 4, 1)).cna(GROUP_LINE_OFF=1, LINE_STRIDE=4, SURF_STRIDE=0)
    return task.dpu(NOTCH_ADDR_0=7, DST_SURF_STRIDE=16, SURF_ADD=4 if output == "float32" else 2)


# A task, and all the modes that it uses.
CASES = [
    (biased(conv()).dpu(BN_CFG=0x12), "conv-float16 conv-bias conv-relu"),
    (conv().dpu(BN_CFG=0x62), "conv-float16 conv-arithmetic"),
    (conv("float16", "bfloat16"), "conv-other-output"),
    (conv("bfloat16", "float32", kernel=(3, 3)), "conv-bfloat16 conv-window-other-type"),
    (biased(conv("tf32", "float32")), "conv-tf32 conv-wide-epilogue"),
    (conv("int16", "int32").set("CORE", CLIP_TRUNCATE=2), "conv-int16 accumulator-shift"),
    (conv("int8", "int16").cna(IN_PRECISION=6, PROC_PRECISION=6), "conv-int4"),
    (conv("int8", "float32"), "conv-int8-to-float32"),
    (conv("int8", "float16"), "conv-int8-to-float16"),
    (
        with_lut(conv("float16", "int16"), TABLES),
        "conv-float16-to-int16 lut-float16-to-int16 lut-small",
    ),
    (
        biased(conv("int8", "int32")).dpu(DST_SURF_STRIDE=16 * 40, SURF_ADD=320),
        "conv-int8-to-int32 conv-wide-epilogue int32-surface-pitch",
    ),
    (
        conv("int8", pads=(1, 1))
        .cna(PAD_VALUE=-1)
        .dpu(BS_CFG=0x20140, BS_MUL_CFG=1, BN_CFG=0x12, OD_BYPASS=0, OW_OP=1)
        .dma(RDMA_BRDMA_CFG=0xE),
        "conv-int8 pad-zero-point conv-bias conv-channel-scales conv-relu-int8 weight-zero-point",
    ),
    (biased(depthwise("int8")), "depthwise-int8 conv-bias depthwise-stages depthwise-stages-int8"),
    (depthwise("float16").dpu(NOTCH_ADDR_0=1), "depthwise-float16 output-notch depthwise-tile"),
    (
        with_operand(depthwise("float16"), ADD, 30),
        "depthwise-float16 conv-operand-combined depthwise-operand",
    ),
    (
        with_operand(depthwise("int8"), 0x104003C0, 30),
        "depthwise-int8 conv-operand-int8 depthwise-operand depthwise-operand-int8 "
        "conv-operand-not-added",
    ),
    (conv("bfloat16"), "conv-bfloat16-to-bfloat16"),
    (
        conv("tf32", "float32", spreads=(2, 2)).dpu(NOTCH_ADDR_0=1),
        "conv-tf32 conv-window-other-type conv-window-tf32 deconv deconv-other-type deconv-tile "
        "output-notch output-notch-32-bit",
    ),
    (conv("int8", spreads=(2, 2)), "conv-int8 deconv deconv-int8"),
    (conv(shape=(48, 5, 6), depthwise=True), "depthwise-float16 depthwise-short-group"),
    (conv(shape=(24, 5, 6)), "conv-float16 three-atom-entry short-channel-group"),
    (row_major("float32"), "conv-float16-to-float32 row-major-input row-major-output"),
    (row_major("float16"), "conv-float16 row-major-input output-notch"),
    (conv(spreads=(2, 1)), "conv-float16 deconv"),
    (
        conv(spreads=(2, 2)).cna(GROUP_LINE_OFF=1, LINE_STRIDE=9, SURF_STRIDE=99),
        "conv-float16 deconv deconv-tile strided-rows",
    ),
    (conv(spreads=(2, 2)).cna(PAD_VALUE=1), "conv-float16 deconv deconv-general pad-other-value"),
    (packed(conv()).cna(DATA_REUSE=1), "conv-float16 packed-pixels data-reuse"),
    (depthwise("float16").cna(DATA_REUSE=1), "depthwise-float16 data-reuse depthwise-data-reuse"),
    (packed(conv("int8")).cna(WEIGHT_REUSE=1), "conv-int8 packed-pixels weight-reuse"),
    (packed(conv("int8")).cna(CVT_BYPASS=0), "conv-int8 packed-pixels-other"),
    (conv(kernels=8192), "conv-float16 weight-streaming"),
    (sloped(conv()), "conv-float16 conv-arithmetic conv-bn-table prelu-table"),
    (with_operand(conv(), ADD, 30), "conv-float16 conv-operand"),
    (with_operand(conv(), ADD, 30, 60), "conv-float16 conv-operand-combined"),
    (with_operand(conv(), ADD_RELU | 0x400, 30), "conv-float16 conv-operand-combined ew-relux"),
    (
        with_operand(conv("int8"), 0x904202C0, 30).dpu(EW_OP_CVT_SCALE=3),
        "conv-int8 conv-operand-int8 ew-gain conv-ew-gain",
    ),
    (with_operand(conv(), 0x10C203C0, 30), "conv-float16 conv-operand-other"),
    (with_lut(biased(conv()), TABLES), "conv-float16 conv-bias lut lut-small lut-combined"),
    (with_lut(memory_fed(shape=(16, 16, 16))), "memory-float16 lut lut-kept"),
    (
        with_lut(memory_fed(), TABLES).dpu(BN_CFG=0x20040, BN_ALU_CFG=0x3F800000),
        "memory-float16 memory-stages lut lut-small lut-addend",
    ),
    (
        with_lut(memory_fed(), TABLES).dpu(
            LUT_LE_START=0, LUT_LE_END=16384, LUT_LO_START=16384, LUT_LO_END=32768
        ),
        "memory-float16 lut lut-small lut-moved",
    ),
    (
        with_operand(conv(shape=(32, 3, 1)), ADD, 3),
        "conv-float16 conv-operand conv-operand-few-pixels",
    ),
    (with_lut(memory_fed("int8"), TABLES), "memory-int8 lut-small lut-other"),
    (with_lut(conv("int8"), TABLES), "conv-int8 lut-small conv-lut-int8"),
    (
        with_lut(conv("bfloat16"), TABLES),
        "conv-bfloat16-to-bfloat16 conv-wide-epilogue lut-small lut-untried",
    ),
    (
        with_operand(memory_fed("int8"), 0x004003C4, 15),
        "memory-int8 memory-elementwise-combined memory-int8-combined memory-int8-vector",
    ),
    (
        with_scalar(with_lut(memory_fed(), TABLES), 0x20300, 1),
        "memory-float16 memory-elementwise lut lut-small lut-then-operation",
    ),
    (with_operand(memory_fed(), ADD_RELU, 15), "memory-float16 memory-elementwise"),
    (
        with_operand(memory_fed("int32"), 0x10C201C0, 15, 20).dpu(NOTCH_ADDR_0=1),
        "memory-int32 memory-elementwise-combined memory-integer-stages memory-operand-notch "
        "memory-strided-output memory-int32-stages",
    ),
    (memory_fed("float32").dpu(BS_CFG=0x42), "memory-float32 memory-stages wide-float-multiply"),
    (memory_fed("int32", output="int8").dma(LINE_NOTCH_ADDR=1), "memory-untried-types line-notch"),
    (
        memory_fed(output="float32").dma(SURF_NOTCH_ADDR=1),
        "memory-other-types memory-surface-notch",
    ),
    (rescaling_add(), "memory-int8 memory-integer-stages memory-elementwise ew-gain"),
    (
        rescaling_add().dpu(BN_CFG=0x12),
        "memory-int8 memory-integer-stages memory-elementwise-combined memory-int8-combined "
        "ew-gain",
    ),
    (
        sloped(memory_fed("int8")),
        "memory-int8 memory-integer-stages prelu-table prelu-integer integer-late-arithmetic "
        "table-other-layout memory-table",
    ),
    (
        memory_fed("int8").dpu(BS_CFG=0x20140, BS_MUL_CFG=1).dma(RDMA_BRDMA_CFG=0xE),
        "memory-int8 memory-integer-stages table-other-layout memory-table",
    ),
    (
        memory_fed().dpu(EW_CFG=0x50380, OUT_CVT_OFFSET=1),
        "memory-float16 memory-elementwise-combined ew-other-operation float-output-offset",
    ),
    (pool(pads=(1, 1)).set("PPU", PAD_VALUE_0=0xFC00), "pool-float16 pool-padding"),
    (
        pool("int8", method=0, pads=(1, 1)).set("PPU", PAD_VALUE_0=3),
        "pool-integer pool-average pool-padding pool-other-pad",
    ),
    (
        pool().set("PPU", NOTCH_ADDR=1, DST_SURF_STRIDE=1600),
        "pool-float16 pool-output-notch pool-surface-pitch",
    ),
    (
        pool(method=0).set("PPU", RECIP_KERNEL_WIDTH=0x7C00).set("PPU_RDMA", SRC_LINE_STRIDE=99),
        "pool-float16 pool-strided-input pool-across-frames pool-unit-reciprocal pool-average",
    ),
]


@pytest.mark.parametrize(("task", "names"), CASES, ids=[names for _, names in CASES])
def test_a_task_s_modes(task, names):
    assert {mode.name for mode in modes_of(task.words)} == set(names.split())


def test_every_mode_has_a_case_and_a_plain_name():
    assert {name for _, names in CASES for name in names.split()} == set(MODES) - {
        "written-weights"
    }
    assert all(re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name) for name in MODES)


def test_every_description_is_a_sentence_that_stands_alone():
    for mode in MODES.values():
        assert re.fullmatch(r"(?!That |Those |It )[A-Z].*\.", mode.summary), mode.name


@pytest.mark.parametrize(
    "name", ["memory-float32", "wide-float-multiply", "lut-kept", "conv-arithmetic", "lut-combined"]
)
def test_one_source_without_logs_makes_a_mode_composed_and_no_more(name):
    assert MODES[name].evidence is Evidence.COMPOSED and "matmul-open" in MODES[name].source


@pytest.mark.parametrize(
    "name",
    [
        *("strided-rows", "output-notch", "conv-window-other-type", "conv-relu-int8", "ew-gain"),
        *("memory-integer-stages", "memory-surface-notch", "memory-other-types", "lut-other"),
        *("pool-output-notch", "pool-surface-pitch", "conv-lut-int8", "packed-pixels-other"),
    ],
)
def test_what_later_measurements_showed_is_reported(name):
    assert MODES[name].evidence is Evidence.REPORTED


@needs_shared
def test_streams_that_ran_on_boards_use_reported_modes():
    weaker = set()
    for path in (SHARED / "rk3588" / "vectors").rglob("*.npz"):
        vector = np.load(path)
        for words in np.split(vector["words"], np.cumsum(vector["task_words"])[:-1]):
            weaker |= {mode.name for mode in modes_of(words) if mode.evidence > Evidence.REPORTED}
    assert weaker == {
        "depthwise-short-group",
        "lut-addend",
    }  # another source saw each of these fail
