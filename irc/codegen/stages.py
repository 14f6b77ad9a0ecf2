"""Schedules element-wise float instructions into the DPU's fixed stages.

A *sweep* is one pass of a tensor through the DPU. It goes through these slots in order, and each
slot holds at most one instruction:

    BS: add, multiply, clamp     BN: multiply, add, clamp     EW: table or one operation, clamp

Each instruction takes the first free slot that can hold it. If there is none, a new sweep begins.
For example, `Relu((x - mean) * scale + bias)` with per-channel constants is one sweep: BS adds, BN
multiplies, and EW adds and clamps. Consecutive constant factors and addends are folded together if
that makes room.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from itertools import chain, groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from irc.codegen.routes import Declined
from irc.codegen.sweeps import LARGE_FRAME, ChannelTable, Sweep
from irc.npu.cubes import Volume
from irc.npu.pipeline import LOOKUP_SPAN, PER_CHANNEL, RELU, Combine, Operation, Pipeline, Stage
from irc.npu.tasks import Port
from irc.tensor import FLOAT16_MAX, Array, DType

ADD, MULTIPLY = Operation.ADD, Operation.MULTIPLY
_ROUNDING = 2.0**-11  # the largest relative rounding error of a normal float16
_TABLES = {"bs": Port.BS_TABLE, "bn": Port.BN_TABLE, "ew": Port.OPERAND}


class Function(Enum):
    SLOPE = "slope"  # multiplies the negative values by the operand
    CLAMP = "clamp"  # clamps to the range from 0 to the operand
    LOOKUP = "table"  # a lookup; the operand is a Pipeline with the table and its output conversion


SLOPE, CLAMP, LOOKUP = Function
# An array operand has one value for each channel.
Operand: TypeAlias = "float | Array | ChannelTable | Volume | Pipeline"


class Instruction(NamedTuple):
    kind: Operation | Function
    operand: Operand


# A bundle's instructions must share one sweep, because float16 could not hold the values between
# them.
Bundle: TypeAlias = tuple[Instruction, ...]


class Fork(NamedTuple):
    """The step `operation(branch(x), trunk(x))`, which reads x twice.

    The operation must commute.
    """

    operation: Operation
    branch: Bundle = ()
    trunk: Bundle = ()


class Store:
    """A step that forces the current value to be stored, and so rounded to float16."""


Recipe: TypeAlias = list[Bundle | Fork | Store]


class _Slot(NamedTuple):
    stage: str
    field: str
    kinds: tuple[Operation | Function, ...]


_SLOTS = (
    _Slot("bs", "add", (ADD,)),
    _Slot("bs", "multiply", (MULTIPLY, SLOPE)),
    _Slot("bs", "ceiling", (CLAMP,)),
    _Slot("bn", "multiply", (MULTIPLY, SLOPE)),
    _Slot("bn", "add", (ADD,)),
    _Slot("bn", "ceiling", (CLAMP,)),
    _Slot("ew", "operand", (*Operation, LOOKUP)),
    _Slot("ew", "ceiling", (CLAMP,)),
)
_AFTER_BS = _SLOTS[3:]
_BN_ADD, _BN_CLAMP, _EW = _SLOTS[4:7]
_Placed: TypeAlias = dict[_Slot, Instruction]


def _is_table(operand: Operand) -> bool:
    return isinstance(operand, np.ndarray | ChannelTable)


def _repeats_in_frame(operand: Operand) -> bool:
    """Whether the operand is a large constant that repeats within one frame.

    A convolution's tasks take all channels at once, so they would need it stored whole. A separate
    sweep can take one period at a time.
    """
    if not isinstance(operand, Volume) or operand.grid.nbytes < LARGE_FRAME:
        return False
    return 0 < operand.first.ref.buffer.period < operand.grid.nbytes


def _can_hold(slot: _Slot, instruction: Instruction, placed: _Placed) -> bool:
    """Whether `slot` can take `instruction`, given the instructions already `placed`.

    It cannot if the hardware lacks that combination, or if the combination's mode is only inferred.
    """
    kind, operand = instruction
    if kind not in slot.kinds:
        return False
    beside = [other for taken, other in placed.items() if taken.stage == slot.stage]
    tables = [each.operand for each in (instruction, *placed.values()) if _is_table(each.operand)]
    if len({isinstance(table, ChannelTable) and table.by_row for table in tables}) > 1:
        return False
    if slot.stage != "ew":
        if isinstance(operand, ChannelTable) and operand.itemsize != (4 if kind is ADD else 2):
            return False
        second_table = _is_table(operand) and any(_is_table(other.operand) for other in beside)
        return not (second_table or isinstance(operand, Volume))
    if kind is CLAMP:
        return operand == RELU and all(other.kind is not LOOKUP for other in beside)
    if isinstance(operand, np.ndarray):
        return bool((DType.FLOAT16.narrow(operand) == operand).all())
    return not isinstance(operand, ChannelTable) or operand.itemsize == 2


def _in_slots(instructions: Sequence[Instruction], slots: Sequence[_Slot]) -> _Placed | None:
    placed: _Placed = {}
    free = iter(slots)
    for instruction in instructions:
        slot = next((slot for slot in free if _can_hold(slot, instruction, placed)), None)
        if slot is None:
            return None
        placed[slot] = instruction
    return _without_addend_before_lookup(placed)


def _without_addend_before_lookup(placed: _Placed) -> _Placed | None:
    """Fold an addition in BN into the following lookup table, or return None if that fails.

    Reports from boards disagree on whether BN's addend applies before a lookup, so irc shifts the
    table instead.

    A table centred on 0 that is read at `x + 100` becomes a table centred on -100 that is read at
    `x`. The addend is rounded to an integer, as the index is. A per-channel addend cannot be
    folded.
    """
    table = placed[_EW].operand if _EW in placed else None
    if not isinstance(table, Pipeline) or not table.ew.lookup or _BN_ADD not in placed:
        return placed
    addend = placed.pop(_BN_ADD).operand
    if not isinstance(addend, int | float) or _BN_CLAMP in placed:
        return None
    middle = table.ew.lookup.middle - addend
    # A float16 task's table index saturates at this value.
    if not abs(middle) + LOOKUP_SPAN <= FLOAT16_MAX:
        return None
    moved = table.ew._replace(lookup=table.ew.lookup._replace(middle=round(middle)))
    return placed | {_EW: Instruction(LOOKUP, table._replace(ew=moved))}


def _is_affine(instruction: Instruction) -> bool:
    is_constant = isinstance(instruction.operand, int | float | np.ndarray)
    return is_constant and instruction.kind in (ADD, MULTIPLY)


def _folded(instructions: Sequence[Instruction], add_first: bool) -> Iterator[Instruction]:
    """Fold each run of constant multiplications and additions into `x * gain + offset`.

    A run is left alone if float16 cannot represent its gain accurately.

    The gain's rounding is also applied to the addends before the last factor, so that cancellation
    is no worse than before. For example, `(x - 100) * 3 * 0.1 + 7` becomes
    `x * 0.30005 - 30.005 + 7`. With `add_first` the form is `(x + offset) * gain`, which leaves
    BN's addend unused before a lookup.
    """
    for is_affine, group in groupby(instructions, _is_affine):
        run = list(group)
        if not is_affine or len(run) == 1:
            yield from run
            continue
        gain: Any = np.float64(1)
        # `scaled` sums the addends before the last factor, and `added` sums those after it.
        scaled: Any = np.float64(0)
        added: Any = np.float64(0)
        with np.errstate(all="ignore"):
            for kind, operand in run:
                if kind is ADD:
                    added = added + operand
                else:
                    gain, scaled, added = gain * operand, (scaled + added) * operand, 0
            rounded = DType.FLOAT16.narrow(gain).astype(np.float64)
            rounding = np.where(gain == 0, 1, rounded / gain)
            offset = scaled * rounding + added
            offset = np.asarray(offset / rounded if add_first else offset, np.float32)
        fits = (np.abs(rounding - 1) <= _ROUNDING) & np.isfinite(offset)
        if not fits.all():
            yield from run
            continue
        steps = (MULTIPLY, rounded, 1), (ADD, offset, 0)
        for kind, value, neutral in reversed(steps) if add_first else steps:
            if (value != neutral).any():
                yield Instruction(kind, value if value.ndim else float(value))


class Leg(NamedTuple):
    """One scheduled sweep. If `source` is None, it is the epilogue of a convolution's tasks."""

    source: Volume | None
    target: Volume
    placed: _Placed

    def __str__(self) -> str:
        stages = groupby(self.placed.items(), lambda item: item[0].stage.upper())
        named = (f"{name} {', '.join(i.kind.value for _, i in items)}" for name, items in stages)
        return "; ".join(named) or "a copy"

    def sweep(self, constants: Callable[[Array, DType], ChannelTable]) -> Sweep:
        pipeline, tensor, tables = Pipeline(), None, {}
        for slot, (kind, operand) in self.placed.items():
            # Sources have run the lookup on boards with BN set to add 0, so do the same.
            if isinstance(operand, Pipeline):
                pipeline = operand._replace(bs=pipeline.bs, bn=pipeline.bn._replace(add=0.0))
                continue
            value: object = operand
            if isinstance(operand, np.ndarray):
                operand = constants(
                    operand, DType.FLOAT32 if slot.field == "add" else DType.FLOAT16
                )
            if isinstance(operand, ChannelTable):
                value, tables[_TABLES[slot.stage]] = PER_CHANNEL, operand
            elif isinstance(operand, Volume):
                value, tensor = None, operand
            fields = {slot.field: value}
            if kind is SLOPE:
                fields["negatives_only"] = True
            elif slot.field == "operand":
                fields["operation"] = kind
            stage: Stage | Combine = getattr(pipeline, slot.stage)
            pipeline = pipeline._replace(**{slot.stage: stage._replace(**fields)})  # type: ignore[arg-type]
        return Sweep(pipeline, tensor, tables)


class Scheduler:
    """Splits a recipe of DPU instructions into sweeps.

    With `plainly`, an EW operation gets a sweep to itself and per-channel slopes are decomposed,
    because boards have only run those forms. With `recompute`, both sides of a fork repeat the
    current sweep, even if it is a convolution. Otherwise its result is stored and read twice.
    """

    def __init__(
        self, scratch: Callable[[], Volume], *, plainly: bool = False, recompute: bool = False
    ) -> None:
        self._scratch, self._plainly, self._recompute = scratch, plainly, recompute
        self._legs: list[Leg] = []
        self._source: Volume | None = None
        self._pending: Bundle = ()

    def legs(self, source: Volume | None, recipe: Recipe, target: Volume) -> list[Leg]:
        self._source = source
        for item in recipe:
            if isinstance(item, Fork):
                self._fork(item)
            elif isinstance(item, Store):
                self._stored()
            else:
                self._add(item)
        self._emit(target)
        return self._legs

    def _placed(self, instructions: Bundle) -> _Placed | None:
        """Assign the instructions to the slots of one sweep, or return None if they do not fit.

        BS is used only if necessary. A convolution needs it for its bias, and BN is better proven
        on boards.
        """
        fed = self._source is None
        orders = (False, True) if any(kind is LOOKUP for kind, _ in instructions) else (False,)
        folded = (tuple(_folded(instructions, add_first)) for add_first in orders)
        for variant in chain([instructions], folded):
            if fed and any(
                _is_table(operand) or _repeats_in_frame(operand) for _, operand in variant
            ):
                continue
            for slots in (_AFTER_BS,) if fed else (_AFTER_BS, _SLOTS):
                placed = _in_slots(variant, slots)
                if placed is not None and not (self._plainly and _shares_ew(placed)):
                    return placed
        return None

    def _add(self, bundle: Bundle) -> None:
        match bundle:
            case [Instruction(Function.SLOPE, np.ndarray() as slopes)] if self._plainly:
                negatives = Instruction(MULTIPLY, -1.0), Instruction(CLAMP, RELU)
                self._fork(Fork(ADD, (*negatives, Instruction(MULTIPLY, 1 - slopes))))
                return
        if self._placed(self._pending + bundle) is None:
            self._stored()
        self._pending += bundle

    def _fork(self, fork: Fork) -> None:
        if not (self._recompute and (self._pending or self._source is None)):
            self._stored()
        source, pending = self._source, self._pending
        self._add(fork.branch)
        other = source
        if fork.trunk or pending or source is None:
            other = self._stored()
            self._source, self._pending = source, pending
            self._add(fork.trunk)
        assert other
        self._add((Instruction(fork.operation, other),))

    def _stored(self) -> Volume:
        """Return the volume that holds the current value, emitting the pending sweep if
        necessary.
        """
        if self._pending or self._source is None:
            return self._emit(self._scratch())
        return self._source

    def _emit(self, target: Volume) -> Volume:
        if (placed := self._placed(self._pending)) is None:
            raise Declined("no sweep of the DPU has the stages for it")
        self._legs.append(Leg(self._source, target, placed))
        self._source, self._pending = target, ()
        return target


def _shares_ew(placed: _Placed) -> bool:
    in_ew = (slot.stage == "ew" and each.kind is not LOOKUP for slot, each in placed.items())
    return len(placed) > 1 and any(in_ew)
