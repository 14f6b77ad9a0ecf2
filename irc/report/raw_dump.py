"""Reads raw dumps of register commands from other NPU stacks, guessing each file's format."""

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
_SAMPLE = 4096  # The number of words that are examined to guess a format.
# The hex digits in a whole 64-bit command, whose leading zeros may be omitted.
_COMMAND_DIGITS = range(13, 17)

_COMMENT = re.compile(r"/\*(?s:.*?)(?:\*/|\Z)|(?://|#|\|).*")
# Matches an index or an address at the start of a line.
_LABEL = re.compile(r"\s*(?:\[[\s\d.]{1,16}\])?\s*(?:\w+(?: <\S+>)?:)?")
_GROUPING = re.compile(r"(?<=[0-9a-f]{4})_(?=[0-9a-f]{4})", re.IGNORECASE)
_DECIMALS, _LONG_DECIMAL = re.compile(r"[-\d\s,\[\]]*"), re.compile(r"\d{18}")
_TOKEN = re.compile(r"""[^\s,;=:(){}\[\]"']+""")
_NUMBER = re.compile(r"(0x)?([0-9a-f]+)(?:u?l{0,2}|u64|h)", re.IGNORECASE)

Words = NDArray[np.uint64]


def read_dump(path: PathLike) -> list[Listed]:
    """Read a binary, hex text or numpy dump, and split it into tasks after each enable word."""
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
    # Zero words between tasks are padding.
    parts = (np.trim_zeros(part, "f") for part in np.split(words, ends))
    return [Listed(index, part) for index, part in enumerate(filter(len, parts))]


def _plausibility(words: Words) -> float:
    """Return the fraction of the non-zero words that write to a known register."""
    sample = words[words != 0][:_SAMPLE].tolist()
    return sum(register_of(word) is not None for word in sample) / max(len(sample), 1)


def _readings(path: PathLike) -> Iterator[Words]:
    """Yield the file's 64-bit words under each plausible byte order.

    The caller picks the one that decodes to known registers.
    """
    suffix = Path(path).suffix.lower()
    if suffix in (".npy", ".npz"):
        data, unit = _array_bytes(path, "words" if suffix == ".npz" else "")
    elif (content := read_bytes(path, MAX_DUMP_BYTES)) is None:
        raise _too_large(path)
    else:
        text = decode_text(content).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        data, unit = _hex_bytes(text, os.fspath(path)) if _is_text(text) else (content, 1)
    whole = len(data) - len(data) % 8
    units = np.frombuffer(data[:whole], np.uint8).reshape(-1, 8 // unit, unit)
    for ordered in (units[:, :, ::-1], units[:, ::-1, ::-1], units):
        words = np.ascontiguousarray(ordered).reshape(-1).view("<u8").astype(np.uint64)
        if whole < len(data) and _plausibility(words) > 0.5:
            message = f"it ends {len(data) - whole} bytes into a word, so it was cut short"
            raise error("dump-syntax", message, Location(os.fspath(path)))
        yield words


def _array_bytes(path: PathLike, key: str) -> tuple[bytes, int]:
    """Return an integer array's bytes in big-endian order, and the size of one element."""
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


def _is_text(text: str) -> bool:
    start = text[:4096]
    return sum(c.isascii() and (c.isprintable() or c.isspace()) for c in start) > len(start) / 2


def _hex_bytes(text: str, file: str) -> tuple[bytes, int]:
    """Parse a hex dump. Returns its numbers' big-endian bytes, and the bytes in one number."""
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
    """Yield each line's tokens, with a `_NUMBER` match or None for each token."""
    for line in text.split("\n"):
        tokens = _TOKEN.findall(_LABEL.sub("", line, count=1))
        yield tokens, [_NUMBER.fullmatch(token) for token in tokens]


def _usual_width(text: str) -> int:
    """Guess the hex digits in each data number: the length that accounts for the most digits."""
    digits = Counter[int]()
    numbers = (number[2] for _, line in _lines(text) for number in line if number)
    for number in islice(numbers, _SAMPLE):
        digits[16 if len(number) in _COMMAND_DIGITS else len(number)] += len(number)
    return max(digits, key=digits.__getitem__, default=16)


def _whole_words(tokens: list[str], numbers: list[re.Match[str] | None]) -> Iterator[str]:
    """Yield the 64-bit words on a line, as 16 hex digits each.

    Shorter numbers are skipped as indices or annotations, except for a zero on a line that holds
    only 0x numbers.
    """
    only_words = all(number and number[1] for number in numbers)
    for token, number in zip(tokens, numbers, strict=True):
        if number and (
            len(number[2]) in _COMMAND_DIGITS or (only_words and not int(number[2], 16))
        ):
            yield number[2].zfill(16)
        elif len(token) >= _COMMAND_DIGITS.start and (token[0].isdigit() and token.isalnum()):
            raise ValueError(f"{token[:40]} is not a word of 16 hex digits")


def _parts(numbers: list[re.Match[str] | None], width: int) -> Iterator[str]:
    """Yield the data numbers of a hexdump line, between its offset and its ASCII column."""
    for position, number in enumerate(numbers):
        if number and (len(number[2]) == width or width > 16):
            yield number[2]
        elif number and number[1] and len(number[2]) < width:
            yield number[2].zfill(width)
        elif position:
            return
