"""The `irc compile` command, which writes a .npu file and optionally a report."""

from pathlib import Path
from typing import Annotated

from typer import Option

from irc.cli.compiling import ModelFile
from irc.cli.files import check_outputs, write_report
from irc.cli.flags import CompileFlags, Json, Model, Report, with_compile_flags
from irc.cli.terminal import show, show_json
from irc.data.files import written_together
from irc.ir.record import PassRecord
from irc.program.sharing import combined
from irc.report.summary import summary_view
from irc.report.text import facts


@with_compile_flags
def command(
    file: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.npu", help="The program.")],
    flags: CompileFlags,
    report: Report = None,
    json: Json = False,
) -> None:
    """Compile a model to a .npu file."""
    source, *others = ModelFile.read_each(file, flags)
    check_outputs([output, report], source.files())
    records: list[PassRecord] = []
    program = combined(
        [source.compile(records if report else None), *map(ModelFile.compile, others)]
    )
    with written_together():
        program.save(output)
        if report:
            write_report(report, program, records)
    if json:
        show_json(program.summary())
    else:
        written = [str(path) for path in (output, report, flags.dump_dir) if path]
        show(
            summary_view(program.summary()),
            facts([("fitted", source.fitted()), ("wrote", written)]),
        )
