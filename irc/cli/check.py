"""The `irc check` command, which validates a model without compiling it."""

import warnings

from rich.text import Text

from irc.cli.compiling import load_model
from irc.cli.flags import CompileFlags, Consts, Cuts, Json, Model, Shapes, Starts
from irc.cli.terminal import diagnostic_row, diagnostics_in, show, show_json, show_warning
from irc.report.summary import interface
from irc.report.text import facts, plain, plural


def command(
    file: Model,
    shape: Shapes = None,
    start: Starts = None,
    cut: Cuts = None,
    const: Consts = None,
    json: Json = False,
) -> None:
    """Verify a model, and print every error and warning with its location."""
    with warnings.catch_warnings(record=True) as caught:
        graph = load_model(file, CompileFlags(shape=shape, start=start, cut=cut, const=const))
    for warning in caught:
        show_warning(warning.message)
    operators = sum(bool(node.inputs) for node in graph)
    inputs = {name: str(type) for name, type in graph.inputs.items()}
    outputs = {name: str(type) for name, type in graph.outputs.items()}
    if json:
        described = {"name": graph.name, "operators": operators}
        found = list(map(diagnostic_row, diagnostics_in(warning.message for warning in caught)))
        show_json(
            described | {"inputs": inputs, "outputs": outputs, "errors": [], "warnings": found}
        )
    else:
        detail = plain(f", graph {graph.name} of {plural(operators, 'operator')}")
        show(Text.assemble(plain(f"{file}: "), ("ok", "bold green"), detail))
        show(facts(interface(inputs, outputs)))
