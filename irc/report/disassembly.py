"""Disassembles NPU tasks into register fields, whether irc or another stack generated them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray
from rich.text import Text

from irc.diagnostics import IrcError
from irc.npu.decode import KernelAxis, TaskBody, decode
from irc.npu.modes import Mode, modes_of
from irc.npu.registers import BY_OFFSET, NOP_TARGET, SYNC_TARGET, Block, Register, split_command
from irc.program import Program
from irc.program.dataflow import task_modes
from irc.report.text import plain, plural

ENABLE, LUT_DATA = "ENABLE", "DPU.LUT_ACCESS_DATA"
_FILLERS = {NOP_TARGET: "NOP", SYNC_TARGET: "SYNC"}


@dataclass(frozen=True, eq=False)
class Listed:
    """A task to disassemble. One that comes from a raw dump has only `index` and `words`."""

    index: int
    words: NDArray[np.uint64]
    layer: str | None = None
    core: int | None = None
    # For each relocated word's index, the kind of memory region that it points into.
    regions: dict[int, str] = field(default_factory=dict)
    # The task's hardware modes, some of which show only in the context of its program.
    modes: frozenset[Mode] = frozenset()


class Write(TypedDict):
    word: str
    register: str
    value: int
    fields: dict[str, int]
    region: str | None


class TaskRow(TypedDict):
    index: int
    layer: str | None
    core: int | None
    does: str
    modes: dict[str, str]
    commands: list[Write]


def listed_tasks(program: Program) -> list[Listed]:
    modes = task_modes(program)
    return [
        Listed(
            index,
            task.words,
            program.layers[task.layer].name,
            task.core,
            {word: str(program.regions[region].kind) for word, region in task.relocations},
            modes[task],
        )
        for index, task in enumerate(program.tasks)
    ]


def register_of(word: int) -> Register | None:
    target, offset, _ = split_command(word)
    register = BY_OFFSET.get(offset)
    return register if register and register.block.target == target else None


def writes(task: Listed) -> list[Write]:
    return [_write(word, task.regions.get(at)) for at, word in enumerate(task.words.tolist())]


def _write(word: int, region: str | None) -> Write:
    target, offset, value = split_command(word)
    fields: dict[str, int] = {}
    if register := register_of(word):
        name = str(register)
        fields = {key: bits.read(value) for key, bits in register.fields.items()}
        if reserved := value ^ register.pack(**fields):
            fields["reserved"] = reserved
    elif target == Block.GLOBAL.target:
        name = ENABLE
        fields = {block.name: int(bool(value & block.enable)) for block in Block if block.enable}
    else:
        name = _FILLERS.get(target, f"unknown {target:04x}:{offset:04x}")
    return {
        "word": f"{word:016x}",
        "register": name,
        "value": value,
        "fields": fields,
        "region": region,
    }


def task_row(task: Listed) -> TaskRow:
    try:
        does, modes = _describe(decode(task.words).body), task.modes or modes_of(task.words)
    except IrcError:
        does, modes = "could not be decoded as a task", frozenset()
    return {
        "index": task.index,
        "layer": task.layer,
        "core": task.core,
        "does": does,
        "modes": dict(sorted((mode.name, str(mode.evidence)) for mode in modes)),
        "commands": writes(task),
    }


def _describe(body: TaskBody) -> str:
    if pool := body.pool:
        kind, channels = f"{pool.element} {pool.method.name.lower()} pool", pool.source.channels
        return _windowed(kind, pool.y, pool.x, channels, channels)
    if conv := body.conv:
        kind = f"{conv.element} {'depthwise ' * conv.filter.depthwise}convolution"
        return _windowed(kind, conv.y, conv.x, conv.filter.channels, conv.filter.outputs)
    assert body.dpu
    cube = body.dpu.output
    return f"{body.dpu.element} element-wise, {cube.height}x{cube.width}x{cube.channels}"


def _windowed(kind: str, y: KernelAxis, x: KernelAxis, channels: int, outputs: int) -> str:
    stride = f", stride {y.stride}x{x.stride}" if y.stride * x.stride > 1 else ""
    shapes = f"{y.size}x{x.size}x{channels} to {y.outputs}x{x.outputs}x{outputs}"
    return f"{kind} {y.kernel}x{x.kernel}{stride}, {shapes}"


def task_heading(row: TaskRow) -> Text:
    owner = "" if row["layer"] is None else f" of {row['layer']}, core {row['core']}"
    return Text.assemble((f"task {row['index']}", "bold"), plain(f"{owner}: {row['does']}"))


def task_lines(row: TaskRow, zeros: bool) -> Iterator[Text]:
    """Yield a task's disassembly. Without `zeros`, zero fields and LUT entries are omitted."""
    yield task_heading(row)
    if row["modes"]:
        modes = (f"{name} ({evidence})" for name, evidence in row["modes"].items())
        yield plain(f"  modes: {', '.join(modes)}", "dim")
    for register, group in groupby(row["commands"], lambda write: write["register"]):
        run = list(group)
        if register == LUT_DATA and len(run) > 1 and not zeros:
            yield _line("", register, plural(len(run), "word"))
        else:
            shown = (write for write in run if zeros or write["value"] or write["region"])
            yield from (_line(w["word"], register, _fields(w, zeros)) for w in shown)


def _fields(write: Write, zeros: bool) -> str:
    if write["region"]:
        return f"{write['region']} + {write['value']:#x}"
    shown = [(name, value) for name, value in write["fields"].items() if zeros or value]
    return " ".join(f"{name}={format_field(name, value)}" for name, value in shown)


def format_field(name: str, value: int) -> str:
    return hex(value) if value > 0xFFFF or name.endswith("_ADDR") else str(value)


def _line(word: str, register: str, fields: str) -> Text:
    return Text.assemble((f"  {word:16}  ", "dim"), (f"{register:31}", "cyan"), f" {fields}")
