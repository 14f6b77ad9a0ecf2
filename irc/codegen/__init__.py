"""This package turns a lowered graph into a program of NPU tasks and host steps.
docs/internals/codegen.md describes its stages, and docs/internals/architecture.md has a glossary.
"""
