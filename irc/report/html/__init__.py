"""A compilation as one HTML page that needs no other file and no network."""

from irc.report.html.page import render

__all__ = ["render"]
