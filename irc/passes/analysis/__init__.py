"""Analyses and helpers that several passes share. Nothing here is a pass."""
