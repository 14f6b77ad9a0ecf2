"""Helpers for users' tests: compare a compiled graph with the reference, or expect an error."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from irc.apps.jit import shapes_of
from irc.compiler import compile_with, options_of
from irc.diagnostics import Diagnostic, IrcError, listing
from irc.ir.graph import Graph, check_is_graph
from irc.passes.precision.input_kinds import expected_inputs
from irc.runtime.session import Session, check_device
from irc.tensor import Array
from irc.verification.compare import Reference

__all__ = ["assert_matches_reference", "refused"]
__tracebackhide__ = True  # This hides our frames from pytest's tracebacks.


def assert_matches_reference(
    graph: Graph,
    inputs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    device: str = "simulator",
    seed: int = 0,
    **options: Any,
) -> dict[str, Array]:
    """Compile `graph` with `options`, run it, compare with `irc.evaluate`, and return the outputs.

    If `inputs` is omitted, random ones are drawn from `seed`. `tolerance` is a relative L2 error,
    and by default depends on the dtypes and the precision. Integer outputs must be exact, except
    where rounding can flip a near tie, as in an ArgMax.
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
    """Assert that the block raises the error `rule`, and yield a list for its diagnostics."""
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
