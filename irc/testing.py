"""Graph tests in a few lines: compare with the reference, or expect a named rule."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from irc.apps.jit import shapes_of
from irc.compiler import compile_with, options_of
from irc.diagnostics import Diagnostic, IrcError, listing
from irc.ir.graph import Graph, check_is_graph
from irc.runtime.session import Session, check_device
from irc.tensor import Array
from irc.verification.compare import Reference
from irc.verification.input_kinds import expected_inputs

__all__ = ["assert_matches_reference", "refused"]
__tracebackhide__ = True  # pytest then shows the caller's line, not ours


def assert_matches_reference(
    graph: Graph,
    inputs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    device: str = "simulator",
    seed: int = 0,
    **options: Any,
) -> dict[str, Array]:
    """Compile with `options`, run, and compare with `irc.evaluate`. Returns the outputs.

    Without `inputs` they are random, from `seed`. `tolerance` is a relative L2 error; by default
    it follows the dtypes and the precision, and integers must be exact but for near ties.
    """
    check_is_graph(graph)
    check_device(device)
    checked = options_of(options)
    if isinstance(inputs, Mapping):
        checked = replace(checked, shapes=shapes_of(graph, inputs, checked))
    reference = Reference(graph, checked, tolerance)
    program = compile_with(graph, checked, options.get("dump_dir"))
    given = expected_inputs(graph, program.inputs, seed) if inputs is None else inputs
    with Session(program, device) as session:
        outputs = session.run(given)
    if wrong := [found for found in reference.compare(given, outputs) if not found.passed]:
        source = f"random inputs of seed {seed}" if inputs is None else "the given inputs"
        lines = [f"{graph.name} on {session.device} differs from the reference, for {source}"]
        lines += map(str, wrong)
        lines += filter(None, [reference.first_departure(wrong[0].name, given, session.device)])
        raise AssertionError("\n  ".join(lines))
    return outputs


@contextmanager
def refused(rule: str) -> Iterator[list[Diagnostic]]:
    """Expect the block to break `rule`. Afterwards the list holds that rule's diagnostics."""
    found: list[Diagnostic] = []
    try:
        yield found
    except IrcError as refusal:
        found += (diagnostic for diagnostic in refusal.diagnostics if diagnostic.rule == rule)
        if not found:
            rules = listing(dict.fromkeys(d.rule for d in refusal.diagnostics), "and")
            raise AssertionError(f"expected a refusal by {rule}, not {rules}:\n{refusal}") from None
    else:
        raise AssertionError(f"expected a refusal by {rule}, but nothing was refused")
