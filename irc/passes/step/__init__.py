"""Passes that turn a model of whole sequences, or one with state inputs, into one step."""
