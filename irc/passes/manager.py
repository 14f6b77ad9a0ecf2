"""Running passes: each is timed, its result verified, and on request dumped."""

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
from irc.passes.precision.kept_layers import with_layers_followed, with_layers_named
from irc.passes.rewrite import Pass, PassContext


class PassFailure(Exception):
    """A fault in irc itself: the pass `name` broke on `graph`."""

    def __init__(self, name: str, graph: Graph) -> None:
        super().__init__(f"the pass {name} failed")
        self.name = name
        self.graph = graph


def run_passes(
    graph: Graph, passes: Iterable[Pass], context: PassContext, dump_dir: PathLike | None = None
) -> Iterator[PassRecord]:
    options = context.options
    dumps = None if dump_dir is None else Dumps(dump_dir, options.dump_changed)
    if dumps:
        dumps.write("input", graph)
    options = with_layers_named(options, graph)
    for step in passes:
        start = time.perf_counter()
        try:
            after = step.run(graph, replace(context, options=options)).with_facts_of(graph)
            seconds = time.perf_counter() - start
        except (IrcError, MemoryError):
            raise
        except Exception as fault:
            raise PassFailure(step.name, graph) from fault
        if after is not graph:
            try:
                verify(after)
            except IrcError as fault:
                raise PassFailure(step.name, graph) from fault
        if dumps:
            dumps.write(step.name, after)
        yield PassRecord(step.name, step.accuracy, seconds, graph, after)
        options = with_layers_followed(options, graph, after)
        graph = after


def select(names: Iterable[str], known: Sequence[Pass]) -> list[Pass]:
    """The passes of these names in this order, each after those that it requires."""
    by_name = {step.name: step for step in known}
    needs: nx.Graph[str] = nx.from_dict_of_lists(
        {s.name: [r.name for r in s.requires] for s in known}, nx.DiGraph
    )
    chosen: list[str] = []
    for name in names:
        if name not in by_name:
            raise error("unknown-pass", f"there is no pass {name}{suggestion(name, by_name)}")
        *required, _ = nx.dfs_postorder_nodes(needs, name)
        chosen += [*(other for other in required if other not in chosen), name]
    return [by_name[name] for name in chosen]


def misordered(passes: Sequence[Pass]) -> list[tuple[str, str]]:
    """Each pass that is not run before another that declares so, with that other.

    A pass that runs twice counts from its first run.
    """
    names = [step.name for step in passes]
    order: nx.DiGraph[str] = nx.path_graph(dict.fromkeys(names), nx.DiGraph)
    return [
        (earlier, step.name)
        for step in passes
        for earlier in (*(required.name for required in step.requires), *step.after)
        if earlier not in nx.ancestors(order, step.name)
    ]
