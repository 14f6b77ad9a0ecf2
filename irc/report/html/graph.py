"""Draws the lowered graph from left to right, wrapped into several rows so that a deep one fits."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from irc.diagnostics import printable
from irc.ir.graph import Graph
from irc.report.html.estimated import EstimatedRun, style_of
from irc.report.html.lanes import Column, lay_out
from irc.report.html.markup import Markup, note, section, tag
from irc.report.layers import LayerRow
from irc.report.text import duration, head, plural, tail
from irc.tensor import ceil_div

MAX_CARDS = 600
_COLUMNS = 8
_WIDTH, _HEIGHT, _GAP = 118, 50, 22
_PITCH = _WIDTH + _GAP
_CARD_LANE, _WIRE_LANE, _BAND_GAP = _HEIGHT + 8, 8, 12
_NAME_LETTERS, _TITLE_LETTERS = 17, 9


@dataclass
class _Card:
    name: str
    is_end: bool  # Whether the card is an input or an output of the graph.
    rows: list[LayerRow] = field(default_factory=list)
    operands: list[int] = field(default_factory=list)
    # The indices of zero-cost layers, such as reshapes, that only forward this card's result.
    views: list[int] = field(default_factory=list)

    @property
    def time(self) -> float:
        return sum(row["estimated_us"] for row in self.rows)


def graph_section(run: EstimatedRun, graph: Graph) -> Markup:
    cards = _cards(run, graph)
    per_card = ceil_div(len(cards), MAX_CARDS)
    if per_card > 1:
        cards = _merged(cards, per_card)
    longest = max((card.time for card in cards), default=0.0)
    faces = [_draw_card(run, card, longest) for card in cards]
    columns = lay_out([card.operands for card in cards])
    bands = (_draw_row(columns, start, faces) for start in range(0, len(columns), _COLUMNS))
    return section(
        "Graph",
        "The graph after the last pass, without its constants and views, read like lines of text. "
        "A box's hue shows the layer's bottleneck, and a stronger colour means a longer time.",
        tag("div", *bands, class_="panel scroll graph"),
        note(f"The graph is large: each box holds {per_card} layers in a row.")
        if per_card > 1
        else "",
    )


def _cards(run: EstimatedRun, graph: Graph) -> list[_Card]:
    """Make a card (a box in the picture) for each input, layer with a cost, and output."""
    rows = {row["name"]: row for row in run.rows}
    cards = [_Card(name, is_end=True) for name in graph.inputs]
    makers = {name: index for index, name in enumerate(graph.inputs)}
    for node in graph:
        if row := rows.get(node.name):
            operands = list(dict.fromkeys(makers[name] for name in node.operands if name in makers))
            if style_of(row) is None and len(operands) == 1:
                makers[node.name] = operands[0]
                cards[operands[0]].views.append(row["index"])
            else:
                makers[node.name] = len(cards)
                cards.append(_Card(row["origin"], False, [row], operands))
    for name in graph.outputs:
        cards.append(_Card(name, True, operands=[makers[name]] if name in makers else []))
    return cards


def _merged(cards: list[_Card], per_card: int) -> list[_Card]:
    """Merge every `per_card` consecutive cards into one, to shrink a large graph.

    The cards are in execution order, so merging neighbours cannot create a cycle.
    """
    merged = []
    for index, start in enumerate(range(0, len(cards), per_card)):
        members = cards[start : start + per_card]
        rows = [row for card in members for row in card.rows]
        operands = {operand // per_card for card in members for operand in card.operands} - {index}
        views = [view for card in members for view in card.views]
        merged.append(_Card(members[0].name, not rows, rows, sorted(operands), views))
    return merged


def _draw_card(run: EstimatedRun, card: _Card, longest: float) -> Markup:
    if card.is_end:
        pill = tag("rect", width=_WIDTH, height=_HEIGHT, rx=_HEIGHT // 2)
        label = tag(
            "text",
            tail(printable(card.name), _NAME_LETTERS),
            x=_WIDTH // 2,
            y=_HEIGHT // 2 + 4,
            class_="name",
        )
        return tag("g", pill, label, class_="end", data_tip=card.name)
    row = max(card.rows, key=lambda row: row["estimated_us"])
    several = plural(len(card.rows), "layer") if len(card.rows) > 1 else None
    title = several or head(row["operator"].removeprefix("npu."), _TITLE_LETTERS)
    if row["route"] == "unpacking":
        title = several or "Unpack"
    number = f"#{row['index']} "
    folders, name = _shortened(printable(row["origin"]), _NAME_LETTERS - len(number))
    layers = [*(member["index"] for member in card.rows), *card.views]
    depth = 0.06 + 0.44 * card.time / longest if longest else 0
    return tag(
        "g",
        tag("rect", width=_WIDTH, height=_HEIGHT, rx=6, fill_opacity=f"{depth:.2f}"),
        tag("text", title, x=7, y=16, class_="title"),
        tag("text", duration(card.time) if card.time else "", x=_WIDTH - 6, y=16, class_="time"),
        tag("text", name, x=7, y=30, class_="name"),
        tag("text", number + folders, x=7, y=43, class_="name place"),
        class_=style_of(row),
        **run.link(row, several and f"the slowest of {several}", layers),
    )


def _shortened(path: str, room: int) -> tuple[str, str]:
    """Split a path-like node name into its abbreviated leading parts and its last parts in full.

    `/blocks.1/res_blocks.0/branch2/conv_c/Conv` gives `b1/rb0/b2` and `conv_c/Conv`.
    """
    *folders, name = path.strip("/").split("/")
    while folders and len(f"{folders[-1]}/{name}") <= _NAME_LETTERS:
        name = f"{folders.pop()}/{name}"
    initials = "/".join("".join(re.findall(r"\d+|(?<![^\W\d_])[^\W\d_]", f)) for f in folders)
    return head(initials, room), tail(name or path, _NAME_LETTERS)


def _draw_row(columns: Sequence[Column], start: int, faces: Sequence[Markup]) -> Markup:
    """Draw one row of the wrapped graph, from column `start`.

    An edge that leaves this row on the right enters the next row on the left.
    """
    band, following = columns[start : start + _COLUMNS], columns[start + _COLUMNS :][:1]
    with_cards = {lane for column in band for lane in column.nodes.values()}
    used = with_cards | {lane for column in band for edge in column.edges for lane in edge}
    heights = {lane: _CARD_LANE if lane in with_cards else _WIRE_LANE for lane in sorted(used)}
    bottoms = zip(heights, accumulate(heights.values()), strict=True)
    ys = {lane: bottom - heights[lane] // 2 for lane, bottom in bottoms}
    strokes = [stroke for at, column in enumerate(band) for stroke in _edge_paths(column, at, ys)]
    leaving = sorted({lane for column in following for lane, _ in column.edges})
    strokes += [f"M{_COLUMNS * _PITCH} {ys[lane]}h{_GAP}" for lane in leaving]
    cards = (
        tag(
            "g", faces[node], transform=f"translate({at * _PITCH + _GAP} {ys[lane] - _HEIGHT // 2})"
        )
        for at, column in enumerate(band)
        for node, lane in column.nodes.items()
    )
    box = f"0 0 {_COLUMNS * _PITCH + _GAP} {sum(heights.values()) + _BAND_GAP}"
    return tag("svg", tag("path", d="".join(strokes)), *cards, viewBox=box)


def _edge_paths(column: Column, at: int, ys: dict[int, int]) -> Iterator[str]:
    wires, half = set(column.wires.values()), _GAP // 2
    for source, target in column.edges:
        drop = ys[target] - ys[source]
        bend = f"c{half} 0 {half} {drop} {_GAP} {drop}" if drop else f"h{_GAP}"
        yield f"M{at * _PITCH} {ys[source]}{bend}" + (f"h{_WIDTH}" if target in wires else "")
