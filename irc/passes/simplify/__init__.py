"""Passes that remove work from the graph without lowering its operators."""
