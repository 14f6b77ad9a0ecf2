"""This package simulates one NPU core, from nothing but command words and bytes of memory."""

from irc.runtime.simulator.simulator import Simulator

__all__ = ["Simulator"]
