"""Detects, from a task's words alone, settings that would hang the chip or corrupt a result."""

from irc.npu.hazards.validator import LATE_RULES, RULES, Validator

__all__ = ["LATE_RULES", "RULES", "Validator"]
