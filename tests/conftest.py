import gc

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

pytest_plugins = ["tests.runtime.fixtures"]

# Collecting garbage at Python's own pace takes an eighth of the suite's time.
gc.set_threshold(50_000)


@pytest.fixture
def int8_at_any_speed(monkeypatch):
    """Keep int8 on a graph so small that `irc.compile` would find float16 faster and take that."""
    monkeypatch.setattr("irc.compiler._microseconds", lambda program: 0)


def pytest_collection_finish():
    """Modules and test cases last to the end, so the collector need not walk them again."""
    gc.freeze()
