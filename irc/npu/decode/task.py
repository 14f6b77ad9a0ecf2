"""Decodes a whole task.

Most tasks of a program differ only in their addresses, so everything else is decoded once and
cached.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from irc.diagnostics import IrcError
from irc.npu.decode.commands import Commands, Registers, as_words, not_written
from irc.npu.decode.conv import Conv, decode_conv
from irc.npu.decode.data import Walk
from irc.npu.decode.dpu import Dpu, decode_dpu
from irc.npu.decode.pool import Ppu, decode_pool
from irc.npu.decode.refusals import UNMODELLED
from irc.npu.registers import BY_NAME, VALUE_SHIFT, Block, Register, split_command

ADDRESS_REGISTERS = tuple(
    BY_NAME[name]
    for name in (
        "CNA.FEATURE_DATA_ADDR",
        "CNA.DCOMP_ADDR0",
        "DPU.DST_BASE_ADDR",
        "DPU_RDMA.RDMA_SRC_BASE_ADDR",
        "DPU_RDMA.RDMA_BS_BASE_ADDR",
        "DPU_RDMA.RDMA_BN_BASE_ADDR",
        "DPU_RDMA.RDMA_EW_BASE_ADDR",
        "PPU.DST_BASE_ADDR",
        "PPU_RDMA.RDMA_SRC_BASE_ADDR",
    )
)

_CONV = Block.CNA.enable | Block.CORE.enable | Block.DPU.enable
_MASKS = (
    _CONV,
    _CONV | Block.DPU_RDMA.enable,
    Block.DPU.enable | Block.DPU_RDMA.enable,
    Block.PPU.enable | Block.PPU_RDMA.enable,
)
# Tasks of up to this many words are cached, which includes those that load the LUT.
_LONGEST_CACHED = 2048

# This mask, indexed by a word's register offset, clears the value of every address register.
_KEPT_BITS = np.full(1 << 16, (1 << 64) - 1, np.uint64)
for _register in (*ADDRESS_REGISTERS, BY_NAME["PC.BASE_ADDRESS"]):
    _KEPT_BITS[_register.offset] ^= np.uint64(0xFFFFFFFF << VALUE_SHIFT)


@dataclass(frozen=True, eq=False)
class TaskBody:
    """A decoded task without its addresses. The address registers read as 0 in `commands`."""

    commands: Commands
    conv: Conv | None
    dpu: Dpu | None
    pool: Ppu | None
    reads: tuple[Walk, ...]
    writes: tuple[Walk, ...]
    unwritten: frozenset[Register]  # the registers that the task uses but does not write


@dataclass(frozen=True, eq=False)
class DecodedTask:
    body: TaskBody
    addresses: dict[Register, int]

    @property
    def written(self) -> dict[Register, int]:
        """The values that the task leaves in the registers that it writes."""
        values = self.body.commands.values
        return values | {r: address for r, address in self.addresses.items() if r in values}


def decode(words: ArrayLike, inherited: Mapping[Register, int] | None = None) -> DecodedTask:
    """Decode a task's words, or raise an `IrcError` if their effect is unknown.

    `inherited` holds what earlier tasks left in the registers. Without it, tasks that differ only
    in addresses share one `TaskBody`.
    """
    array = as_words(words)
    shape = (array & _KEPT_BITS[array.astype(np.uint16)]).tobytes()
    cached = inherited is None and len(array) <= _LONGEST_CACHED
    body = _cached_body(shape) if cached else _body(shape, inherited)
    positions, before = body.commands.positions, inherited or {}
    addresses = {
        register: split_command(array.item(positions[register]))[2]
        if register in positions
        else before.get(register, 0)
        for register in ADDRESS_REGISTERS
    }
    return DecodedTask(body, addresses)


def _body(shape: bytes, inherited: Mapping[Register, int] | None = None) -> TaskBody:
    commands = Commands.parse(np.frombuffer(shape, np.uint64).tolist())
    if commands.enable not in _MASKS:
        raise UNMODELLED.error(f"the mask in GLOBAL.OPERATION_ENABLE is {commands.enable:#x}")
    registers = Registers(commands) if inherited is None else Registers(commands, inherited)
    try:
        return _decode_units(commands, registers)
    except IrcError as error:
        likely_cause = not_written(registers.unwritten) if inherited is None else []
        raise IrcError(*likely_cause, *error.diagnostics) from None


_cached_body = lru_cache(maxsize=4096)(_body)


def _decode_units(commands: Commands, r: Registers) -> TaskBody:
    conv = dpu = pool = None
    if commands.starts(Block.PPU):
        pool = decode_pool(r)
        reads, writes = pool.source.walks, pool.output.walks
    else:
        conv = decode_conv(r) if commands.starts(Block.CNA) else None
        dpu = decode_dpu(r, conv, commands.starts(Block.DPU_RDMA))
        reads, writes = (*(conv.reads if conv else ()), *dpu.reads), dpu.output.walks
    unwritten = r.unwritten | {walk.register for walk in reads + writes} - commands.values.keys()
    return TaskBody(commands, conv, dpu, pool, reads, writes, frozenset(unwritten))
