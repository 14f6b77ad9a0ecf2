"""Checks the results of a program or a pass against the numpy reference."""
