"""The `irc opt` command, which runs chosen passes and prints or saves the graph."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from rich.text import Text
from typer import Argument, Option

from irc.cli.compiling import ModelFile
from irc.cli.files import check_outputs, write_text
from irc.cli.flags import READING_FLAGS, CompileFlags, Json, Seed, usage, with_compile_flags
from irc.cli.terminal import note, progress, show, show_json, show_lines, write
from irc.compiler import pass_context
from irc.frontend import is_imported
from irc.ir.graph import Graph
from irc.ir.printer import format_constant, is_short
from irc.ir.record import PassRecord
from irc.ir.save import save, weights_path
from irc.ir.shapes import bind_shapes, require_static
from irc.ops.sources import Const
from irc.passes.manager import passes_of, run_passes, select
from irc.passes.pipeline import PIPELINE
from irc.passes.rewrite import Stage
from irc.report.dot import to_dot
from irc.report.pass_diff import brief_constant, graph_diff
from irc.report.text import Table, duration, plain
from irc.verification.compare import PassChecker


@with_compile_flags
def command(
    flags: CompileFlags,
    file: Annotated[
        Path | None, Argument(metavar="FILE", help="A .ir, .onnx or .pt2 file.")
    ] = None,
    passes: Annotated[
        list[str] | None, Option(metavar="A,B", help="The passes to run, or none, or all.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUT.ir", help="Save the graph and its weights."),
    ] = None,
    list_passes: Annotated[bool, Option("--list-passes", help="List the passes in order.")] = False,
    print_after: Annotated[
        list[str] | None, Option(metavar="NAME|all", help="Print the graph after a pass.")
    ] = None,
    diff: Annotated[bool, Option("--diff", help="Print only what each pass changed.")] = False,
    timing: Annotated[bool, Option("--timing", help="Time each pass.")] = False,
    verify_each: Annotated[
        bool, Option("--verify-each", help="Compare values before and after each pass.")
    ] = False,
    seed: Seed = 0,
    dot: Annotated[bool, Option("--dot", help="Give the graph as Graphviz DOT.")] = False,
    json: Json = False,
) -> None:
    """Run passes, and print the graph."""
    if list_passes:
        return _list_passes(json)
    if file is None:
        raise usage("opt needs a FILE, or --list-passes")
    observes = print_after or diff or timing or verify_each or dot
    only_reads = flags.given().keys() <= set(READING_FLAGS)
    converts = is_imported(file) and output and only_reads and not observes
    chosen = _chosen(passes or ["none" if converts else "all"])
    watched = _watched(print_after or [], chosen)
    source = ModelFile.read(file, flags)
    weights = None if dot or not output else weights_path(output)
    check_outputs([output, weights], source.files())
    # Binding no shapes still resolves the deferred operators whose shapes are already known.
    graph = bind_shapes(source.graph, {})
    rows = []
    with source.reproducing():
        for record in _records(graph, chosen, source, seed if verify_each else None):
            graph = record.after
            rows.append(_row(record, diff, record.name in watched))
    if verify_each:
        note("every pass kept the values within what it declares")
    if output and dot:
        write_text(output, to_dot(graph))
    elif output:
        save(graph, output)
    if json:
        return show_json({"passes": rows, "graph": None if output else _graph_text(graph, dot)})
    for row in rows:
        show_lines(_pass_lines(row))
    if not (output or diff or print_after):
        write(_graph_text(graph, dot))
    if timing:
        note(_timing_table(rows))
    return None


def _names(items: list[str], nothing: str) -> list[str]:
    names = (name.strip() for item in items for name in item.split(","))
    return [name for name in names if name not in ("", nothing)]


def _chosen(items: list[str]) -> list[Stage]:
    names = _names(items, "none")
    return PIPELINE if names == ["all"] else select(names, PIPELINE)


def _watched(items: list[str], chosen: list[Stage]) -> set[str]:
    names, running = _names(items, ""), {step.name for step in passes_of(chosen)}
    for name in set(names) - running - {"all"}:
        select([name], PIPELINE)  # This raises, with a suggestion, if no pass has that name.
        raise usage(f"--print-after names {name}, which is not among the passes to run")
    return running if "all" in names else set(names)


def _records(
    graph: Graph, passes: list[Stage], source: ModelFile, seed: int | None
) -> Iterator[PassRecord]:
    """Run the passes, writing dumps if the flags ask.

    If `seed` is given, each pass's results are also checked on random inputs.
    """
    if seed is not None:
        require_static(graph)
    checker = None if seed is None else PassChecker(graph, source.options, seed)
    with progress("running passes") as advance:
        options = replace(source.options, progress=advance)
        records = run_passes(graph, passes, pass_context(options), source.flags.dump_dir)
        for done, record in enumerate(records, 1):
            if checker:
                checker.check(record)
            advance(done, len(passes_of(passes)))
            yield record


def _row(record: PassRecord, diff: bool, printed: bool) -> dict[str, Any]:
    row = {
        "name": record.name,
        "accuracy": str(record.accuracy),
        "changed": record.changed,
        "nodes": len(record.after),
        "seconds": record.seconds,
    }
    if diff:
        row["diff"] = [hunk._asdict() for hunk in graph_diff(record.before, record.after)]
    if printed:
        row["graph"] = record.after.to_text(_for_reading)
    return row


def _pass_lines(row: dict[str, Any]) -> Iterator[Text]:
    if row.get("diff"):
        yield plain(f"@@ {row['name']} ({row['accuracy']})", "bold cyan")
    for hunk in row.get("diff", ()):
        yield from (plain(f"- {line}", "red") for line in hunk["removed"])
        yield from (plain(f"+ {line}", "green") for line in hunk["added"])
    if "graph" in row:
        yield plain(
            f"// after {row['name']}{'' if row['changed'] else ' (no change)'}", "bold cyan"
        )
        yield from map(plain, row["graph"].splitlines())


def _graph_text(graph: Graph, dot: bool) -> str:
    """Format the graph as DOT or as .ir text. On a terminal, long constants are elided."""
    if dot:
        return to_dot(graph)
    return graph.to_text(_for_reading) if sys.stdout.isatty() else str(graph)


def _for_reading(const: Const) -> str:
    return format_constant(const) if is_short(const) else brief_constant(const)


def _timing_table(rows: list[dict[str, Any]]) -> Table:
    cells = [
        (row["name"], duration(row["seconds"] * 1e6), str(row["nodes"]) if row["changed"] else "")
        for row in rows
    ]
    total = ("total", duration(sum(row["seconds"] for row in rows) * 1e6), "")
    return Table(("pass", ">time", ">nodes, if changed"), [*cells, total])


def _list_passes(json: bool) -> None:
    rows = [
        {
            "name": step.name,
            "stage": stage.name,
            "accuracy": str(step.accuracy),
            "summary": step.summary,
        }
        for stage in PIPELINE
        for step in stage.passes
    ]
    if json:
        show_json(rows)
    else:
        show(
            Table(
                ("pass", "stage", "accuracy", "what it does"), (list(row.values()) for row in rows)
            )
        )
