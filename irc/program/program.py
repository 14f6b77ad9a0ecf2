"""Defines `Program`, the public type of a compiled graph."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any

from irc.data.files import PathLike
from irc.options import Place
from irc.program.contents import Allocation, Contents, Layer
from irc.program.reader import load
from irc.program.summary import summarize
from irc.program.writer import save

__all__ = ["Allocation", "Layer", "Place", "Program"]


@dataclass(frozen=True, eq=False, repr=False)
class Program(Contents):
    variants: tuple[Program, ...] = ()

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {type}" for name, type in types.items())
            for types in (self.inputs, self.outputs)
        )
        return f"<Program {self.name}({inputs}) -> ({outputs}) for {self.target.value}>"

    def summary(self, *, fixed: Collection[str] = ()) -> dict[str, Any]:
        """Return the program's statistics as a dict that can be written as JSON.

        All its times are estimates. They leave out the work that a feed does only once if the
        inputs named in `fixed` are fixed.
        """
        return summarize(self, fixed)

    def save(self, path: PathLike) -> None:
        """Write a `.npu` file. If that fails, an older file at `path` stays whole."""
        save(self, path)

    @staticmethod
    def load(path: PathLike) -> Program:
        """Read a `.npu` file, and check its version, its checksum and every step and address."""
        return _as_program(load(path))


def _as_program(contents: Contents) -> Program:
    values = {field.name: getattr(contents, field.name) for field in fields(contents)}
    return replace(Program(**values), variants=tuple(map(_as_program, contents.variants)))
