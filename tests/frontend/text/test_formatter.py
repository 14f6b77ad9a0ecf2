"""`irc fmt` settles in one run, and loses nothing."""

import os
import random
import re
from collections import Counter

import pytest

import irc
from irc.frontend.text.formatter import formatted
from irc.frontend.text.source import Source
from tests.commands import ROOT, command, model

FILES = sorted(path for name in ("examples", "tests") for path in (ROOT / name).rglob("*.ir"))
SAMPLES = [path for path in FILES if path.name.startswith("version") or path.stem == "geir_conv3d"]
TOKEN = re.compile(r"""(?://|#).*|"(?:\\.|[^"])*"|'[^']*'|`(?:\\.|[^`])*`|[-+.\w]+|\S""")
GAPS = [
    *[" "] * 12,
    "\t",
    "\n",
    "\n\n\n  ",
    "\u00a0",
    " // @ {\n",
    "\n  # @, 'a  \n",
    "\n\n//@\n\n",
]

MESSY = """

// Above.
op   Leak ( x,slope = 0.50, ){y=LeakyRelu(x,negative_slope=slope)return y,}   // Beside.
graph `my net`(
    x : fp16[ 1,2 ,2, 1, ]NHWC,
){

      # First.
   a , `b/c` = Both( x )


  k = Const(value=[
      [1,2],   // top
      [3,4],
  ]):int8[2,2]
  y = Cast(a,
           dtype='int8',)
     : int8[1,2,2,1] NHWC
  return y ,k
// Last.

}
"""
TIDY = """// Above.
op Leak(x, slope=0.50) {
  y = LeakyRelu(x, negative_slope=slope)
  return y
}  // Beside.

graph `my net`(x: fp16[1, 2, 2, 1] NHWC) {
  # First.
  a, `b/c` = Both(x)

  k = Const(value=[
    [1, 2],  // top
    [3, 4],
  ]) : int8[2, 2]
  y = Cast(a, dtype="int8") : int8[1, 2, 2, 1] NHWC
  return y, k
  // Last.
}
"""


def tidied(text):
    return formatted(Source(text))


def meaning(text, path):
    try:
        return irc.parse(text, path)
    except irc.IrcError as refusal:
        return [found.rule for found in refusal.diagnostics]


def assert_nothing_is_lost(text, path):
    def kept(text):
        return [t.rstrip().replace("'", '"') for t in TOKEN.findall(text) if t != ","]

    once = tidied(text)
    assert tidied(once) == once
    assert kept(once) == kept(text)
    assert meaning(once, path) == meaning(text, path)


def test_the_style():
    assert tidied(MESSY) == TIDY
    assert tidied("") == ""
    assert tidied("\n  // only this") == "// only this\n"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_every_file_of_the_project(path):
    assert_nothing_is_lost(path.read_text("utf-8"), path)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
def test_any_spaces_and_comments_between_any_tokens(path):
    rng, words = random.Random(0), TOKEN.findall(path.read_text("utf-8"))
    words = [word for word in words if not word.startswith(("//", "#"))]
    for _ in range(25):
        gaps = rng.sample(GAPS, rng.randint(1, len(GAPS)))
        text = "".join(
            rng.choice(gaps).replace("@", str(n)) + w for n, w in enumerate([*words, ""])
        )
        assert meaning(text, path) == irc.load(path)
        assert_nothing_is_lost(text, path)


def test_what_the_printer_writes_is_left_alone(tmp_path):
    irc.compile(irc.load(ROOT / "examples" / "composed_prelu.ir"), dump_dir=tmp_path)
    printed = [model(tmp_path, str(irc.load(path)), path.name) for path in SAMPLES]
    assert command("fmt", "--check", *ROOT.glob("examples/*.ir")).out == ""
    assert command("fmt", "--check", *printed, *tmp_path.glob("??-*.ir")).out == ""


def test_check_writes_nothing_and_a_tidy_file_is_not_touched(tmp_path):
    path = model(tmp_path, MESSY)
    assert str(path) in command("fmt", path, "--check", status=1).out
    assert path.read_text() == MESSY
    assert command("fmt", path, "--json").json == {"changed": [str(path)], "errors": []}
    assert path.read_text() == TIDY
    written = path.stat()
    assert command("fmt", path).out == command("fmt", "--check", path).out == ""
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)


def test_a_bad_file_is_left_and_the_others_are_done(tmp_path):
    text = MESSY.replace("Both( x )", "Both(x;").replace("Cast(a,", "Cast(a a,")
    bad, good = model(tmp_path, text, "bad.ir"), model(tmp_path, MESSY)
    errors = command("fmt", bad, tmp_path / "absent.ir", good, "--json", status=1).json["errors"]
    assert Counter(found["rule"] for found in errors) == {"syntax": 2, "file-read": 1}
    assert (bad.read_text(), good.read_text()) == (text, TIDY)
    command("fmt", tmp_path / "model.onnx", status=2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gbk"])
def test_the_encoding_and_the_line_ends_stay(encoding, tmp_path):
    def saved(text):
        return text.replace("First", "卷积").replace("\n", "\r\n").encode(encoding)

    (path := tmp_path / "g.ir").write_bytes(saved(MESSY))
    command("fmt", path)
    assert path.read_bytes() == saved(TIDY)


def test_bytes_that_could_not_be_written_back_stop_it(tmp_path):
    data = MESSY.replace("First", "\ud83d").encode("utf-16", "surrogatepass")
    (path := tmp_path / "g.ir").write_bytes(data)
    assert "error[encoding]" in command("fmt", path, status=1).err
    assert path.read_bytes() == data


def test_a_failed_write_leaves_the_file_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path = model(tmp_path, MESSY)
    monkeypatch.setattr(os, "fsync", full)
    assert "error[file-write]" in command("fmt", path, status=1).err
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], MESSY)


def test_a_pipe_can_be_checked_but_not_rewritten():
    for flags, said in ((["--check"], "would reformat"), ([], "only a regular file")):
        reading, writing = os.pipe()
        os.write(writing, MESSY.encode())
        os.close(writing)
        result = command("fmt", f"/dev/fd/{reading}", *flags, status=1)
        os.close(reading)
        assert said in result.out + result.err


def test_a_link_stays_a_link_and_the_file_keeps_its_mode(tmp_path):
    path, link = model(tmp_path, MESSY), tmp_path / "link.ir"
    path.chmod(0o640)
    link.symlink_to(path)
    command("fmt", link)
    assert (link.is_symlink(), path.read_text(), path.stat().st_mode & 0o777) == (True, TIDY, 0o640)
