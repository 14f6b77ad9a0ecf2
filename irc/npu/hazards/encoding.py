"""Checks the hazards in the encoding of a task's words, whatever the task computes."""

from itertools import islice

from irc.npu.decode import Commands, Registers
from irc.npu.hazards.checks import Checks, Findings
from irc.npu.registers import BY_NAME, BY_OFFSET, Block

CHECKS = Checks[Commands]()

_PING_PONG = 0xE
_POINTERS = (
    "DPU.S_POINTER",
    "DPU_RDMA.RDMA_S_POINTER",
    "PPU.S_POINTER",
    "PPU_RDMA.RDMA_S_POINTER",
)
_DRIVER_OWNED = frozenset(
    register
    for register in BY_OFFSET.values()
    if register.name.endswith(("OPERATION_ENABLE", "S_STATUS"))
    or str(register) in ("CNA.S_POINTER", "CORE.S_POINTER")
    or (register.block is Block.PC and register.name not in ("BASE_ADDRESS", "REGISTER_AMOUNTS"))
)
_KNOWN_BITS = {
    register: sum(field.limit << field.lsb for field in register.fields.values())
    for register in BY_OFFSET.values()
}
# These reserved bits are allowed, because streams that work on boards set them.
_KNOWN_BITS[BY_NAME["CNA.CONV_CON2"]] |= 1 << 30
_KNOWN_BITS[BY_NAME["DPU_RDMA.RDMA_BRDMA_CFG"]] |= 1
_KNOWN_BITS[BY_NAME["DPU_RDMA.RDMA_NRDMA_CFG"]] |= 1


@CHECKS.add("A task ends with the marker word and then the enable word.")
def task_trailer(r: Registers, commands: Commands) -> Findings:
    if not commands.synced:
        yield "the last two words are not the marker 0x0041 and GLOBAL.OPERATION_ENABLE"


@CHECKS.add("The PC fetches words in pairs, so it would run one word past an odd count.")
def odd_word_count(r: Registers, commands: Commands) -> Findings:
    if commands.count % 2:
        yield f"the task has {commands.count} words"


@CHECKS.add("Each word must name a register, and the block that it belongs to.")
def unknown_register(r: Registers, commands: Commands) -> Findings:
    for index, word in islice(commands.strays, 8):
        yield f"word {index} has target {word >> 48:#06x} and offset {word & 0xFFFF:#06x}"


@CHECKS.add("Reserved bits stay 0: a value too wide for its field wraps silently.")
def reserved_bits(r: Registers, commands: Commands) -> Findings:
    for register, value in commands.values.items():
        if extra := value & ~_KNOWN_BITS[register]:
            yield f"{register} has bits {extra:#x} set outside {', '.join(register.fields)}"


@CHECKS.add(
    "The driver owns the enables, the PC's controls and the pointers of the CNA and the CORE. "
    "Writing those pointers, or 0 to the MACs' clock gates, hangs the core."
)
def driver_register(r: Registers, commands: Commands) -> Findings:
    yield from (
        f"{register} is written" for register in commands.values if register in _DRIVER_OWNED
    )
    if commands.values.get(BY_NAME["CORE.MAC_GATING"]) == 0:
        yield r.show("CORE.SLCG_OP_EN")


@CHECKS.add("The DPU, the PPU and their DMAs must alternate between their two register sets.")
def register_pointer(r: Registers, commands: Commands) -> Findings:
    for register in map(BY_NAME.__getitem__, _POINTERS):
        if commands.starts(register.block) and r.value(register) != _PING_PONG:
            yield f"{register} is {r.value(register):#x}, not {_PING_PONG:#x}"
