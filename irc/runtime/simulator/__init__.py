"""A model of one NPU core that sees only command words and bytes."""

from irc.runtime.simulator.simulator import Simulator

__all__ = ["Simulator"]
