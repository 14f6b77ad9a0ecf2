"""Passes that write out what a graph leaves implicit, such as pads and group counts."""
