"""Formats programs and graphs for people: terminal tables, diffs, disassembly, DOT and HTML."""
