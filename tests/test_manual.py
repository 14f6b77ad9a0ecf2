"""The manual's commands and snippets run, in a folder like a reader's."""

import re
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import irc
from tests.commands import ROOT, STEM, command
from tests.frontend.onnx.models import model_of, random

PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


def run_commands(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "irc":
            command(*arguments)


def save_model(source, result, shape, dims=None):
    """A small stand-in for the reader's network."""
    conv = make_node("Conv", [source, "w"], [result], strides=[4, 4, 4])
    weights = {"w": random(4, 3, 1, 1, 1)}
    model = model_of([conv], {source: random(*shape)}, weights, [result], dims=dims)
    onnx.save(model, "model.onnx")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


def test_the_readme_shows_the_real_example_and_its_real_output():
    def steady(text):
        return re.sub(r"(simulator in|L2 error) [\d.e-]+ ?(µs|ms|s|%)", r"\1", text)

    assert blocks("README", "ir") == [STEM.read_text()]
    prompt, shown = blocks("README", "console")[1].split("\n", 1)
    assert steady(shown) == steady(command(*prompt.split()[2:]).out)


@pytest.mark.parametrize("page", ["README", "commands", "report"])
def test_commands(page):
    save_model("x", "y", (1, 3, 4, 8, 8))
    run_commands(page)


def test_the_page_on_onnx():
    save_model("video", "y", (1, 3, 4, 8, 8), dims={"video": [1, 3, "D", "H", "W"]})
    run_commands("onnx")


def test_the_tutorial_after_its_export(rknpu):
    save_model("clip", "scores", (1, 3, 4, 8, 8))
    run_commands("tutorial")
    exec(blocks("tutorial", "python")[1], {})


@pytest.mark.slow
def test_the_tutorial_s_export():
    pytest.importorskip("torchvision", reason="the export needs PyTorch, which irc does not")
    exec(blocks("tutorial", "python")[0], {})
    assert list(irc.load("model.onnx").outputs) == ["scores"]


def test_the_pages_on_boards_files_and_int8(rknpu):
    save_model("x", "y", (1, 3, 4, 8, 8))
    run_commands("board")
    x = random(1, 3, 4, 8, 8)
    names = {"irc": irc, "graph": irc.load("model.onnx"), "x": x, "arrays": [x]}
    opening, native = blocks("board", "python")
    exec(opening, names)
    with irc.Session(names["program"]) as names["session"]:
        exec(native, names)
        np.testing.assert_array_equal(
            names["session"].convert("y", names["y"]), names["outputs"]["y"]
        )
    exec("".join(blocks("quantization", "python") + blocks("format", "python")), names)
    assert names["program"].summary()["precision"] == "int8"


def test_the_page_on_the_hardware():
    (task,) = irc.compile(irc.parse("graph g(x: float16[8]) { y = Relu(x) return y }")).tasks
    words = task.words.copy()
    words[task.relocations[0].word] += 4096 << 16  # the output, clear of the input
    exec(blocks("hardware", "python")[0], {"words": words})


def test_the_page_on_python():
    names = {}
    exec("".join(blocks("python", "python")), names)
    names["test_a_strided_convolution"]()
    names["test_four_cores_are_too_many"]()


def test_the_page_on_extending():
    """It registers an operator, so it runs in a process of its own."""
    script = "".join(blocks("extending", "python"))
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")
    ):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings}
