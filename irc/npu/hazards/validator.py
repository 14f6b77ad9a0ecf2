"""Runs all the hazard checks on the sequence of tasks that one core executes."""

from collections.abc import Mapping
from functools import lru_cache

from numpy.typing import ArrayLike

from irc.diagnostics import Diagnostic, IrcError
from irc.npu.decode import DecodedTask, Registers, TaskBody, decode, refusals
from irc.npu.decode.commands import not_written
from irc.npu.hazards import conv, dpu, encoding, job, placement, pool
from irc.npu.registers import Block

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
        job.NOT_RESIDENT,
        job.NOT_LOADED,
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
        self._job = job.Job()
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
