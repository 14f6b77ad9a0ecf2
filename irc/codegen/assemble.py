"""From a lowered graph to a `Program`."""

from collections.abc import Iterator
from dataclasses import replace

from irc.codegen.allocate import Memory, allocate
from irc.codegen.intervals import Span
from irc.codegen.lower import lower
from irc.codegen.paging import paged
from irc.codegen.plan import Plan, Transfer
from irc.codegen.reuse import with_reuse
from irc.codegen.schedule import Scheduled, schedule
from irc.ir.graph import Graph
from irc.npu.encoder import encode
from irc.options import Options, Precision
from irc.program.program import Program
from irc.program.steps import Address, Batch, Copy, Region, RegionKind, Relocation, Step, Task


def generate(graph: Graph, options: Options, precision: Precision | None) -> Program:
    plan = lower(graph, options)
    memory = allocate(plan, options.cores_per_layer)
    regions, window = memory.regions, None
    if sum(region.size for region in regions) > options.address_window:
        window = Span(Address(len(regions), 0), options.address_window)
        on_host = (replace(region, on_device=False) for region in regions)
        regions = (*on_host, Region(RegionKind.WINDOW, window.size))
    return Program(
        name=graph.name,
        target=options.target,
        cores=options.cores,
        precision=precision,
        inputs=graph.inputs,
        outputs=graph.outputs,
        regions=regions,
        steps=tuple(_steps(plan, memory, window, options)),
        constants=memory.constants,
        host_constants=plan.host_constants,
        layers=tuple(plan.layers),
        allocations=memory.allocations,
    )


def _steps(plan: Plan, memory: Memory, window: Span | None, options: Options) -> Iterator[Step]:
    for section in plan.sections:
        for step in section.host:
            yield (
                replace(step.step, address=memory.address(step.ref))
                if isinstance(step, Transfer)
                else step
            )
        for batch in schedule(section.phases, memory, options.cores_per_layer):
            for part in paged(batch, window, plan.layers) if window else [batch]:
                if isinstance(part, Copy):
                    yield part
                else:
                    yield Batch(tuple(_encoded(task, plan) for task in with_reuse(part, options)))


def _encoded(task: Scheduled, plan: Plan) -> Task:
    template = encode(task.spec)
    words = template.filled({port: address.offset for port, address in task.addresses.items()})
    relocations = (
        Relocation(hole.word, task.addresses[hole.port].region) for hole in template.holes
    )
    return Task(task.core, plan.layers[task.layer].origin, words, tuple(relocations), task.layer)
