"""irc's benchmarks, which are not installed with it. See `python -m benchmarks --help`."""
