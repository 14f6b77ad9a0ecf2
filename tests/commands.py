"""Running `irc` commands in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from irc.cli import main

ROOT = Path(__file__).parent.parent
STEM = ROOT / "examples" / "stem.ir"


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command(*arguments, status=0):
    """Run a command, and require its exit status unless that is None."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        result = Result(main(list(map(str, arguments))), out.getvalue(), err.getvalue())
    assert status in (None, result.status), result.out + result.err
    return result


def model(folder, text, name="model.ir"):
    path = folder / name
    path.write_text(text, encoding="utf-8")
    return path
