"""Encodes a task's description as register commands."""

from functools import lru_cache

from irc.npu.encoder.convolution import set_convolution
from irc.npu.encoder.dpu import set_dpu
from irc.npu.encoder.ppu import set_ppu
from irc.npu.encoder.template import EncodedTask, Settings
from irc.npu.registers import Block
from irc.npu.tasks import ConvSpec, PoolSpec, Spec


@lru_cache(maxsize=4096)
def encode(spec: Spec) -> EncodedTask:
    """Encode a task, leaving its addresses to be filled in later.

    Every register of the units in use is written, because the chip would otherwise keep stale
    values.
    """
    if isinstance(spec, PoolSpec):
        settings = Settings(Block.PPU, Block.PPU_RDMA)
        set_ppu(settings, spec)
    elif isinstance(spec, ConvSpec):
        settings = Settings(Block.CNA, Block.CORE, Block.DPU, Block.DPU_RDMA)
        set_convolution(settings, spec)
        set_dpu(settings, spec)
    else:
        settings = Settings(Block.DPU, Block.DPU_RDMA)
        set_dpu(settings, spec)
    return settings.template()
