import pytest

from irc.apps import split_model


@pytest.fixture(autouse=True)
def _own_cache(cache_folder):
    """No test reads or writes the user's cache."""


@pytest.fixture
def compilations(monkeypatch):
    """The options of every compilation that a session makes."""
    made, compile_with = [], split_model.compile_with

    def counted(graph, options, *others):
        made.append(options)
        return compile_with(graph, options, *others)

    monkeypatch.setattr(split_model, "compile_with", counted)
    return made
