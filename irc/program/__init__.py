"""The compiled task list and its file format."""

from irc.program.program import Program

__all__ = ["Program"]
