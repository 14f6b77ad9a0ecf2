"""Assembles the report's sections into one page, with the style sheet and scripts inlined."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files

from irc.ir.record import PassRecord
from irc.program.program import Program
from irc.report.html.decisions import decisions_section
from irc.report.html.estimated import EstimatedRun
from irc.report.html.graph import graph_section
from irc.report.html.markup import Markup, joined, tag, void
from irc.report.html.overview import Verification, figures, time_section, verdict
from irc.report.html.passes import passes_section
from irc.report.html.tables import AccuracyRows, accuracy_section, layers_section, modes_section
from irc.report.html.timeline import timeline_section
from irc.report.text import plural

_LISTED_TENSORS = 4
_SCRIPTS = ("tables.js", "marks.js", "tips.js", "report.js")


def render(
    program: Program,
    records: Sequence[PassRecord] = (),
    accuracy: AccuracyRows | None = None,
    verification: Verification | None = None,
) -> str:
    """Return the report's HTML, to be saved as UTF-8.

    The Graph and Passes sections are made from the passes' `records`, and are omitted without them.
    """
    run = EstimatedRun(program)
    sections = {
        "Time": time_section(run),
        "Timeline": timeline_section(run),
        "Graph": graph_section(run, records[-1].after) if records else "",
        "Layers": layers_section(run, records[-1].after if records else None),
        "Decisions": decisions_section(run),
        "Accuracy": accuracy_section(accuracy) if accuracy else "",
        "Passes": passes_section(records) if records else "",
        "Modes": modes_section(run),
    }
    links = (tag("a", name, href=f"#{name.lower()}") for name in sections if sections[name])
    script = joined(map(_asset, _SCRIPTS))
    body = tag(
        "body",
        tag("nav", tag("div", tag("b", "irc"), *links)),
        tag(
            "main",
            _header(program),
            verdict(verification) if verification else "",
            figures(run),
            *sections.values(),
        ),
        tag("div", id="tip", role="tooltip", hidden=""),
        tag("script", script),
    )
    return f"<!doctype html>\n{tag('html', _head(program, script), body, lang='en')}\n"


def _head(program: Program, script: str) -> Markup:
    """Build `<head>`, whose content security policy allows only `script` and loads nothing."""
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    policy += f"script-src 'sha256-{digest}'"
    return tag(
        "head",
        void("meta", charset="utf-8"),
        void("meta", http_equiv="Content-Security-Policy", content=policy),
        void("meta", name="viewport", content="width=device-width, initial-scale=1"),
        void("link", rel="icon", href="data:,"),
        tag("title", f"{program.name} · irc report"),
        tag("style", _asset("report.css")),
    )


def _header(program: Program) -> Markup:
    settings = ["RK3588", str(program.target), plural(program.cores, "core")]
    if program.precision:
        settings.append(f"float32 as {program.precision}")
    ends = []
    for role, tensors in (("in", program.inputs), ("out", program.outputs)):
        listed = [f"{name}: {type}" for name, type in list(tensors.items())[:_LISTED_TENSORS]]
        if len(tensors) > len(listed):
            listed.append(f"and {len(tensors) - len(listed):,} more")
        ends.append(joined([tag("b", role), tag("span", ", ".join(listed), class_="name")]))
    return tag(
        "header",
        tag("h1", program.name),
        *(tag("span", setting, class_="badge") for setting in settings),
        tag("p", *ends),
        tag(
            "p", "Times for the chip are estimates from irc's cost model, not measured on a board."
        ),
    )


def _asset(name: str) -> Markup:
    return Markup((files("irc.report.html") / name).read_text(encoding="utf-8"))
