"""Validates a program, so that running it cannot go outside its arrays and memory regions."""

import math

import numpy as np

from irc.data.limits import check_tensor_size
from irc.diagnostics import IrcError
from irc.index_map import IndexMap
from irc.npu.layout import ATOM, MAX_RANK
from irc.npu.registers import ADDRESS_SPACE
from irc.npu.weights import WeightBlock, depthwise_group, kernel_group
from irc.ops import npu
from irc.ops.npu.state import CLOCK
from irc.options import CORES, Driver
from irc.program.contents import Contents
from irc.program.reach import reaches
from irc.program.state_checks import state_faults
from irc.program.steps import (
    ON_DEMAND,
    Address,
    Batch,
    Compute,
    Copy,
    HostStep,
    Pack,
    PackWeights,
    RegionKind,
    Unpack,
)
from irc.program.strided_copy import BYTES, FLOATS, StridedCopy
from irc.program.templates import invalid
from irc.tensor import DType, TensorType

_SLACK = 16 << 20  # A region may be at most twice as large as its used part, plus this many bytes.


def check(program: Contents) -> None:
    checker = _Checker(program)
    checker.check_header()
    checker.check_tasks()
    for number, step in enumerate(program.steps):
        if not isinstance(step, Batch):
            checker.subject = f"step {number}"
            checker.check_host_step(step)
    checker.check_rings()
    checker.check_outputs_and_usage()


class _Checker:
    def __init__(self, program: Contents) -> None:
        self.program = program
        self.subject = "the program"
        constants = program.host_constants.items()
        self.values = {name: TensorType(DType.of(array), array.shape) for name, array in constants}
        self.unread: set[str] = set()
        self.used = [0] * len(program.regions)

    def refusal(self, fault: str) -> IrcError:
        return invalid(f"{self.subject} {fault}")

    def require(self, holds: object, fault: str) -> None:
        if not holds:
            raise self.refusal(fault)

    def check_header(self) -> None:
        program, regions = self.program, self.program.regions
        self.require(1 <= program.cores <= CORES, f"asks for {program.cores} of {CORES} cores")
        mapped = sum(region.size for region in regions if region.on_device)
        self.require(mapped <= ADDRESS_SPACE, f"maps {mapped} bytes, and the NPU reaches 4 GiB")
        stored = [region.size for region in regions if region.kind is RegionKind.CONSTANTS]
        self.require(
            stored in ([], [len(program.constants)]),
            f"has {len(program.constants)} bytes of constants for regions of {stored} bytes",
        )
        for name, type in program.inputs.items():
            self.define(name, type)
        if fault := next(state_faults(program), None):
            raise self.refusal(fault)
        if program.stepping and program.stepping.clock:
            self.define(program.stepping.clock, CLOCK)
        for entry in program.allocations:
            self.subject = f"the allocation {entry.name!r}"
            self.require(entry.region < len(regions), f"has no region {entry.region}")
            for layer in (entry.first_layer, entry.last_layer):
                self.require(0 <= layer < len(program.layers), f"has no layer {layer}")
            self.check_range(Address(entry.region, entry.offset), entry.size, writes=False)
        # Reset the usage, because an allocation entry alone does not count as use.
        self.used = [0] * len(regions)

    def check_tasks(self) -> None:
        program = self.program
        cores = program.cores if program.target is Driver.RKNPU else 1
        for number, task in enumerate(program.tasks):
            if task.core >= cores or task.layer >= len(program.layers):
                self.subject = f"task {number}"
                raise self.refusal(f"has core {task.core} and layer {task.layer}: no such pair")
        for reach in reaches(program.tasks):
            self.subject = f"task {reach.task} ({program.tasks[reach.task].op!r})"
            self.check_range(reach.address, reach.size, reach.writes)
            self.require(
                not reach.size or program.regions[reach.address.region].on_device,
                "addresses a region that is not on the device",
            )

    def check_rings(self) -> None:
        """Check that every access to a ring stays inside its region in all steps of the period."""
        rings = {ring.region: ring for ring in self.program.rings}
        spans: list[tuple[Address, int, int, bool]] = []
        for step in self.program.steps if rings else ():
            if isinstance(step, Batch):
                spans += [(r.address, r.size, step.every, r.writes) for r in reaches(step.tasks)]
            elif isinstance(step, Unpack):
                spans.append((step.address, step.layout.nbytes, 1, False))
            elif not isinstance(step, Compute):
                written = [step.source, step.target] if isinstance(step, Copy) else [step.address]
                self.require(rings.keys().isdisjoint(a.region for a in written), "packs a ring")
        self.subject = "a later step"
        for (region, offset), size, every, writes in spans:
            if ring := rings.get(region):
                shifts = [ring.shift(-1) if every % ring.period else 0]
                if every == ON_DEMAND:
                    shifts = [(frame - writes) * ring.frame_bytes for frame in (0, ring.length - 1)]
                for shift in shifts:
                    self.check_range(Address(region, offset + shift), size, writes=False)

    def check_host_step(self, step: HostStep) -> None:
        self.require(step.layer < len(self.program.layers), f"has no layer {step.layer}")
        match step:
            case Pack(name, layout, address) | Unpack(name, layout, address):
                self.require(len(layout.shape) <= MAX_RANK, f"has more than {MAX_RANK} axes")
                self.require(address.offset % ATOM == 0, f"is not aligned to {ATOM} bytes")
                type = TensorType(layout.dtype, layout.shape)
                check_tensor_size(type, self.subject)
                self.check_range(address, layout.nbytes, writes=isinstance(step, Pack))
                self.check_transfer(step, type)
            case PackWeights(name, block, address):
                self.require(_is_valid_block(block), "packs a block that its filter does not have")
                self.require(address.offset % ATOM == 0, f"is not aligned to {ATOM} bytes")
                self.check_range(address, block.nbytes, writes=True)
                self.read(name, TensorType(block.dtype, block.filter_shape), widens=True)
            case Compute(name, op, inputs, types):
                for operand, expected in zip(inputs, types, strict=True):
                    if operand is not None and expected is not None:
                        check_tensor_size(expected, self.subject)
                        self.read(operand, expected)
                self.require(any(types), f"runs {op.name} on nothing")
                if step.address:
                    self.check_range(step.address, step.layout.nbytes, writes=True)
                else:
                    self.define(name, step.result)
                self.unread.update([] if isinstance(op, npu.Stateful) else [name])
            case Copy(source, target, size):
                self.check_range(source, size, writes=False)
                self.check_range(target, size, writes=True)

    def check_transfer(self, step: Pack | Unpack, stored: TensorType) -> None:
        copy = step.copy
        if copy:
            self.check_copy(copy)
        if isinstance(step, Unpack):
            if copy:
                self.require_fit(stored, copy.source)
            self.define(step.value, copy.result if copy else stored)
            self.unread.update([step.value] if copy else [])
        elif copy:
            self.read(step.value, copy.source)
            self.require_fit(copy.result, stored, widens=True)
        else:
            self.read(step.value, stored, widens=True)

    def check_copy(self, copy: StridedCopy) -> None:
        source, dtype = copy.source, copy.dtype
        check_tensor_size(source, self.subject)
        self.check_map(copy.map, source.size)
        if border := copy.border:
            ranks_agree = len(border.pads) == len(border.shape) > 0
            fits = ranks_agree and math.prod(border.shape) == copy.map.size
            self.require(fits and border.is_modest, "has a border that does not suit its copy")
            check_tensor_size(TensorType(dtype, border.padded_shape), self.subject)
            self.check_map(border.map, math.prod(border.padded_shape))
            value = np.array(border.value)
            self.require(
                value.shape in ((), border.shape[1:2]), "pads too few or too many channels"
            )
            is_exact = np.array_equal(dtype.widen(dtype.narrow(value)), value)
            self.require(is_exact, f"pads with {border.value}, which is no {dtype}")
        if copy.table:
            columns, rest = divmod(len(copy.table), 256 * dtype.itemsize)
            fits = source.dtype in BYTES and not (rest or copy.affine or source.size % columns)
            self.require(fits, f"has a table that does not suit {source}")
        elif copy.affine:
            copy.conversion.result_type([source])
        else:
            casts = dtype is source.dtype or {dtype, source.dtype} <= {*FLOATS}
            self.require(casts, f"casts {source.dtype} to {dtype}")

    def check_map(self, map: IndexMap, size: int) -> None:
        first, last = map.reach
        self.require(first >= 0 and last < size, f"reads elements {first} to {last} of {size}")

    def check_outputs_and_usage(self) -> None:
        """Check the outputs, and refuse unused values and oversized regions.

        Otherwise a small hostile file could make the runtime allocate a lot of memory.
        """
        self.subject = "the program"
        for name, type in self.program.outputs.items():
            check_tensor_size(type, f"the output {name}")
            self.read(name, type)
        self.require(not self.unread, f"computes {sorted(self.unread)} and never uses it")
        for region, used in zip(self.program.regions, self.used, strict=True):
            self.require(
                region.kind is RegionKind.CONSTANTS or region.size <= 2 * used + _SLACK,
                f"has a {region.kind} region of {region.size} bytes and uses {used} of them",
            )

    def check_range(self, address: Address, size: int, writes: bool) -> None:
        if not size:
            return
        index, offset = address
        self.require(index < len(self.used), f"addresses region {index}, which does not exist")
        region = self.program.regions[index]
        self.require(
            offset >= 0 and offset + size <= region.size,
            f"reaches bytes {offset} to {offset + size} of a {region.kind} region of {region.size}",
        )
        self.require(not (writes and region.kind is RegionKind.CONSTANTS), "writes to constants")
        self.used[index] = max(self.used[index], offset + size)

    def define(self, name: str, type: TensorType) -> None:
        self.require(name not in self.values, f"defines {name!r} twice")
        self.require(type.is_static, f"makes {name!r} a {type}")
        check_tensor_size(type, repr(name))
        self.values[name] = type

    def read(self, name: str, expected: TensorType, widens: bool = False) -> None:
        self.require(name in self.values, f"needs {name!r}, which nothing before it makes")
        self.require_fit(self.values[name], expected, widens)
        self.unread.discard(name)

    def require_fit(self, found: TensorType, expected: TensorType, widens: bool = False) -> None:
        fits = np.can_cast(found.dtype.numpy, expected.dtype.numpy, "safe" if widens else "no")
        self.require(fits and found.size == expected.size, f"needs {expected}, not {found}")


def _is_valid_block(block: WeightBlock) -> bool:
    kernels, group_channels, *extents = block.filter_shape
    group = (depthwise_group if block.depthwise else kernel_group)(block.dtype)
    return (
        all(taps.slice.stop <= extent for taps, extent in zip(block.taps, extents, strict=True))
        and kernels % block.groups == 0
        and block.first_kernel < kernels
        and block.kernels % group == 0
        and (not block.depthwise or block.channels == block.kernels)
        and (not block.depthwise or group_channels == block.taps[0].length == 1)
    )
