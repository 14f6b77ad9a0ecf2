"""Splits a task into pieces along one axis of its output, without changing any output's sum."""

from enum import Enum
from typing import Any

from irc.npu.cubes import Cube, Grid
from irc.npu.layout import channel_alignment
from irc.npu.tasks import (
    MIN_OPERAND_PIXELS,
    ConvSpec,
    ElementwiseSpec,
    PoolSpec,
    Port,
    Spec,
    TaskDescription,
    WindowSpec,
    extents,
)
from irc.npu.weights import depthwise_group
from irc.tensor import ceil_div

# A pitch of this many atoms may overflow a 28-bit register that holds 8 times the pitch.
_FAR_PITCH = 1 << 25


class Along(Enum):
    CHANNELS = "channels"
    ROWS = "rows"
    COLUMNS = "columns"  # Splitting columns leaves gaps between rows, which some units cannot skip.

    def length(self, grid: Grid) -> int:
        if self is Along.CHANNELS:
            return grid.channels
        return grid.height if self is Along.ROWS else grid.width


def grids(spec: Spec) -> dict[Port, Grid]:
    """Return the grid of each feature-map operand. The other ports hold per-channel data."""
    operand = None if isinstance(spec, PoolSpec) else spec.pipeline.ew.operand
    found = {Port.INPUT: spec.input, Port.OUTPUT: spec.output}
    return {**found, Port.OPERAND: operand} if isinstance(operand, Grid) else found


def with_grids(spec: Spec, new: dict[Port, Grid]) -> Spec:
    if Port.OPERAND in new and not isinstance(spec, PoolSpec):
        combine = spec.pipeline.ew._replace(operand=new[Port.OPERAND])
        spec = spec._replace(pipeline=spec.pipeline._replace(ew=combine))
    source, target = new.get(Port.INPUT, spec.input), new.get(Port.OUTPUT, spec.output)
    return spec._replace(input=source, output=target)


def without_gaps(grid: Grid) -> Grid:
    """Return a dense grid of the same shape that keeps the nesting order of surfaces and rows."""
    if grid.height > 1 and grid.surfaces > 1 and grid.row_pitch > grid.surface_pitch:
        return grid._replace(surface_pitch=grid.width, row_pitch=grid.surfaces * grid.width)
    return Grid.dense(grid.dtype, grid.surfaces, grid.height, grid.width)


def gathered(spec: Spec) -> Spec:
    """Return the task as it would be if its operands were first copied into dense cubes."""
    return with_grids(spec, {port: without_gaps(grid) for port, grid in grids(spec).items()})


def strides_far(spec: Spec) -> bool:
    """Whether a pitch might overflow its register. Only a tensor of over 4 GiB can cause that."""
    return any(max(g.surface_pitch, g.row_pitch) >= _FAR_PITCH for g in grids(spec).values())


def cuts(spec: Spec, along: Along) -> range:
    """Return the output indices along an axis at which the task can be split in two."""
    length = along.length(spec.output)
    if along is Along.CHANNELS:
        step = max(channel_alignment(grid.dtype) for grid in grids(spec).values())
        if isinstance(spec, ConvSpec) and spec.depthwise:
            step = depthwise_group(spec.input.dtype)
        return range(step, length, step)
    window = _window(spec, along)
    if window.upsampling > 1:
        return range(0)
    # Every piece must read at least one input, so outputs that read only padding cannot be split
    # off on their own.
    first_live = max(0, ceil_div(window.before - window.span + 1, window.stride))
    past_live = ceil_div(along.length(spec.input) + window.before, window.stride)
    step = 1
    if isinstance(spec, ConvSpec) and Port.OPERAND in grids(spec):
        step = ceil_div(MIN_OPERAND_PIXELS * length, spec.output.area)
    return range(max(first_live + 1, step), min(length - step + 1, past_live), step)


def piece(task: TaskDescription, along: Along, start: int, size: int) -> TaskDescription:
    """Return the task that computes only the `size` outputs from `start` along one axis."""
    spec, refs = task.spec, dict(task.refs)
    ranges = dict.fromkeys(grids(spec), (start, size))
    if along is Along.CHANNELS:
        for port, nbytes in extents(spec).items():
            if port not in ranges:
                refs[port] = refs[port].plus(nbytes // spec.output.channels * start)
        if isinstance(spec, ConvSpec) and not spec.depthwise:
            del ranges[Port.INPUT]
    elif not isinstance(spec, ElementwiseSpec):
        window = _window(spec, along)
        low = start * window.stride - window.before
        high = min(along.length(spec.input), low + (size - 1) * window.stride + window.span)
        ranges[Port.INPUT] = (max(low, 0), high - max(low, 0))
        moved: dict[str, Any] = {along.value: window._replace(before=max(-low, 0))}
        spec = spec._replace(**moved)
    whole = grids(spec)
    cubes = {port: _cut(Cube(whole[port], refs[port]), along, *ranges[port]) for port in ranges}
    refs.update({port: cube.ref for port, cube in cubes.items()})
    return task._replace(spec=with_grids(spec, {p: c.grid for p, c in cubes.items()}), refs=refs)


def _cut(cube: Cube, along: Along, start: int, size: int) -> Cube:
    if along is Along.CHANNELS:
        return cube.channels(start, size)
    if along is Along.ROWS:
        return cube.tile(start, size, 0, cube.grid.width)
    return cube.tile(0, cube.grid.height, start, size)


def _window(spec: Spec, along: Along) -> WindowSpec:
    if isinstance(spec, ElementwiseSpec):
        return WindowSpec()
    return spec.rows if along is Along.ROWS else spec.columns
