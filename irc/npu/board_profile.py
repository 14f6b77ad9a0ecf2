"""Reads and writes the board profile, the JSON file in which a self-test records its results."""

import os
from typing import Literal

import msgspec

from irc.data.files import PathLike, atomic_write, decode_text, read_bytes
from irc.diagnostics import Location, error
from irc.npu.modes import MODES, SHAPES

VERSION = 1
_MAX_BYTES = 1 << 20

Outcome = Literal["passed", "wrong", "hung", "skipped"]


class ProbeResult(msgspec.Struct, frozen=True):
    name: str
    outcome: Outcome
    detail: str
    modes: tuple[str, ...] = ()  # every hardware mode that the probe's tasks use
    measured_us: float | None = None  # the time from submitting the probe's tasks to their end
    estimated_us: float | None = None


class _Versioned(msgspec.Struct, frozen=True):
    irc_selftest: int


class BoardProfile(_Versioned, frozen=True):
    irc_version: str
    device: str
    kernel: str
    modes: dict[str, bool]  # whether each mode passed; a mode that was not tested is absent
    probes: tuple[ProbeResult, ...]
    driver_version: str | None = None  # the kernel driver's version, or None on the simulator

    @property
    def passed(self) -> bool:
        return all(probe.outcome in ("passed", "skipped") for probe in self.probes)

    def save(self, path: PathLike) -> None:
        with atomic_write(path) as stream:
            stream.write(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def read_board_modes(path: PathLike) -> dict[str, bool]:
    """Read a profile and return whether each mode and shape passed, for `Options.board_modes`."""
    profile = _read(path)
    # A pass on the simulator is no evidence about the chip, so it is dropped. Unknown names come
    # from another release of irc, and are dropped because this release cannot emit those modes.
    return {
        name: passed
        for name, passed in profile.modes.items()
        if (name in MODES or name in SHAPES) and not (passed and profile.device == "simulator")
    }


def _read(path: PathLike) -> BoardProfile:
    data = read_bytes(path, _MAX_BYTES)
    try:
        text = decode_text(data or b"")
        if data is None:
            fault = "it is larger than 1 MiB"
        elif (version := msgspec.json.decode(text, type=_Versioned).irc_selftest) != VERSION:
            fault = f"it has version {version}, and this irc reads version {VERSION}"
        else:
            return msgspec.json.decode(text, type=BoardProfile)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as failure:
        fault = str(failure)
    message = f"cannot use this as a board profile: {fault}; `irc selftest` writes one"
    raise error("board-profile", message, Location(os.fspath(path)))
