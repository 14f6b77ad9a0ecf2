"""Measurements of irc: `python -m benchmarks --help`. They are no part of the installed package."""
