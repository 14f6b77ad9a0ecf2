"""Passes that fuse the subgraphs into which exporters decompose an operator."""
