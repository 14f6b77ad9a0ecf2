"""Fuses the moves and casts next to a pack or an unpack into that step.

For example, `Cast, Transpose, Unfold, Pack` becomes one Pack. A step is absorbed only if it is
placed at an edge (`Place.EDGE`) and nothing else reads its result. Any regular move that remains
becomes `npu.Strided`, so that a runtime needs only one kernel for moves.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from irc.ops import npu
from irc.ops.traits import Move
from irc.options import Place
from irc.program.contents import Contents
from irc.program.steps import Compute, Pack, Step, Unpack, operands
from irc.program.strided_copy import StridedCopy

ContentsT = TypeVar("ContentsT", bound=Contents)

_LONGEST_CHAIN = 16  # The passes merge moves, so real chains are much shorter than this.


def folded(program: ContentsT) -> ContentsT:
    uses = Counter([*program.outputs, *(name for step in program.steps for name in operands(step))])
    at_edge = [
        step
        for step in program.steps
        if isinstance(step, Compute)
        and len(step.inputs) == 1
        and program.layers[step.layer].place is Place.EDGE
    ]
    writers = {step.value: step for step in at_edge if uses[step.value] == 1}
    readers = {name: step for step in at_edge for name in operands(step) if uses[name] == 1}
    absorbed: set[str] = set()

    def fold(step: Step) -> Step:
        if not isinstance(step, Pack | Unpack):
            return step
        links, name = writers if isinstance(step, Pack) else readers, step.value
        chain: list[Compute] = []
        while len(chain) < _LONGEST_CHAIN and name in links and links[name].value not in absorbed:
            chain.append(links[name])
            name = _source(chain[-1]) if isinstance(step, Pack) else chain[-1].value
        while chain and not (whole := _absorbing(step, chain)):
            chain.pop()
        absorbed.update(link.value for link in chain)
        return whole if chain and whole else step

    steps = list(map(fold, program.steps))
    kept = (step for step in steps if not (isinstance(step, Compute) and step.value in absorbed))
    return replace(program, steps=tuple(map(_as_strided, kept)))


def _source(step: Compute) -> str:
    return operands(step)[0]


def _absorbing(transfer: Pack | Unpack, chain: Sequence[Compute]) -> Pack | Unpack | None:
    """Return `transfer` with the whole `chain` fused into it, or None if that is impossible.

    `chain` starts with the step that is next to the transfer.
    """
    in_order = chain[::-1] if isinstance(transfer, Pack) else chain
    types = (next(filter(None, step.input_types)) for step in in_order)
    if not (
        copy := StridedCopy.of([(step.op, x) for step, x in zip(in_order, types, strict=True)])
    ):
        return None
    # Attribute the step's time and errors to the conversion's layer, which is named after the
    # user's value.
    layer = next((step for step in chain if not isinstance(step.op, Move)), chain[0]).layer
    if isinstance(transfer, Pack):
        return replace(transfer, value=_source(chain[-1]), layer=layer, copy=copy)
    return replace(transfer, value=chain[-1].value, layer=layer, copy=copy)


def _as_strided(step: Step) -> Step:
    if not (isinstance(step, Compute) and isinstance(step.op, Move) and len(step.inputs) == 1):
        return step
    (x,), result = filter(None, step.input_types), step.result
    map = step.op.index_map(x) if x.size and result.size else None
    return replace(step, op=npu.Strided.of(map, result.shape, result.format)) if map else step
