"""Renders a compiled program as one self-contained HTML page, which needs no network."""

from irc.report.html.page import render

__all__ = ["render"]
