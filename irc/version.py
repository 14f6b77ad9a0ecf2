"""irc's version number, which is recorded in compiled files and fault reports."""

__version__ = "0.1.0"
