"""The report's Passes section, which shows each pass's change to the graph as a diff."""

from collections.abc import Iterator, Sequence

from irc.ir.record import PassRecord
from irc.report.html.markup import Markup, badge, note, section, tag
from irc.report.pass_diff import Hunk, graph_diff
from irc.report.text import duration, head, plural

MAX_LINES = 800  # The most removed lines, and the most added lines, that are shown for a pass.
_LONGEST_LINE = 1000


def passes_section(records: Sequence[PassRecord]) -> Markup:
    diffs = [(record, graph_diff(record.before, record.after)) for record in records]
    idle = ", ".join(record.name for record, hunks in diffs if not hunks)
    entries = [_entry(record, hunks) for record, hunks in diffs if hunks]
    seconds = sum(record.seconds for record in records)
    return section(
        "Passes",
        f"{len(entries)} of the {len(records)} passes changed the graph. "
        f"Running them all took {duration(seconds * 1e6)}.",
        tag("div", *entries, class_="panel passes") if entries else "",
        note(f"These changed nothing: {idle}.") if idle else "",
    )


def _entry(record: PassRecord, hunks: list[Hunk]) -> Markup:
    removed = sum(len(hunk.removed) for hunk in hunks)
    added = sum(len(hunk.added) for hunk in hunks)
    omitted = max(removed - MAX_LINES, 0) + max(added - MAX_LINES, 0)
    summary = tag(
        "summary",
        tag("span", record.name, class_="name"),
        badge(str(record.accuracy)),
        tag("del", f"-{removed:,}"),
        tag("ins", f"+{added:,}"),
        tag("small", f"{plural(len(record.after), 'node')}, {duration(record.seconds * 1e6)}"),
    )
    more = f"And {plural(omitted, 'more line')}; irc opt --diff prints them all."
    diff = tag("div", *_hunks(hunks), class_="diff scroll")
    return tag("details", summary, diff, note(more) if omitted else "")


def _hunks(hunks: list[Hunk]) -> Iterator[Markup]:
    room = {"del": MAX_LINES, "ins": MAX_LINES}
    for hunk in hunks:
        lines = []
        for name, side in zip(room, hunk, strict=True):
            lines += [tag(name, head(line, _LONGEST_LINE)) for line in side[: room[name]]]
            room[name] = max(room[name] - len(side), 0)
        if lines:
            yield tag("div", *lines)
