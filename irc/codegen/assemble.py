"""Drives code generation, and assembles the scheduled tasks and host steps into a `Program`."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import count, groupby

from irc.codegen.allocate import Memory, allocate
from irc.codegen.evidence import unproven
from irc.codegen.lower import lower
from irc.codegen.paging import Pager
from irc.codegen.plan import HostWork, LayerPhase, Plan
from irc.codegen.reuse import reusing
from irc.codegen.schedule import Scheduled, schedule
from irc.diagnostics import IrcError, error
from irc.ir.graph import Graph
from irc.ir.steps import interface, stepping_of
from irc.npu.cubes import Ref
from irc.npu.encoder import encode
from irc.npu.tasks import Spec, TaskDescription
from irc.options import Options, Precision
from irc.program.checks import check
from irc.program.dataflow import CONSTANT, STATE, prove_dataflow
from irc.program.folding import folded
from irc.program.program import Program
from irc.program.steps import (
    Batch,
    Copy,
    HostStep,
    Relocation,
    Step,
    Task,
)
from irc.program.strict import check_strict_rules
from irc.program.templates import ADVICE


def generate(graph: Graph, options: Options, precision: Precision | None) -> Program:
    plan = lower(graph, options)
    memory = allocate(plan, options.cores_per_layer)
    assembly = _Assembly(plan, memory, options)
    steps, (inputs, outputs) = tuple(assembly.steps()), interface(graph)
    program = Program(
        name=graph.name,
        target=options.target,
        cores=options.cores,
        precision=precision,
        inputs=inputs,
        outputs=outputs,
        regions=assembly.pager.regions(),
        steps=steps,
        constants=memory.constants,
        host_constants=plan.host_constants,
        layers=tuple(plan.layers),
        allocations=memory.allocations,
        stepping=stepping_of(graph),
        rings=tuple(replace(r, region=memory.starts[b].region) for r, b in plan.rings.values()),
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
        self.pager = Pager(memory, plan.layers, options.address_window)
        self._batch_numbers = count()

    def steps(self) -> Iterator[Step]:
        for _, turn in sorted(self.plan.turns.items()):
            yield from (self._host_step(work) for work in turn if isinstance(work, HostWork))
            phases = (work for work in turn if isinstance(work, LayerPhase))
            for every, group in groupby(phases, lambda phase: phase.every):
                for part in self.pager.paged(schedule(list(group), self.memory, self.options)):
                    yield part if isinstance(part, Copy) else Batch(tuple(self._tasks(part)), every)

    def _host_step(self, work: HostWork) -> HostStep:
        if work.ref is None:
            return work.step
        step = replace(work.step, address=self.memory.address(work.ref))
        self.intents[step] = [_intent(work.ref)]
        return step

    def _tasks(self, batch: list[Scheduled]) -> Iterator[Task]:
        number = next(self._batch_numbers)
        for _, group in groupby(batch, lambda entry: (entry.layer, entry.core)):
            entries = list(group)
            for entry, spec in zip(entries, reusing(e.task for e in entries), strict=True):
                yield self._encoded(entry, self._if_proven(spec, entry.task), number)

    def _if_proven(self, spec: Spec, task: TaskDescription) -> Spec:
        """Return `spec`, which may reuse the CBUF, or the task's own if that is better proven."""
        if spec is task.spec:
            return spec
        needed = unproven([[task._replace(spec=spec)]], self.options)
        return spec if needed <= unproven([[task]], self.options) else task.spec

    def _encoded(self, entry: Scheduled, spec: Spec, batch: int) -> Task:
        template, addresses = encode(spec), entry.addresses
        words = template.filled({port: address.offset for port, address in addresses.items()})
        relocations = tuple(Relocation(h.word, addresses[h.port].region) for h in template.holes)
        origin = self.plan.layers[entry.layer].origin
        task = Task(entry.core, origin, words, relocations, entry.layer, batch)
        self.intents[task] = [_intent(entry.task.refs[hole.port]) for hole in template.holes]
        return task


def _intent(ref: Ref) -> Hashable:
    return CONSTANT if ref.buffer.fill else STATE if ref.buffer.is_state else ref.buffer
