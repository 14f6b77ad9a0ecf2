"""Runs all the hazard checks on the sequence of tasks that one core executes.

A task may also rely only on the CBUF and LUT contents that earlier tasks of its job left.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from irc.diagnostics import Diagnostic, IrcError
from irc.npu.decode import Conv, DecodedTask, Registers, TaskBody, decode, refusals
from irc.npu.decode.commands import LUT_ENTRIES, not_written
from irc.npu.decode.conv import Pixels
from irc.npu.decode.refusals import Rule
from irc.npu.hazards import conv, dpu, encoding, placement, pool
from irc.npu.registers import Block

NOT_RESIDENT = Rule(
    "reuse-not-resident",
    "A reuse bit needs the job's previous convolution to have left the whole operand in the CBUF, "
    "in the same shape and with the same split of the banks.",
)
NOT_LOADED = Rule("lut-not-loaded", "A job must load both tables of the LUT whole before using it.")


class Job:
    """Tracks what a job's earlier tasks have left in one core's CBUF and LUT."""

    def __init__(self) -> None:
        self._conv: Conv | None = None
        self._loaded = np.zeros(2 * LUT_ENTRIES, bool)

    def hazards(self, body: TaskBody) -> Iterator[Diagnostic]:
        if conv := body.conv:
            for field, reuses in (("DATA", conv.reuses_data), ("WEIGHT", conv.reuses_weights)):
                if reuses and (reason := self._why_absent(conv, weights=field == "WEIGHT")):
                    yield NOT_RESIDENT.broken(f"CNA.CBUF_CON0.{field}_REUSE is 1, but {reason}")
        if body.dpu and body.dpu.ew.lut:
            missing = ~self._loaded
            missing[body.commands.lut_slots] = False
            if count := np.count_nonzero(missing):
                detail = f"DPU.EW_CFG.EW_LUT_BYPASS is 0, but {count} entries were never written"
                yield NOT_LOADED.broken(detail)

    def record(self, body: TaskBody) -> None:
        self._conv = body.conv or self._conv
        if len(body.commands.lut_slots):
            self._loaded[body.commands.lut_slots] = True

    def _why_absent(self, conv: Conv, weights: bool) -> str | None:
        last = self._conv
        if last is None:
            return "no convolution came before in this job"
        if last.data_banks != conv.data_banks:
            return f"DATA_BANK was {last.data_banks} and is now {conv.data_banks}"
        if weights and not last.weights_resident:
            return "the weights were streamed"
        if weights:
            return None if last.filter == conv.filter else "the weights had another shape"
        return None if _features(last) == _features(conv) else "the features had another shape"


def _features(conv: Conv) -> tuple[object, ...]:
    packed_channels = conv.features.channels if isinstance(conv.features, Pixels) else None
    return conv.element, conv.y.size, conv.x.size, conv.filter.channels, packed_channels


RULES = {
    rule.name: rule
    for rule in (
        refusals.MALFORMED,
        refusals.UNMODELLED,
        refusals.NOT_FETCHED,
        refusals.TOO_LARGE,
        placement.OUTSIDE,
        refusals.NOT_WRITTEN,
        *encoding.CHECKS.rules,
        *conv.CHECKS.rules,
        *dpu.CHECKS.rules,
        *pool.CHECKS.rules,
        placement.PACKED_END,
        placement.UNALIGNED,
        placement.OVERLAP,
        NOT_RESIDENT,
        NOT_LOADED,
    )
}

# Earlier releases wrote programs that break these. Such a program computes the right values in the
# simulator, so it still loads and runs there, but it never goes to a board.
LATE_RULES = frozenset({"wide-row", "pool-unread-row", "one-pixel-operand"})


class Validator:
    """Checks one core's tasks for hazards, in execution order. It needs no tensor data.

    `buffers` maps each buffer's address to its size. Without it, addresses are not checked, which
    suits words that have not been relocated yet.
    """

    def __init__(self, buffers: Mapping[int, int] | None = None) -> None:
        self._extents = None if buffers is None else placement.Extents(buffers)
        self.begin_job()

    def begin_job(self) -> None:
        """Start a new job, in which the CBUF and the LUT count as empty."""
        self._job = Job()
        self._count = 0

    def check(self, words: ArrayLike, label: str | None = None) -> None:
        """Check the job's next task, and raise an `IrcError` with every rule that it breaks."""
        number, self._count = self._count, self._count + 1
        try:
            task = decode(words)
            self.admit(task.body, self.own_hazards(task))
        except IrcError as error:
            raise refusals.in_task(error, number, label) from None

    def own_hazards(self, task: DecodedTask) -> tuple[Diagnostic, ...]:
        """Return the hazards of a task that do not depend on the tasks before it."""
        misplaced = placement.misplacements(task, self._extents) if self._extents else ()
        return (*_setting_hazards(task.body), *misplaced)

    def admit(self, body: TaskBody, own_hazards: tuple[Diagnostic, ...]) -> None:
        """Check and record a task whose `own_hazards` the caller has cached."""
        if found := (*own_hazards, *self._job.hazards(body)):
            raise IrcError(*found)
        self._job.record(body)


@lru_cache(maxsize=4096)
def _setting_hazards(body: TaskBody) -> tuple[Diagnostic, ...]:
    commands = body.commands
    r = Registers(commands)
    has_dma = commands.starts(Block.DPU_RDMA)
    path = dpu.Path(body.dpu, body.conv, has_dma) if body.dpu else None
    found = (
        *encoding.CHECKS.run(r, commands),
        *conv.CHECKS.run(r, body.conv),
        *dpu.CHECKS.run(r, path),
        *pool.CHECKS.run(r, body.pool),
    )
    return (*not_written(body.unwritten | r.unwritten), *found)
