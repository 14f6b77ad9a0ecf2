"""This package runs compiled programs, on the simulator or on a board."""

from irc.runtime.simulator import Simulator

__all__ = ["Simulator"]
