"""Runs passes: times each one, verifies its result, and dumps it on request."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import networkx as nx

from irc.data.files import PathLike
from irc.diagnostics import IrcError, error, suggestion
from irc.ir.graph import Graph
from irc.ir.record import PassRecord
from irc.ir.verify import verify
from irc.passes.dumps import Dumps
from irc.passes.precision.kept_layers import with_kept_layers
from irc.passes.rewrite import Pass, PassContext, Stage


class PassFailure(Exception):
    """An internal error: the pass `name` crashed on `graph`, or made an invalid graph of it."""

    def __init__(self, name: str, graph: Graph) -> None:
        super().__init__(f"the pass {name} failed")
        self.name = name
        self.graph = graph


def run_passes(
    graph: Graph, stages: Iterable[Stage], context: PassContext, dump_dir: PathLike | None = None
) -> Iterator[PassRecord]:
    """Run the stages, and yield a record for every pass.

    A skipped pass is recorded as unchanged.
    """
    dumps = None if dump_dir is None else Dumps(dump_dir, context.options.dump_changed)
    graph = with_kept_layers(graph, context.options)
    if dumps:
        dumps.write("input", graph)
    for stage in stages:
        applies = stage.applies(graph, context.options)
        for step in stage.passes:
            record = PassRecord(step.name, step.accuracy, 0, graph, graph)
            record = _run(step, graph, context) if applies else record
            graph = record.after
            if dumps:
                dumps.write(step.name, graph)
            yield record


def _run(step: Pass, graph: Graph, context: PassContext) -> PassRecord:
    start = time.perf_counter()
    try:
        after = step.run(graph, context)
    except (IrcError, MemoryError):
        raise
    except Exception as fault:
        raise PassFailure(step.name, graph) from fault
    seconds = time.perf_counter() - start
    if after is not graph:
        try:
            verify(after)
        except IrcError as fault:
            raise PassFailure(step.name, graph) from fault
    return PassRecord(step.name, step.accuracy, seconds, graph, after)


def passes_of(stages: Iterable[Stage]) -> list[Pass]:
    return [step for stage in stages for step in stage.passes]


def select(names: Iterable[str], stages: Sequence[Stage]) -> list[Stage]:
    """Return the named passes in the given order, each preceded by the passes that it requires.

    Each is returned as a stage of its own, with the condition of the first stage that contains it.
    """
    alone = {p.name: replace(stage, passes=[p]) for stage in stages[::-1] for p in stage.passes}
    needs: nx.Graph[str] = nx.from_dict_of_lists(
        {p.name: [r.name for r in p.requires] for p in passes_of(stages)}, nx.DiGraph
    )
    chosen: list[str] = []
    for name in names:
        if name not in alone:
            raise error("unknown-pass", f"there is no pass {name}{suggestion(name, alone)}")
        *required, _ = nx.dfs_postorder_nodes(needs, name)
        chosen += [*(other for other in required if other not in chosen), name]
    return [alone[name] for name in chosen]
