"""The self-test, which checks each hardware mode on a board against the simulator."""

from irc.selftest.runner import selftest

__all__ = ["selftest"]
