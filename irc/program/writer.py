"""Saves a `Program` as the arrays of a `.npu` file."""

from dataclasses import astuple, replace

import msgspec
import numpy as np

from irc.data.files import PathLike, check_path
from irc.index_map import IndexMap
from irc.ops.registry import encode_op
from irc.program import container, schema
from irc.program.contents import Contents, Layer
from irc.program.kernels import kernel_of
from irc.program.runs import as_runs
from irc.program.steps import Batch, Compute, Copy, Pack, PackWeights, Step, Unpack
from irc.program.strided_copy import StridedCopy
from irc.program.templates import Family, families
from irc.stepping.timing import Stepping
from irc.tensor import Array, DType, TensorType
from irc.version import __version__


def save(program: Contents, path: PathLike) -> None:
    check_path(path, "file-write")
    arrays = {"constants": program.constants, **_arrays(program, {})}
    if program.variants:
        arrays["constants"], arrays["runs"] = as_runs(program.constants, 1 + len(program.variants))
    names = {id(array): name for name, array in program.host_constants.items()}
    for number, variant in enumerate(program.variants, 1):
        shared = {n: names[id(x)] for n, x in variant.host_constants.items() if id(x) in names}
        arrays |= {f"{name}.{number}": x for name, x in _arrays(variant, shared).items()}
    container.write(path, arrays)


def _arrays(program: Contents, shared: dict[str, str]) -> dict[str, Array]:
    """Return the file's arrays for one input shape.

    `shared` maps this shape's host constants to equal ones of the first shape, which are not stored
    again.
    """
    own = {name: x for name, x in program.host_constants.items() if name not in shared}
    program = replace(program, host_constants=own)
    groups = families(program.tasks)
    ops = {op: index for index, op in enumerate(dict.fromkeys(task.op for task in program.tasks))}
    rows = [(0, task.core, task.layer, ops[task.op]) for task in program.tasks]
    table = np.array(rows, np.uint32).reshape(-1, 4)
    for index, family in enumerate(groups):
        table[family.positions, 0] = index
    # Shapes can contain numpy integers, which the JSON encoder does not handle by itself.
    fields = _manifest(program, groups, tuple(ops), shared)
    manifest = msgspec.json.encode(fields, enc_hook=np.generic.item)
    return {
        "manifest": np.frombuffer(manifest, np.uint8),
        "host_constants": _joined(
            [np.frombuffer(array.tobytes(), np.uint8) for array in program.host_constants.values()],
            np.uint8,
        ),
        "templates": _joined([family.template.words for family in groups], np.uint64),
        "offsets": _joined([family.offsets.ravel() for family in groups], np.uint32),
        "tasks": table,
    }


def _joined(parts: list[Array], dtype: type[np.unsignedinteger]) -> Array:
    return np.concatenate([np.empty(0, dtype), *parts], dtype=dtype, casting="unsafe")


def _manifest(
    program: Contents, groups: list[Family], ops: tuple[str, ...], shared: dict[str, str]
) -> schema.Manifest:
    return schema.Manifest(
        producer=f"irc {__version__}",
        name=program.name,
        chip=schema.CHIP,
        target=program.target,
        cores=program.cores,
        precision=program.precision,
        inputs={name: _type(type) for name, type in program.inputs.items()},
        outputs={name: _type(type) for name, type in program.outputs.items()},
        regions=tuple(schema.Region(r.kind, r.size, r.on_device) for r in program.regions),
        host_constants={
            name: _type(TensorType(DType.of(array), array.shape))
            for name, array in program.host_constants.items()
        },
        templates=tuple(
            schema.TemplateEntry(len(family.template.words), family.template.relocations)
            for family in groups
        ),
        task_ops=ops,
        steps=tuple(map(_step, program.steps)),
        layers=tuple(map(_layer, program.layers)),
        allocations=tuple(schema.Allocation(*astuple(entry)) for entry in program.allocations),
        stepping=_stepping(program.stepping) if program.stepping else None,
        rings=tuple(
            schema.Ring(ring.region, ring.period, _type(ring.frames), encode_op(ring.op)[1])
            for ring in program.rings
        ),
        bgr_inputs=program.bgr_inputs,
        measurement=msgspec.convert(
            program.measurement, schema.Measurement | None, from_attributes=True
        ),
        variants=len(program.variants),
        shared_constants=shared,
    )


def _stepping(stepping: Stepping) -> schema.Stepping:
    tracks = {n: schema.Track(t.axis, *astuple(t.cadence)) for n, t in stepping.tracks.items()}
    states = {name: _type(type) for name, type in stepping.states.items()}
    return schema.Stepping(tracks, stepping.clock, states, dict(stepping.sliding))


def _type(type: TensorType) -> schema.Type:
    return schema.Type(type.dtype, type.shape, type.format)


def _layer(layer: Layer) -> schema.Layer:
    return schema.Layer(
        name=layer.name,
        origin=layer.origin,
        operator=layer.operator,
        result=_type(layer.type),
        location=layer.location.encode(errors="replace").decode(),  # A path may not be valid UTF-8.
        place=layer.place,
        route=layer.route,
        reason=layer.reason,
        useful_macs=layer.useful_macs,
        layout=layer.layout,
        precision=layer.precision,
    )


def _copy(copy: StridedCopy) -> schema.StridedCopy:
    border = None
    if copy.border:
        shape, pads, value, map = copy.border
        border = schema.Border(shape, pads, value, _loops(map))
    return schema.StridedCopy(
        _type(copy.source), copy.dtype, _loops(copy.map), border, copy.table, copy.affine
    )


def _loops(map: IndexMap) -> schema.Loops:
    return schema.Loops(map.loops, map.offset)


def _step(step: Step) -> schema.Step:
    match step:
        case Batch(tasks, every):
            return schema.Batch(len(tasks), every)
        case Pack(value, layout, address, layer) | Unpack(value, layout, address, layer):
            copy = _copy(step.copy) if step.copy else None
            kind = schema.Pack if isinstance(step, Pack) else schema.Unpack
            return kind(value, layout.dtype, layout.shape, address, layer, copy)
        case PackWeights(value, block, address, layer):
            return schema.PackWeights(
                value=value,
                dtype=block.dtype,
                filter_shape=block.filter_shape,
                groups=block.groups,
                taps=block.taps,
                first_kernel=block.first_kernel,
                kernels=block.kernels,
                first_channel=block.first_channel,
                channels=block.channels,
                depthwise=block.depthwise,
                address=address,
                layer=layer,
            )
        case Compute(value, op, names, types, layer, address):
            inputs = tuple(
                None if name is None or type is None else (name, _type(type))
                for name, type in zip(names, types, strict=True)
            )
            kernel, result = kernel_of(op.__class__), _type(step.result)
            return schema.Compute(value, kernel, *encode_op(op), inputs, result, layer, address)
        case Copy(source, target, size, layer):
            return schema.Copy(source, target, size, layer)
