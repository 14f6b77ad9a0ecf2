"""Tasks and memory images built from the chip's description, with none of the compiler."""

import ml_dtypes
import numpy as np

from irc.npu.decode.commands import FIELDS
from irc.npu.registers import BY_NAME, Block
from irc.runtime import Simulator

CODES = {"int8": 0, "int16": 1, "float16": 2, "bfloat16": 3, "int32": 4, "float32": 5, "tf32": 7}
STORED = {name: np.dtype(name) for name in ("int8", "int16", "float16", "int32", "float32")}
STORED |= {"bfloat16": np.dtype(ml_dtypes.bfloat16), "tf32": np.dtype(np.float32)}

# Where the operands lie, unless a test moves them.
INPUT, WEIGHTS, OPERAND, BS_TABLE, BN_TABLE, OUTPUT = (n << 19 for n in range(6))
SIZE = 7 << 19

_DRIVERS = ("S_STATUS", "OPERATION_ENABLE", "MAC_GATING", "CLK_GATE")


def lanes(dtype):
    return 16 // STORED[dtype].itemsize


def bits(value, dtype):
    stored = np.array([value], dtype)
    return int(stored.view(f"u{stored.itemsize}")[0])


class Task:
    """All the registers of some blocks. Names are a register's, or else a field's."""

    def __init__(self, *blocks):
        self.enable = sum(block.enable for block in blocks)
        self.values = {
            register: 0xE if register.name.endswith("S_POINTER") else 0
            for name, register in BY_NAME.items()
            if register.block in blocks
            and not name.endswith(_DRIVERS)
            and name not in ("CNA.S_POINTER", "CORE.S_POINTER")
        }
        self.extra = []

    def set(self, block, **values):
        for name, value in values.items():
            key = f"{block}.{name}"
            if key in BY_NAME:
                self.values[BY_NAME[key]] = value & 0xFFFFFFFF
            else:
                register, field = FIELDS[key]
                kept = self.values[register] & ~(field.limit << field.lsb)
                self.values[register] = kept | (value & field.limit) << field.lsb
        return self

    def dpu(self, **values):
        return self.set("DPU", **values)

    def cna(self, **values):
        return self.set("CNA", **values)

    def dma(self, **values):
        return self.set("DPU_RDMA", **values)

    def without(self, register):
        del self.values[BY_NAME[register]]
        return self

    def followed_by(self, *words):
        self.extra += words
        return self

    @property
    def words(self):
        body = [register.word(value) for register, value in self.values.items()] + self.extra
        trailer = [0, 0x0101000000000014, 0x0041 << 48, 0x0081 << 48 | self.enable << 16 | 8]
        return np.array(body + [0] * (len(body) % 2) + trailer, np.uint64)


def _writer(task, shape, dtype, output, group):
    channels, height, width = shape
    code = CODES["float32" if dtype == "tf32" else dtype]
    narrows = output == "float16" and dtype != "int8"
    surfaces = max(1, group // lanes(output))
    task.dpu(FEATURE_MODE_CFG=0x1E4, BS_CFG=0x53, BN_CFG=0x53, EW_CFG=0x383, EW_CVT_SCALE_VALUE=1)
    task.dpu(IN_PRECISION=code, PROC_PRECISION=code, OUT_PRECISION=CODES[output])
    task.dpu(DST_BASE_ADDR=OUTPUT, OUT_CVT_SCALE=1, FP32TOFP16_EN=narrows, OD_BYPASS=1)
    task.dpu(DST_SURF_STRIDE=16 * height * width, SURF_ADD=surfaces * height * width)
    task.dpu(SIZE_E_0=surfaces - 1, SIZE_E_1=surfaces - 1, SIZE_E_2=surfaces - 1)
    task.dpu(ORIG_CHANNEL=channels - 1, CHANNEL_WDMA=channels - 1)
    task.dpu(HEIGHT_WDMA=height - 1, WIDTH_WDMA=width - 1)
    for block in ("DPU", "DPU_RDMA"):
        task.set(block, CHANNEL=channels - 1, HEIGHT=height - 1, WIDTH=width - 1)
    task.dma(RDMA_FEATURE_MODE_CFG=0x7810, IN_PRECISION=code, PROC_PRECISION=code, ERDMA_DISABLE=1)
    return task.dma(BS_BASE_ADDR=BS_TABLE, BN_BASE_ADDR=BN_TABLE, RDMA_WEIGHT=0x01010101)


def conv(
    dtype="float16",
    output=None,
    shape=(32, 5, 6),
    kernels=32,
    kernel=(1, 1),
    strides=(1, 1),
    pads=(0, 0),
    dilations=(1, 1),
    spreads=(1, 1),
    depthwise=False,
):
    """`shape` is (channels, height, width); each axis is padded alike at both ends."""
    (channels, height, width), size = shape, STORED[dtype].itemsize
    rows, columns = (
        ((n - 1) * spread + 2 * pad - (k - 1) * dilation) // stride + 1
        for n, spread, pad, k, dilation, stride in zip(
            shape[1:], spreads, pads, kernel, dilations, strides, strict=True
        )
    )
    group = 64 // size if depthwise else 32 if dtype == "int8" else 16
    written = -(-(channels if depthwise else kernels) // group) * group
    stored, per_kernel = 1 if depthwise else kernels, kernel[0] * kernel[1] * channels * size
    atoms = channels * size // 16
    entries = atoms // 4 * width + [0, -(-width // 4), -(-width // 2), width][atoms % 4]
    data_banks = -(-height * entries // 512)

    task = Task(Block.CNA, Block.CORE, Block.DPU, Block.DPU_RDMA)
    task.cna(IN_PRECISION=CODES[dtype], PROC_PRECISION=CODES[dtype], CVT_CON0=0xB)
    task.cna(FEATURE_DATA_ADDR=INPUT, DCOMP_ADDR0=WEIGHTS, FEATURE_GRAINS=height + kernel[0])
    task.cna(CONV_Y_STRIDE=strides[0], CONV_X_STRIDE=strides[1], PAD_TOP=pads[0], PAD_LEFT=pads[1])
    task.cna(ATROUS_Y_DILATION=dilations[0] - 1, ATROUS_X_DILATION=dilations[1] - 1)
    task.cna(
        DECONV=max(spreads) > 1, DECONV_Y_STRIDE=spreads[0] - 1, DECONV_X_STRIDE=spreads[1] - 1
    )
    task.cna(DATAIN_HEIGHT=height, DATAIN_WIDTH=width, DATAIN_CHANNEL=channels)
    task.cna(DMA_HEIGHT=height, DMA_WIDTH=width, DMA_CHANNEL=channels)
    task.cna(LINE_STRIDE=4 * width, SURF_STRIDE=(height - 4) * width, DATA_ENTRIES=entries)
    task.cna(DATAOUT_WIDTH=columns, DATAOUT_ATOMICS=rows * columns)
    task.cna(WEIGHT_KERNELS=stored, WEIGHT_HEIGHT=kernel[0], WEIGHT_WIDTH=kernel[1])
    task.cna(WEIGHT_BYTES_PER_KERNEL=per_kernel, WEIGHT_BYTES=stored * per_kernel)
    task.cna(DATA_BANK=data_banks, WEIGHT_BANK=12 - data_banks)
    task.set("CORE", PROC_PRECISION=CODES[dtype], DW_EN=depthwise, QD_EN=1)
    task.set(
        "CORE", DATAOUT_HEIGHT=rows - 1, DATAOUT_WIDTH=columns - 1, DATAOUT_CHANNEL=written - 1
    )
    _writer(task, (written, rows, columns), dtype, output or dtype, group)
    for block in ("CNA", "DPU", "DPU_RDMA"):
        task.set(block, CONV_MODE=3 * depthwise)
    return task


def memory_fed(dtype="float16", shape=(16, 3, 5), output=None):
    task = _writer(Task(Block.DPU, Block.DPU_RDMA), shape, dtype, output or dtype, lanes(dtype))
    task.dma(FLYING_MODE=1, MRDMA_DISABLE=0, MRDMA_FP16TOFP32_EN=dtype == "float16")
    return task.dpu(FLYING_MODE=1).dma(SRC_BASE_ADDR=INPUT)


def with_operand(task, ew_cfg, area, pitch=None):
    """Give EW a tensor whose surfaces of `area` atoms are `pitch` apart."""
    pitch = pitch or area
    task.dpu(EW_CFG=ew_cfg).dma(ERDMA_DISABLE=0, EW_SURF_STRIDE=pitch)
    task.dma(ERDMA_DATA_SIZE=ew_cfg >> 22 & 3, ERDMA_DATA_MODE=ew_cfg >> 28 & 3)
    if not task.enable & Block.CNA.enable:
        return task.dma(EW_BASE_ADDR=OPERAND, EW_SURF_NOTCH=pitch - area)
    task.dma(COMB_USE=5, MRDMA_DISABLE=0, SRC_BASE_ADDR=OPERAND, EW_BASE_ADDR=OPERAND + 16 * pitch)
    return task.dma(SURF_NOTCH_ADDR=2 * pitch - area, EW_SURF_NOTCH=2 * pitch - area)


def with_scalar(task, ew_cfg, value):
    return task.dpu(EW_CFG=ew_cfg, **{f"EW_OP_VALUE_{lane}": value for lane in range(8)})


def with_lut(task, entries=None):
    """Look up the value itself, in 1025 entries from -16384 to 16384 if these are to be loaded."""
    task.dpu(EW_CFG=0x302, LUT_CFG=0x68, LUT_INFO=0x50500, LUT_LE_START=-16384, LUT_LO_END=16384)
    cursor, data = BY_NAME["DPU.LUT_ACCESS_CFG"], BY_NAME["DPU.LUT_ACCESS_DATA"]
    if entries is not None:
        for table, half in ((0x20000, entries[:513]), (0x30000, entries[512:])):
            task.followed_by(cursor.word(table), *(data.word(int(q) & 0xFFFF) for q in half))
    return task


def pool(dtype="float16", shape=(16, 6, 7), method=1, kernel=(2, 3), strides=(1, 1), pads=(0, 0)):
    channels, height, width = shape
    rows, columns = (
        (n + 2 * pad - k) // stride + 1
        for n, pad, k, stride in zip(shape[1:], pads, kernel, strides, strict=True)
    )
    task = Task(Block.PPU, Block.PPU_RDMA)
    for block in ("PPU", "PPU_RDMA"):
        task.set(block, CUBE_IN_CHANNEL=channels - 1, CUBE_IN_HEIGHT=height - 1)
        task.set(block, CUBE_IN_WIDTH=width - 1)
    task.set("PPU", CUBE_OUT_CHANNEL=channels - 1, CUBE_OUT_HEIGHT=rows - 1)
    task.set("PPU", CUBE_OUT_WIDTH=columns - 1, OPERATION_MODE_CFG=0x10 + method, MISC_CTRL=3)
    task.set("PPU", KERNEL_HEIGHT=kernel[0] - 1, KERNEL_STRIDE_HEIGHT=strides[0] - 1)
    task.set("PPU", KERNEL_WIDTH=kernel[1] - 1, KERNEL_STRIDE_WIDTH=strides[1] - 1)
    task.set("PPU", PAD_TOP=pads[0], PAD_BOTTOM=pads[0], PAD_LEFT=pads[1], PAD_RIGHT=pads[1])
    task.set("PPU", DST_BASE_ADDR=OUTPUT, DST_SURF_STRIDE=16 * rows * columns)
    task.set("PPU", DATA_FORMAT=16 * rows * columns + CODES[dtype])
    task.set("PPU_RDMA", SRC_BASE_ADDR=INPUT, SRC_LINE_STRIDE=width, SRC_SURF_STRIDE=height * width)
    return task.set("PPU_RDMA", IN_PRECISION=STORED[dtype].itemsize)


class Board:
    """A simulator over memory whose every float is a NaN, so that a stray read shows."""

    def __init__(self, strict=True):
        self.memory = np.full(SIZE, 0xFF, np.uint8)
        self.simulator = Simulator(self.memory, strict=strict)

    def put(self, address, values, dtype):
        data = np.asarray(values).astype(STORED[dtype]).reshape(-1).view(np.uint8)
        self.memory[address : address + data.size] = data
        return self

    def _places(self, address, shape, dtype, row_pitch, pitch):
        c, y, x = np.indices(shape, sparse=True)
        row_pitch = row_pitch or shape[2]
        atom = c // lanes(dtype) * (pitch or shape[1] * row_pitch) + y * row_pitch + x
        return (address // 16 + atom) * lanes(dtype) + c % lanes(dtype)

    def put_cube(self, address, values, dtype, row_pitch=None, pitch=None):
        places = self._places(address, values.shape, dtype, row_pitch, pitch)
        self.memory.view(STORED[dtype])[places] = values
        return self

    def put_weights(self, weights, dtype, depthwise=False, address=WEIGHTS):
        """`weights` is (kernel, channel, row, column); a depthwise filter has one kernel."""
        by_kernel = 32 if dtype == "int8" else 16
        by_channel = 4 * lanes(dtype) if depthwise else 16 if dtype == "tf32" else 32
        blocks = [
            weights[n : n + by_kernel, c : c + by_channel].transpose(2, 3, 0, 1).ravel()
            for n in range(0, weights.shape[0], by_kernel)
            for c in range(0, weights.shape[1], by_channel)
        ]
        return self.put(address, np.concatenate(blocks), dtype)

    def run(self, task, label=None):
        self.simulator.execute(task.words, label)
        return self

    def cube(self, shape, dtype, address=OUTPUT, row_pitch=None, pitch=None):
        return self.memory.view(STORED[dtype])[
            self._places(address, shape, dtype, row_pitch, pitch)
        ]
