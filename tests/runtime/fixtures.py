"""Devices for any test to ask for. A test that leaks on a stand-in kernel fails."""

import gc

import platformdirs
import pytest

from irc.runtime import kernel
from tests.runtime import stand_ins


@pytest.fixture
def cache_folder(monkeypatch, tmp_path_factory):
    """An empty folder in place of the user's cache, so that no test remembers another's passes."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name, **_: folder / name)
    return folder


def _installed(stand_in, monkeypatch):
    monkeypatch.setattr(kernel, "SYSTEM", stand_in)
    yield stand_in
    if stand_in.leaks:
        gc.collect()
    assert not stand_in.leaks


@pytest.fixture
def rocket(monkeypatch, cache_folder):
    yield from _installed(stand_ins.Rocket(), monkeypatch)


@pytest.fixture
def rknpu(monkeypatch, cache_folder):
    yield from _installed(stand_ins.Rknpu(), monkeypatch)


@pytest.fixture(params=["rocket", "rknpu"])
def board(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["simulator", "rocket", "rknpu"])
def device(request):
    if request.param != "simulator":
        request.getfixturevalue(request.param)
    return request.param
