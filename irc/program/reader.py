"""Loads a `.npu` file. Everything in the file is validated, and nothing in it is executed."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from irc.data.files import PathLike, check_path
from irc.diagnostics import IrcError, Location, error, warn
from irc.index_map import IndexMap
from irc.npu.layout import Layout
from irc.npu.weights import Taps, WeightBlock
from irc.ops import npu
from irc.ops.registry import decode_op
from irc.program import container, migration, schema
from irc.program.checks import check
from irc.program.container import damaged
from irc.program.contents import Allocation, Contents, Layer
from irc.program.folding import folded
from irc.program.kernels import kernel_of
from irc.program.measurement import Measurement
from irc.program.outdated import outdated_tasks
from irc.program.rings import RingBuffer
from irc.program.runs import from_runs
from irc.program.sharing import check_variants
from irc.program.steps import (
    Address,
    Batch,
    Compute,
    Copy,
    Pack,
    PackWeights,
    Region,
    Relocation,
    Step,
    Task,
    Unpack,
)
from irc.program.strided_copy import Affine, Border, StridedCopy
from irc.program.templates import Template, invalid
from irc.stepping.timing import Cadence, Stepping, Track
from irc.tensor import Array, TensorType

# The commands of all tasks share the device's 4 GiB with the data, so their words are limited.
MAX_WORDS = 1 << 28
_ARRAYS = {
    "manifest": ("uint8", 1),
    "constants": ("uint8", 1),
    "host_constants": ("uint8", 1),
    "templates": ("uint64", 1),
    "offsets": ("uint32", 1),
    "tasks": ("uint32", 2),
}


def load(path: PathLike) -> Contents:
    check_path(path, "file-read")
    try:
        version, arrays = container.read(path)
        program = _with_variants(version, arrays)
        if version == 1:
            program = folded(program)
    except IrcError as refusal:
        raise refusal.at(Location(os.fspath(path))) from None
    for hazard in (h for each in (program, *program.variants) for h in outdated_tasks(each)):
        warn(f"{os.fspath(path)}: {hazard.rule}: {hazard.message}")
    return program


def _with_variants(version: int, arrays: dict[str, Array]) -> Contents:
    """Build a program and its variants for other input shapes from a file's arrays.

    The first shape's arrays have plain names, the second's end in `.1`, and so on.
    """
    groups: dict[str, dict[str, Array]] = defaultdict(dict)
    for key, array in arrays.items():
        name, _, number = key.partition(".")
        groups[number][name] = array
    own = groups.pop("", {})
    runs = own.pop("runs", None)
    manifest = _manifest(version, own)
    numbers = [str(number) for number in range(1, len(groups) + 1)]
    if (manifest.variants, set(numbers), runs is None) != (len(groups), set(groups), not groups):
        raise damaged(f"its arrays are not those of {manifest.variants + 1} shapes")
    if runs is not None:
        own["constants"] = from_runs(own["constants"], runs, len(groups) + 1)
    first, variants = _checked(manifest, own, {}), []
    for number in numbers:
        group = groups[number] | {"constants": first.constants}
        variants.append(_checked(_manifest(version, group), group, first.host_constants))
    program = replace(first, variants=tuple(variants))
    check_variants(program)
    return program


def _checked(
    manifest: schema.Manifest, arrays: dict[str, Array], shared: dict[str, Array]
) -> Contents:
    program = _program(manifest, arrays)
    for name, source in manifest.shared_constants.items():
        if source not in shared:
            raise damaged(f"its first shape has no constant {source!r} to share")
        program.host_constants[name] = shared[source]
    check(program)
    _check_kernels(manifest, program)
    return program


def _program(manifest: schema.Manifest, arrays: dict[str, Array]) -> Contents:
    tasks = iter(_tasks(manifest, arrays))
    sizes = [_type(type).nbytes for type in manifest.host_constants.values()]
    stored = _split(arrays["host_constants"], sizes, "host constants")
    return Contents(
        name=manifest.name,
        target=manifest.target,
        cores=manifest.cores,
        precision=manifest.precision,
        inputs={name: _type(type) for name, type in manifest.inputs.items()},
        outputs={name: _type(type) for name, type in manifest.outputs.items()},
        regions=tuple(Region(r.kind, r.size, r.on_device) for r in manifest.regions),
        steps=tuple(_step(step, tasks) for step in manifest.steps),
        constants=arrays["constants"],
        host_constants={
            name: _host_constant(name, data, type)
            for (name, type), data in zip(manifest.host_constants.items(), stored, strict=True)
        },
        layers=tuple(map(_layer, manifest.layers)),
        allocations=tuple(Allocation(*msgspec.structs.astuple(a)) for a in manifest.allocations),
        stepping=_stepping(manifest.stepping) if manifest.stepping else None,
        rings=tuple(
            RingBuffer(npu.Ring(**ring.attributes), _type(ring.frames), ring.period, ring.region)
            for ring in manifest.rings
        ),
        bgr_inputs=manifest.bgr_inputs,
        measurement=msgspec.convert(manifest.measurement, Measurement | None, from_attributes=True),
    )


def _manifest(version: int, arrays: dict[str, Array]) -> schema.Manifest:
    if {name: (array.dtype.name, array.ndim) for name, array in arrays.items()} != _ARRAYS:
        raise damaged(f"it must hold the arrays {', '.join(_ARRAYS)}, each of its own type")
    try:
        fields = msgspec.json.decode(arrays["manifest"].data, type=dict[str, Any])
        manifest = msgspec.convert(
            migration.from_version_1(fields) if version == 1 else fields, schema.Manifest
        )
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as failure:
        raise damaged(f"its manifest is wrong ({failure})") from None
    if manifest.chip != schema.CHIP:
        message = f"this file is for the chip {manifest.chip[:20]!a}, and irc runs {schema.CHIP}'s"
        raise error("wrong-chip", message)
    return manifest


def _check_kernels(manifest: schema.Manifest, program: Contents) -> None:
    """Check that each compute step stores the kernel and result type that its operator implies.

    irc derives both from the operator, but other runtimes rely on the stored values.
    """
    for number, (stored, step) in enumerate(zip(manifest.steps, program.steps, strict=True)):
        if isinstance(stored, schema.Compute) and isinstance(step, Compute):
            kernel = kernel_of(type(step.op))
            if (stored.kernel, _type(stored.result)) != (kernel, step.result):
                raise invalid(f"step {number} must name the kernel {kernel} and give {step.result}")


def _split(array: Array, sizes: list[int], what: str) -> list[Array]:
    if sum(sizes) != len(array):
        raise damaged(f"its {what} have {len(array)} elements, and the manifest says {sum(sizes)}")
    return np.split(array, np.cumsum(sizes[:-1], dtype=np.int64)) if sizes else []


def _host_constant(name: str, data: Array, type: schema.Type) -> Array:
    try:
        return np.require(data.view(type.dtype.numpy), requirements="A").reshape(type.shape)
    except ValueError:
        raise damaged(f"no array can have the shape of its constant {name!r}") from None


def _tasks(manifest: schema.Manifest, arrays: dict[str, Array]) -> list[Task]:
    table, records = arrays["tasks"], manifest.templates
    submitted = sum(step.tasks for step in manifest.steps if isinstance(step, schema.Batch))
    if table.shape != (submitted, 4):
        raise damaged(f"its batches take {submitted} tasks, and its table is {list(table.shape)}")
    if (table[:, 0] >= len(records)).any() or (table[:, 3] >= len(manifest.task_ops)).any():
        raise damaged("a task has a template or an operator name that the file lacks")
    counts = np.bincount(table[:, 0], minlength=len(records)).tolist()
    if sum(record.words * count for record, count in zip(records, counts, strict=True)) > MAX_WORDS:
        raise damaged(f"its tasks have more than {MAX_WORDS} words")
    codes = _split(arrays["templates"], [record.words for record in records], "templates")
    sizes = [len(record.relocations) * n for record, n in zip(records, counts, strict=True)]
    offsets = _split(arrays["offsets"], sizes, "offsets")
    templates, words = [], []
    for record, count, code, values in zip(records, counts, codes, offsets, strict=True):
        if any(word >= record.words for word, _ in record.relocations):
            raise damaged("a relocation lies outside its task")
        templates.append(Template(code.tobytes(), tuple(map(Relocation._make, record.relocations))))
        words.append(iter(templates[-1].fill(values.reshape(count, len(record.relocations)))))
    batches = (step for step in manifest.steps if isinstance(step, schema.Batch))
    numbers = (number for number, batch in enumerate(batches) for _ in range(batch.tasks))
    return [
        Task(core, manifest.task_ops[op], next(words[kind]), templates[kind].relocations, layer, n)
        for (kind, core, layer, op), n in zip(table.tolist(), numbers, strict=True)
    ]


def _stepping(stepping: schema.Stepping) -> Stepping:
    tracks = {
        name: Track(track.axis, Cadence(track.rate, track.delay, track.lengths))
        for name, track in stepping.tracks.items()
    }
    states = {name: _type(type) for name, type in stepping.states.items()}
    return Stepping(tracks, stepping.clock, states, stepping.sliding)


def _type(type: schema.Type) -> TensorType:
    return TensorType(type.dtype, type.shape, type.format)


def _layer(layer: schema.Layer) -> Layer:
    return Layer(
        name=layer.name,
        origin=layer.origin,
        operator=layer.operator,
        type=_type(layer.result),
        location=layer.location,
        place=layer.place,
        route=layer.route,
        reason=layer.reason,
        useful_macs=layer.useful_macs,
        layout=layer.layout,
        precision=layer.precision,
    )


def _copy(copy: schema.StridedCopy) -> StridedCopy:
    border = None
    if stored := copy.border:
        border = Border(stored.shape, stored.pads, stored.value, _map(stored.loops))
    affine = Affine(*copy.affine) if copy.affine else None
    return StridedCopy(_type(copy.source), copy.dtype, _map(copy.loops), border, copy.table, affine)


def _map(loops: schema.Loops) -> IndexMap:
    return IndexMap.of(loops.digits, loops.offset)


def _step(step: schema.Step, tasks: Iterator[Task]) -> Step:
    match step:
        case schema.Batch(count, every):
            return Batch(tuple(islice(tasks, count)), every)
        case schema.Pack() | schema.Unpack():
            kind = Pack if isinstance(step, schema.Pack) else Unpack
            layout, copy = Layout(step.dtype, step.shape), _copy(step.copy) if step.copy else None
            return kind(step.value, layout, Address(*step.address), step.layer, copy)
        case schema.PackWeights():
            depth, height, width = map(Taps._make, step.taps)
            block = WeightBlock(
                dtype=step.dtype,
                filter_shape=step.filter_shape,
                groups=step.groups,
                taps=(depth, height, width),
                first_kernel=step.first_kernel,
                kernels=step.kernels,
                first_channel=step.first_channel,
                channels=step.channels,
                depthwise=step.depthwise,
            )
            return PackWeights(step.value, block, Address(*step.address), step.layer)
        case schema.Compute(value, _, operator, attributes, inputs, _, layer, address):
            names = tuple(None if operand is None else operand[0] for operand in inputs)
            types = tuple(None if operand is None else _type(operand[1]) for operand in inputs)
            return Compute(
                value,
                decode_op(operator, attributes),
                names,
                types,
                layer,
                address and Address(*address),
            )
        case schema.Copy(source, target, size, layer):
            return Copy(Address(*source), Address(*target), size, layer)
