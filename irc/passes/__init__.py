"""Rewrites from graph to graph, a file a pass."""
