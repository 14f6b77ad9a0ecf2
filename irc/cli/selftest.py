"""The `irc selftest` command, which probes a board and writes its profile."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import msgspec
from rich.text import Text
from typer import Exit, Option

from irc.cli.files import check_outputs
from irc.cli.flags import DEVICE, Json
from irc.cli.terminal import note, show, show_json
from irc.npu.board_profile import ProbeResult
from irc.report.text import duration, facts, plain
from irc.selftest import selftest

_STYLES = {"passed": "green", "wrong": "bold red", "hung": "bold red", "skipped": "dim"}


def command(
    device: Annotated[str, Option(metavar="NAME", help=DEVICE)] = "auto",
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="FILE.json", help="The profile, for compile --board."),
    ] = Path("irc-selftest.json"),
    json: Json = False,
) -> None:
    """Run each hardware mode on a board, and compare it with the simulator."""
    check_outputs([output], [])
    tell = note if json else show
    profile = selftest(device, output, lambda result: tell(_line(result)))
    if json:
        show_json(msgspec.to_builtins(profile))
    else:
        outcomes = Counter(probe.outcome for probe in profile.probes)
        version = profile.driver_version
        detail = f" {version}" if version else ", which proves nothing of the chip"
        tally = ", ".join(f"{number} {outcome}" for outcome, number in outcomes.items())
        written = [f"{output}, for irc compile --board"]
        rows = [("ran on", [profile.device + detail]), ("probes", [tally]), ("wrote", written)]
        show("", facts(rows))
    if not profile.passed:
        raise Exit(1)


def _line(result: ProbeResult) -> Text:
    parts = [result.detail] if result.detail else []
    if result.measured_us is not None and result.estimated_us is not None:
        parts.append(f"{duration(result.measured_us)}, estimated {duration(result.estimated_us)}")
    outcome = (f"  {result.outcome:8}", _STYLES[result.outcome])
    return Text.assemble(outcome, plain(f" {result.name:32} {'; '.join(parts)}"))
