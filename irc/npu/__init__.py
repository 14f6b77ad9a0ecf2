"""The chip, with no graph in it."""
