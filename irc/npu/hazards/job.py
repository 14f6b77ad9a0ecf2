"""Checks that a task relies only on CBUF and LUT contents that earlier tasks of its job left."""

from collections.abc import Iterator

import numpy as np

from irc.diagnostics import Diagnostic
from irc.npu.decode import Conv, TaskBody
from irc.npu.decode.commands import LUT_ENTRIES
from irc.npu.decode.conv import Pixels
from irc.npu.decode.refusals import Rule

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
