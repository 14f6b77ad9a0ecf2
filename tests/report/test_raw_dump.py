"""Register commands as people save them."""

import numpy as np
import pytest

import irc
from irc.report.raw_dump import read_dump
from irc.testing import refused
from tests.commands import STEM
from tests.refusals import rules

TASKS = [task.words[task.words != 0].tolist() for task in irc.compile(irc.load(STEM)).tasks[:2]]
WORDS = [word for task in TASKS for word in task]
BYTES = np.array(WORDS, "<u8").tobytes()


def lines(form):
    return "\n".join(form.format(word, n=n, at=8 * n) for n, word in enumerate(WORDS))


def rows(spell, size=16):
    return "\n".join(spell(at, BYTES[at : at + size]) for at in range(0, len(BYTES), size))


def characters(row):
    return "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)


def units(row, dtype, form):
    return " ".join(form.format(unit) for unit in np.frombuffer(row, dtype))


FORMS = {
    "binary": BYTES,
    "big-endian": np.array(WORDS, ">u8").tobytes(),
    "padded": b"".join(np.array([*task, 0, 0, 0], "<u8").tobytes() for task in TASKS),
    "bare": lines("{:016x}"),
    "no leading zeros": lines("{:#x}"),
    "upper case": lines("0X{:016X}"),
    "windows": ("# task 0, café\n" + lines("{:016x}")).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lines("{:016x}").encode("utf-16"),
    "numbered": "Dump of 2 tasks\n\n" + lines("[{n:3}] {:#018x}  reg 0x1004 = 14"),
    "csv": "index,word\n" + lines("{n},{:#018x}"),
    "log": lines("[ 12.{n:06}] rknpu: regcmd[{n}] = {:016x}"),
    "c": "/* 0x0201000000011010\n*/ uint64_t ops[] = {\n" + lines("  {:#018x}ULL, // {n}") + "\n};",
    "json": str([hex(word) for word in WORDS]).replace("'", '"'),
    "decimal": str(WORDS),
    "underscores": lines("0x{:019_x}"),
    "halves, high first": "\n".join(f"{w >> 32:08x} {w & 0xFFFFFFFF:08x}" for w in WORDS),
    "gdb": rows(
        lambda at, row: f"{0x7FFFF7A00000 + at:#x} <ops+{at}>:\t{units(row, '<u8', '{:#018x}')}"
    ),
    "gdb, 32 bits": rows(
        lambda at, row: f"{0x7FFFF7A00000 + at:#x}:\t{units(row, '<u4', '{:#010x}')}"
    ),
    "xxd": rows(lambda at, row: f"{at:08x}: {row.hex(' ', -2):39}  {characters(row)}"),
    "xxd -p": rows(lambda at, row: row.hex(), 30),
    "xxd -i": rows(lambda at, row: units(row, "u1", "{:#04x},"), 12),
    "hexdump": rows(lambda at, row: f"{at:07x} {units(row, '<u2', '{:04x}')}")
    + f"\n{len(BYTES):07x}",
    "hexdump -C": rows(lambda at, row: f"{at:08x}  {row.hex(' ')}  |{characters(row)}|"),
    "od -tx8": rows(lambda at, row: f"{at:07o} {units(row, '<u8', '{:016x}')}"),
}


def read(folder, content):
    path = folder / "dump"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [task.words.tolist() for task in read_dump(path)]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tasks(form, tmp_path):
    assert read(tmp_path, FORMS[form]) == TASKS


@pytest.mark.parametrize("dtype", ["<u8", "<i8", "<u4", "u1"])
def test_numpy_files(dtype, tmp_path):
    np.save(tmp_path / "dump.npy", np.frombuffer(BYTES, dtype))
    assert [task.words.tolist() for task in read_dump(tmp_path / "dump.npy")] == TASKS


@pytest.mark.parametrize(
    "content", [b"", bytes(64), "Dear reader,\nadd a face.", bytes(range(256))]
)
def test_other_files_are_refused(content, tmp_path):
    with refused("not-a-dump"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (BYTES[:-3], None),
        (FORMS["bare"].replace("\n", "\n0x02010000zz001010\n", 1), 2),
        (FORMS["bare"].replace("\n", "0\n", 1), 1),
        (FORMS["od -tx8"].replace("\n", "\n*\n", 1), 2),
    ],
    ids=["cut", "typo", "too long", "repeats left out"],
)
def test_damage_is_never_passed_over(content, line, tmp_path):
    with refused("dump-syntax") as found:
        read(tmp_path, content)
    assert found[0].line == line


@pytest.mark.parametrize(
    ("rule", "array"),
    [
        ("not-a-dump", np.ones(2, np.longdouble)),
        ("file-too-large", np.ones(9, np.uint64)),
        ("file-too-large", np.ones(72, np.uint8)),
    ],
)
def test_an_array_must_be_of_integers_and_within_the_limit(rule, array, tmp_path, monkeypatch):
    monkeypatch.setattr("irc.report.raw_dump.MAX_DUMP_BYTES", 64)
    np.save(tmp_path / "dump.npy", array)
    assert rules(read_dump, tmp_path / "dump.npy") == [rule]
