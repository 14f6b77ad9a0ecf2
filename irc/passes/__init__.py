"""The passes, which rewrite a graph into another. Each pass has its own file."""
