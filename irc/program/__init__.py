"""This package holds a compiled program: its steps, its checks, and the `.npu` file format."""

from irc.program.program import Program

__all__ = ["Program"]
