"""Settling each hardware mode on a board, by comparing it with the simulator."""

from irc.selftest.runner import selftest

__all__ = ["selftest"]
