"""Which cases of a long sweep `make test` runs. `make test-all` runs the rest."""

import pytest


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def seeds(count, quick):
    return [*range(quick), *slow(*range(quick, count))]
