"""Drives code generation, and assembles the scheduled tasks and host steps into a `Program`."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import count, groupby

from irc.codegen.allocate import Memory, allocate
from irc.codegen.evidence import unproven
from irc.codegen.fallback import lower_or_fall_back
from irc.codegen.intervals import Span
from irc.codegen.paging import paged
from irc.codegen.plan import Plan, Transfer
from irc.codegen.reuse import reusing
from irc.codegen.schedule import Scheduled, schedule
from irc.diagnostics import IrcError, error
from irc.ir.graph import Graph
from irc.ir.steps import interface, stepping_of
from irc.npu.cubes import Ref
from irc.npu.encoder import encode
from irc.npu.tasks import Spec
from irc.options import MAX_REGION_BYTES, Options, Precision
from irc.program.checks import check
from irc.program.dataflow import CONSTANT, STATE, prove_dataflow
from irc.program.folding import folded
from irc.program.program import Program
from irc.program.steps import (
    Address,
    Batch,
    Copy,
    HostStep,
    Region,
    RegionKind,
    Relocation,
    Step,
    Task,
)
from irc.program.strict import check_strict_rules
from irc.program.templates import ADVICE


def generate(graph: Graph, options: Options, precision: Precision | None) -> Program:
    plan = lower_or_fall_back(graph, options)
    assembly = _Assembly(plan, allocate(plan, options.cores_per_layer), options)
    steps, (inputs, outputs) = tuple(assembly.steps()), interface(graph)
    starts = assembly.memory.starts
    program = Program(
        name=graph.name,
        target=options.target,
        cores=options.cores,
        precision=precision,
        inputs=inputs,
        outputs=outputs,
        regions=assembly.regions(steps),
        steps=steps,
        constants=assembly.memory.constants,
        host_constants=plan.host_constants,
        layers=tuple(plan.layers),
        allocations=assembly.memory.allocations,
        stepping=stepping_of(graph),
        rings=tuple(replace(r, region=starts[buffer].region) for r, buffer in plan.rings.values()),
    )
    prove_dataflow(program, assembly.intents)
    return _checked(folded(program))


def _checked(program: Program) -> Program:
    """Validate the compiler's own output, with the checks that the loader and a board
    session run.
    """
    try:
        check(program)
        check_strict_rules(program)
    except IrcError as refusal:
        fault = refusal.diagnostics[0]
        if fault.rule == "tensor-too-large":  # This is the only check that a valid model can fail.
            raise
        message = fault.message.removesuffix(ADVICE).rstrip(".")
        raise error(fault.rule, f"{message}; this is a fault of the compiler") from None
    return program


class _Assembly:
    def __init__(self, plan: Plan, memory: Memory, options: Options) -> None:
        self.plan, self.memory, self.options = plan, memory, options
        self.intents: dict[Task | HostStep, list[Hashable]] = {}
        sizes = [region.size for region in memory.regions]
        fits = sum(sizes) <= options.address_window and max(sizes, default=0) <= MAX_REGION_BYTES
        if not fits and any(region.kind is RegionKind.STATE for region in memory.regions):
            message = (
                f"a step with state must fit the NPU's addresses, and needs {sum(sizes):,} bytes"
            )
            raise error("address-window", f"{message}; take a shorter step or smaller frames")
        self._batch_numbers = count()
        start = Address(len(memory.regions), 0)
        self.window = None if fits else Span(start, min(options.address_window, MAX_REGION_BYTES))

    def regions(self, steps: Iterable[Step]) -> tuple[Region, ...]:
        if self.window is None:
            return self.memory.regions
        used = max(
            address.offset + step.size
            for step in steps
            if isinstance(step, Copy)
            for address in (step.source, step.target)
            if address.region == self.window.start.region
        )
        on_host = (replace(region, on_device=False) for region in self.memory.regions)
        return (*on_host, Region(RegionKind.WINDOW, used))

    def steps(self) -> Iterator[Step]:
        for section in self.plan.sections:
            for step in section.host:
                yield self._transfer(step) if isinstance(step, Transfer) else step
            for every, phases in groupby(section.phases, lambda phase: phase.every):
                for batch in schedule(list(phases), self.memory, self.options):
                    yield from self._batch(batch, every)

    def _batch(self, batch: list[Scheduled], every: int) -> Iterator[Step]:
        window = self.window
        for part in paged(batch, window, self.memory, self.plan.layers) if window else [batch]:
            if isinstance(part, Copy):
                yield part
            else:
                yield Batch(tuple(self._tasks(part, next(self._batch_numbers))), every)

    def _transfer(self, transfer: Transfer) -> HostStep:
        step = replace(transfer.step, address=self.memory.address(transfer.ref))
        self.intents[step] = [_intent(transfer.ref)]
        return step

    def _tasks(self, batch: list[Scheduled], number: int) -> Iterator[Task]:
        for _, group in groupby(batch, lambda entry: (entry.layer, entry.core)):
            entries = list(group)
            for entry, spec in zip(entries, reusing(e.task for e in entries), strict=True):
                plain = entry.task.spec
                yield self._encoded(
                    entry, spec if self._adds_no_unproven_mode(spec, plain) else plain, number
                )

    def _adds_no_unproven_mode(self, spec: Spec, plain: Spec) -> bool:
        return spec is plain or unproven([spec], self.options) == unproven([plain], self.options)

    def _encoded(self, entry: Scheduled, spec: Spec, batch: int) -> Task:
        template, addresses = encode(spec), entry.addresses
        words = template.filled({port: address.offset for port, address in addresses.items()})
        holes = template.holes
        relocations = tuple(Relocation(hole.word, addresses[hole.port].region) for hole in holes)
        origin = self.plan.layers[entry.layer].origin
        task = Task(entry.core, origin, words, relocations, entry.layer, batch)
        self.intents[task] = [_intent(entry.task.refs[hole.port]) for hole in holes]
        return task


def _intent(ref: Ref) -> Hashable:
    return CONSTANT if ref.buffer.fill else STATE if ref.buffer.is_state else ref.buffer
