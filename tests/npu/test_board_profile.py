import json

import pytest

from irc.npu.board_profile import read_board_modes
from tests.runtime.programs import refused

PROFILE = {
    "irc_selftest": 1,
    "irc_version": "0.1.0",
    "device": "rocket",
    "kernel": "6.18.0",
    "modes": {"lut": False, "ew-relux": True, "of-a-later-release": True},
    "probes": [],
}


def written(tmp_path, text):
    (tmp_path / "board.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / "board.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_known_modes_are_read(tmp_path, encoding):
    path = written(tmp_path, json.dumps(PROFILE).encode(encoding))
    assert read_board_modes(path) == {"lut": False, "ew-relux": True}


def test_a_pass_on_the_simulator_proves_nothing(tmp_path):
    text = json.dumps(PROFILE | {"device": "simulator"})
    assert read_board_modes(written(tmp_path, text)) == {"lut": False}


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("", "truncated"),
        (b"{\xff}", "utf-8"),
        ("[]", "Expected `object`"),
        ("{}", "irc_selftest"),
        ('{"irc_selftest": 2}', "has version 2, and this irc reads version 1"),
        (json.dumps(PROFILE | {"modes": {"lut": "yes"}}), "Expected `bool`.*modes"),
        ('{"a": ' + "[" * 100_000, ""),
        (" " * (2 << 20), "larger than"),
    ],
    ids=range(8),
)
def test_bad_files_are_refused(tmp_path, text, fault):
    with refused("board-profile", f"board.json.*{fault}.*irc selftest"):
        read_board_modes(written(tmp_path, text))


def test_a_missing_file(tmp_path):
    with refused("file-read", "absent.json"):
        read_board_modes(tmp_path / "absent.json")
