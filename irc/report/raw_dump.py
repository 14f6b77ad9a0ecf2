"""Reading the register commands that another stack made, however they were saved."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from irc.data.array_files import array_nbytes, read_array
from irc.data.files import PathLike, decode_text, read_bytes
from irc.diagnostics import IrcError, Location, error
from irc.npu.registers import ENABLE_TARGET, TARGET_SHIFT
from irc.report.disassembly import Listed, register_of

MAX_DUMP_BYTES = 64 << 20
_SAMPLE = 4096  # words, by which a reading is judged
_WIDE = range(13, 17)  # the digits of a whole command, whose leading zeros may be left out

_COMMENT = re.compile(r"/\*(?s:.*?)(?:\*/|\Z)|(?://|#|\|).*")
_LABEL = re.compile(r"\s*(?:\[[\s\d.]{1,16}\])?\s*(?:\w+(?: <\S+>)?:)?")  # an index or an address
_GROUPING = re.compile(r"(?<=[0-9a-f]{4})_(?=[0-9a-f]{4})", re.IGNORECASE)
_DECIMALS, _LONG_DECIMAL = re.compile(r"[-\d\s,\[\]]*"), re.compile(r"\d{18}")
_TOKEN = re.compile(r"""[^\s,;=:(){}\[\]"']+""")
_NUMBER = re.compile(r"(0x)?([0-9a-f]+)(?:u?l{0,2}|u64|h)", re.IGNORECASE)

Words = NDArray[np.uint64]


def read_dump(path: PathLike) -> list[Listed]:
    """The tasks of a binary file, hex text, or a numpy file. Each ends with its enable word."""
    place = Location(os.fspath(path))
    readings = list(_readings(path))
    words = max(readings, key=_plausibility, default=np.zeros(0, np.uint64))
    if _plausibility(words) <= 0.5:
        message = (
            "this is neither a .npu file nor a dump of 64-bit register commands, in binary or "
            "in hex; `irc compile` makes a .npu file of a model"
        )
        raise error("not-a-dump", message, place)
    ends = np.flatnonzero(words >> np.uint64(TARGET_SHIFT) == ENABLE_TARGET) + 1
    parts = (np.trim_zeros(part, "f") for part in np.split(words, ends))  # zeros pad between tasks
    return [Listed(index, part) for index, part in enumerate(filter(len, parts))]


def _plausibility(words: Words) -> float:
    """The share of the words, padding apart, that write a register."""
    sample = words[words != 0][:_SAMPLE].tolist()
    return sum(register_of(word) is not None for word in sample) / max(len(sample), 1)


def _readings(path: PathLike) -> Iterator[Words]:
    """Every sense that the file could have. Only the right one is made of known registers."""
    suffix = Path(path).suffix.lower()
    if suffix in (".npy", ".npz"):
        data, unit = _array_bytes(path, "words" if suffix == ".npz" else "")
    elif (content := read_bytes(path, MAX_DUMP_BYTES)) is None:
        raise _too_large(path)
    else:
        text = decode_text(content).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        data, unit = _hex_bytes(text, os.fspath(path)) if _is_legible(text) else (content, 1)
    whole = len(data) - len(data) % 8
    units = np.frombuffer(data[:whole], np.uint8).reshape(-1, 8 // unit, unit)
    for ordered in (units[:, :, ::-1], units[:, ::-1, ::-1], units):
        words = np.ascontiguousarray(ordered).reshape(-1).view("<u8").astype(np.uint64)
        if whole < len(data) and _plausibility(words) > 0.5:
            message = f"it ends {len(data) - whole} bytes into a word, so it was cut short"
            raise error("dump-syntax", message, Location(os.fspath(path)))
        yield words


def _array_bytes(path: PathLike, key: str) -> tuple[bytes, int]:
    """The elements' bytes as they would be written, and how many each element has."""
    if array_nbytes(path, key) > MAX_DUMP_BYTES:
        raise _too_large(path)
    array = read_array(path, key or None)
    if array.dtype.kind not in "iu":
        message = f"register commands are integers, and this holds {array.dtype.name} values"
        raise error("not-a-dump", message, Location(os.fspath(path)))
    return array.astype(array.dtype.newbyteorder(">")).tobytes(), array.itemsize


def _too_large(path: PathLike) -> IrcError:
    message = f"a dump of register commands may be {MAX_DUMP_BYTES >> 20} MiB"
    return error("file-too-large", message, Location(os.fspath(path)))


def _is_legible(text: str) -> bool:
    start = text[:4096]
    return sum(c.isascii() and (c.isprintable() or c.isspace()) for c in start) > len(start) / 2


def _hex_bytes(text: str, file: str) -> tuple[bytes, int]:
    """The numbers' bytes as they are written, and how many each number has."""
    bare = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)
    bare = _GROUPING.sub("", bare)
    if _DECIMALS.fullmatch(bare) and _LONG_DECIMAL.search(bare):
        bare = re.sub(r"-?\d{1,20}", lambda number: hex(int(number[0]) % 2**64), bare)
    width = _usual_width(bare)
    digits: list[str] = []
    for index, (tokens, line) in enumerate(_lines(bare)):
        try:
            if tokens == ["*"] and digits and int(digits[-1], 16):
                raise ValueError("this line stands for repeated ones; dump again with -v")
            digits += _whole_words(tokens, line) if width == 16 else _parts(line, width)
        except ValueError as fault:
            raise error("dump-syntax", str(fault), Location(file, index + 1)) from None
    joined = "".join(digits)
    return bytes.fromhex(joined[: len(joined) // 2 * 2]), width // 2 if width in (4, 8, 16) else 1


def _lines(text: str) -> Iterator[tuple[list[str], list[re.Match[str] | None]]]:
    """Each line's tokens, and which of them are numbers."""
    for line in text.split("\n"):
        tokens = _TOKEN.findall(_LABEL.sub("", line, count=1))
        yield tokens, [_NUMBER.fullmatch(token) for token in tokens]


def _usual_width(text: str) -> int:
    """The length of the numbers that hold most of the digits."""
    digits = Counter[int]()
    numbers = (number[2] for _, line in _lines(text) for number in line if number)
    for number in islice(numbers, _SAMPLE):
        digits[16 if len(number) in _WIDE else len(number)] += len(number)
    return max(digits, key=digits.__getitem__, default=16)


def _whole_words(tokens: list[str], numbers: list[re.Match[str] | None]) -> Iterator[str]:
    """Shorter numbers are an index or a comment on a word, unless there are only words."""
    only_words = all(number and number[1] for number in numbers)
    for token, number in zip(tokens, numbers, strict=True):
        if number and (len(number[2]) in _WIDE or (only_words and not int(number[2], 16))):
            yield number[2].zfill(16)
        elif len(token) >= _WIDE.start and (token[0].isdigit() and token.isalnum()):
            raise ValueError(f"{token[:40]} is not a word of 16 hex digits")


def _parts(numbers: list[re.Match[str] | None], width: int) -> Iterator[str]:
    """The run of numbers that starts a line, after its offset and before any characters."""
    for position, number in enumerate(numbers):
        if number and (len(number[2]) == width or width > 16):
            yield number[2]
        elif number and number[1] and len(number[2]) < width:
            yield number[2].zfill(width)
        elif position:
            return
