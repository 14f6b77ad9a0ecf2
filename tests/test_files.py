"""Paths, and writing over what is there."""

import os
import stat

import irc
from irc.data.files import atomic_write
from tests.refusals import refusal, rules


def test_a_private_file_stays_private(tmp_path):
    path = tmp_path / "model"
    path.touch(0o600)
    with atomic_write(path) as stream:
        assert stat.S_IMODE(os.fstat(stream.fileno()).st_mode) == 0o600
        stream.write(b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o600)


def test_a_pipe_is_written_through_its_descriptor():
    source, sink = os.pipe()
    with os.fdopen(source, "rb") as reader:
        with os.fdopen(sink, "wb"), atomic_write(f"/dev/fd/{sink}") as stream:
            stream.write(b"text")
        assert reader.read() == b"text"


def test_a_path_that_the_system_cannot_spell_is_refused():
    assert rules(irc.load, "\ud800") == rules(irc.Program.load, "\ud800") == ["file-read"]


def test_a_folder_is_not_called_a_damaged_model(tmp_path):
    (tmp_path / "m.onnx").mkdir()
    assert "not a regular file" in refusal(irc.load, tmp_path / "m.onnx")[0].message
