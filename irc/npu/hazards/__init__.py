"""What would hang the chip or corrupt a result, found from a task's words alone."""

from irc.npu.hazards.validator import RULES, Validator

__all__ = ["RULES", "Validator"]
