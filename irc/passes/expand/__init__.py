"""Expansions: operators that the chip lacks, written as convolutions, tables and pools."""
