"""A node of a graph."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

from irc.diagnostics import NOWHERE, Location
from irc.ir.facts import NO_FACTS, Facts
from irc.ops.base import Op
from irc.tensor import TensorType

OpT = TypeVar("OpT", bound=Op, covariant=True)


@dataclass(frozen=True, slots=True)
class Node(Generic[OpT]):
    """An operator applied to named inputs. The node's name is also the name of its result."""

    name: str
    op: OpT
    inputs: tuple[str | None, ...]  # None stands for an optional input that is left out
    type: TensorType
    location: Location = field(default=NOWHERE, compare=False)
    origin: str = field(default="", compare=False)  # the name of the user's node that it came from
    facts: Facts = field(default=NO_FACTS, compare=False)

    @property
    def operands(self) -> list[str]:
        return [name for name in self.inputs if name is not None]

    def input_name(self, position: int) -> str | None:
        """Return the name of the input at `position`, or None if that optional input is omitted."""
        return self.inputs[position] if position < len(self.inputs) else None


AnyNode: TypeAlias = Node[Any]
