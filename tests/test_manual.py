"""The manual's commands and snippets run, in a folder like a reader's."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnxruntime.quantization import quantize_static
from PIL import Image
from typer.main import get_command

import irc
from benchmarks import __main__ as benchmark
from benchmarks import features, scaling
from irc.cli import _app
from irc.selftest import runner
from tests.commands import ROOT, STEM, command
from tests.frontend.onnx.models import model_of, random

FILES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*/*.md"))]
PAGES = {path.stem: path for path in FILES}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


def run_commands(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "irc":
            command(*arguments)


def follow_guide(page):
    """Save each graph under its own name, and run the commands and the Python, as a reader does."""
    for graph in blocks(page, "ir"):
        Path(f"{irc.parse(graph).name}.ir").write_text(graph)
    run_commands(page)
    exec("".join(blocks(page, "python")), {})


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


def test_the_guide_to_graphs():
    follow_guide("graphs")
    Path("block.ir").write_text(Path("block.ir").read_text().replace("strides=", "stride="))
    assert blocks("graphs", "text")[0] in command("check", "block.ir", status=1).err


def test_the_guide_to_int8(tmp_path):
    save_model("x", "y", (1, 3, 4, 8, 8))
    (tmp_path / "samples").mkdir()
    for file in ("samples/first.npy", "test.npy"):
        np.save(file, x := random(1, 3, 4, 8, 8))
    reader = SimpleNamespace(get_next=[None, {"x": x}].pop)
    quantize_static("model.onnx", "model.qdq.onnx", reader)
    follow_guide("int8")


@pytest.mark.parametrize("page", PAGES)
def test_no_command_hides_from_these_tests(page):
    """One in a block is marked as shell, and one in a sentence has flags that exist."""
    text = PAGES[page].read_text("utf-8")
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        assert language == "sh" or not re.search(r"^(irc|make) ", block, re.MULTILINE)
    for name, rest in re.findall(r"`irc ([a-z]+)([^`]*)`", text):
        assert set(re.findall(r"--[a-z-]+", rest)) <= flags_of(name)


def flags_of(name):
    return {
        flag for option in get_command(_app([name])).commands[name].params for flag in option.opts
    }


def test_the_guide_to_models_after_its_export():
    save_model("clip", "scores", (1, 3, 4, 8, 8))
    run_commands("models")
    exec(blocks("models", "python")[2], {})


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torch"), reason="the export needs PyTorch, which irc does not")
def test_the_whole_guide_to_models():
    opening, export, running = blocks("models", "python")
    subprocess.run([sys.executable, "-c", opening + export], check=True)
    run_commands("models")
    exec(running, {})


def test_the_guide_to_boards(rknpu, monkeypatch):
    monkeypatch.setattr(runner, "PROBES", runner.PROBES[:3])
    save_model("x", "y", (1, 3, 4, 8, 8))
    follow_guide("board")


def make_lines(page, language):
    lines = "".join(blocks(page, language)).replace("$ ", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("make ")]


def made(arguments, folder):
    """What `make` prints, apart from the `make` that may be running the tests."""
    alone = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    return subprocess.check_output(arguments, cwd=folder, env=alone, encoding="utf-8")


@pytest.mark.slow
def test_the_readme_s_two_commands(tmp_path):
    running, testing = make_lines("README", "console")
    shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    assert "ok y" in made([*running, f"PYTHON={sys.executable}"], tmp_path / "clone")
    assert shlex.join(testing) in (ROOT / ".ci/run").read_text()  # which is what runs this test


@pytest.mark.slow
@pytest.mark.parametrize("line", make_lines("performance", "sh"), ids=shlex.join)
def test_the_page_on_performance(line, tmp_path, monkeypatch, capsys):
    """With small stand-ins for the models, and for the long chains."""
    (tmp_path / "examples").unlink()
    for name in ("examples", "folder", "zoo"):
        (tmp_path / name).mkdir()
        shutil.copy(STEM, name)
    figures = {"ok": True, "npu_cycles": 10**6, "compile_wall_s": 1}
    baseline = {"stem": {"input_shape": [1] * 5, "onnxruntime_ms": 1, "fp16": figures}}
    (tmp_path / "zoo/baseline.json").write_text(json.dumps(baseline))
    page = Path(shutil.copy(benchmark.PAGE, tmp_path))
    monkeypatch.setattr(benchmark, "PAGE", page)
    monkeypatch.setattr(scaling, "chain", lambda length, full=scaling.chain: full(length // 100))
    monkeypatch.setattr(scaling, "unet", lambda side, full=scaling.unet: full(side // 16))
    small = {name: each._replace(larger=features.Job()) for name, each in features.FEATURES.items()}
    monkeypatch.setattr(features, "FEATURES", small)
    if "DOCS=1" not in line:  # timing the host's kernels and the features once is enough
        monkeypatch.setitem(benchmark.PARTS, "host", lambda zoo: {})
        monkeypatch.setitem(benchmark.PARTS, "features", lambda zoo: {})
    recipe = made([*line, "--dry-run", "--no-print-directory"], ROOT).splitlines()[-1]
    monkeypatch.setattr(sys, "argv", shlex.split(recipe)[2:])
    benchmark.main()
    assert "| stem" in capsys.readouterr().out
    assert ("| stem" in page.read_text()) == ("DOCS=1" in line)


def test_the_pages_on_the_runtime_and_the_format():
    x = random(1, 3, 4, 8, 8)
    save_model("x", "y", x.shape)
    program = irc.compile(irc.load("model.onnx"))
    with irc.Session(program) as session:
        names = {"irc": irc, "program": program, "session": session, "x": x}
        exec("".join(blocks("runtime", "python") + blocks("format", "python")), names)
        np.testing.assert_array_equal(session.convert("y", names["y"]), session.run({"x": x})["y"])


def test_the_page_on_the_hardware():
    (task,) = irc.compile(irc.parse("graph g(x: float16[8]) { y = Relu(x) return y }")).tasks
    words = task.words.copy()
    words[task.relocations[0].word] += 4096 << 16  # the output, clear of the input
    exec(blocks("hardware", "python")[0], {"words": words})


def test_the_guide_to_applications(rknpu, monkeypatch):
    monkeypatch.setattr(
        "onnxruntime.InferenceSession", None
    )  # so that the guide's change is undone
    conv = make_node("Conv", ["x", "w"], ["y"], strides=[4, 4])
    model = model_of(
        [conv], {"x": random(1)}, {"w": random(4, 3, 1, 1)}, dims={"x": [1, 3, "H", "W"]}
    )
    onnx.save(model, "model.onnx")
    Image.effect_noise((64, 48), 50).save("photo.jpg")
    Path("photos").mkdir()
    shutil.copy("photo.jpg", "photos")
    follow_guide("applications")


def test_the_guide_to_video():
    save_model("x", "y", (1, 3, 4, 8, 8))
    follow_guide("video")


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


def test_the_readme_lists_every_page_and_no_two_share_a_name():
    readme = PAGES["README"].read_text("utf-8")
    assert [path.name for path in FILES[1:] if f"({path.relative_to(ROOT)})" not in readme] == []
    assert len(PAGES) == len(FILES)


def test_the_paths_that_the_manual_and_the_source_name_exist():
    pattern = r"(?<![\w/.-])(?:irc|docs/[a-z]+|benchmarks|examples|grammars|tests)/[\w/.]*[\w/]"
    files = [*FILES, *ROOT.glob("irc/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    named = {
        (file, path) for file in files for path in re.findall(pattern, file.read_text("utf-8"))
    }
    assert {(file, path) for file, path in named if not (ROOT / path).exists()} == set()
