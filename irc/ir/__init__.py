"""The graph: building, printing, verifying and evaluating it."""
