"""Formats per-layer costs, routes, profiles and accuracy as tables for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from irc.report.layers import LayerRow
from irc.report.text import Cell, Table, plain
from irc.report.units import count, duration, ratio, size


def cost_table(rows: Sequence[LayerRow]) -> Table:
    split = any(share["tasks"] for row in rows for share in row["per_core"][1:])
    headings = [">#", "layer", ">tasks", ">cycles", ">MAC use"]
    headings += [">traffic", ">compute", ">packing", "bound by"]
    return Table(headings, (_costs(row, split) for row in rows))


def _costs(row: LayerRow, split: bool) -> list[Cell]:
    tasks = "+".join(str(share["tasks"]) for share in row["per_core"][: None if split else 1])
    return [
        str(row["index"]),
        row["name"],
        tasks if row["tasks"] else "",
        count(row["mac_cycles"]) if row["mac_cycles"] else "",
        f"{row['mac_use']:.0%}" if row["mac_use"] else "",
        size(row["traffic_bytes"]) if row["traffic_bytes"] else "",
        _time(row["compute_us"]),
        _time(row["packing_us"]),
        row["bound"] or "",
    ]


def route_table(rows: Sequence[LayerRow]) -> Table:
    cells = (
        (
            str(row["index"]),
            _source(row),
            row["operator"],
            row["route"],
            plain(row["evidence"] or "", "" if row["evidence"] == "reported" else "yellow"),
            plain(row["reason"], "dim"),
        )
        for row in rows
    )
    return Table((">#", "source", "operator", "route", "evidence", "why"), cells)


def _source(row: LayerRow) -> str:
    """Return the name of the source node that a layer came from, with its line number if known."""
    parts = row["location"].rsplit(":", 2)
    has_line = len(parts) == 3 and parts[1].isdigit()
    return row["origin"] + (f", line {parts[1]}" if has_line else "")


def profile_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    keys = ("measured_compute_us", "compute_us", "measured_packing_us", "packing_us")
    headings = (
        ">#",
        "layer",
        ">compute: measured",
        ">estimated",
        ">packing: measured",
        ">estimated",
    )
    cells = ([str(row["index"]), row["name"], *(_time(row[key]) for key in keys)] for row in rows)
    return Table(headings, cells)


def accuracy_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    keys = ("effect", "alone", "accumulated", "clipped")
    cells = ([row["name"], row["operator"], *(ratio(row[key]) for key in keys)] for row in rows)
    headings = ("layer", "operator", ">effect", ">error alone", ">accumulated", ">clipped")
    return Table(headings, cells)


def _time(microseconds: float) -> str:
    return duration(microseconds) if microseconds else ""
