"""`irc lsp` in a process of its own, driven by pygls's client as an editor would drive it."""

import asyncio
import os
import sys

import numpy as np
import pytest
from lsprotocol import types
from pygls.lsp.client import LanguageClient

from irc.cli import lsp
from tests.commands import ROOT, command

TEXT = """op Leak(x, slope=0.5) {
  y = LeakyRelu(x, negative_slope=slope)
  return y
}

graph net(x: float16[1, 4, 8, 8, 3] NDHWC) {
  w = Const(seed=1) : float16[1, 1, 1, 3, 8] DHWCN
  `😀` = Conv3D(x, w, strides=[1, 1, 2, 2, 1], pads=[0])
  out = Leak(`😀`, slope=0.1)
  return out
}
"""


class Editor:
    """One open file. A place is given as text with a | in it."""

    def __init__(self, folder):
        self.loop = asyncio.new_event_loop()
        self.folder = folder
        self.file = types.TextDocumentIdentifier((folder / "my net.ir").as_uri())
        self.text, self.version = "", 0
        self.wait(self._start())

    def wait(self, awaitable):
        return self.loop.run_until_complete(asyncio.wait_for(awaitable, 60))

    async def _start(self):
        self.client, self.published = LanguageClient("test", "1"), asyncio.Queue()

        @self.client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def receive(params):
            self.published.put_nowait(params)

        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
        await self.client.start_io(sys.executable, "-m", "irc", "lsp", env=environment)
        await self.client.initialize_async(types.InitializeParams(types.ClientCapabilities()))
        self.client.initialized(types.InitializedParams())
        item = types.TextDocumentItem(self.file.uri, "irc", 0, "")
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))

    async def stop(self):
        await self.client.shutdown_async(None)
        self.client.exit(None)
        await self.client.stop()

    def type(self, text):
        self.text, self.version = text, self.version + 1
        file = types.VersionedTextDocumentIdentifier(self.version, self.file.uri)
        change = types.TextDocumentContentChangeWholeDocument(text)

        async def send():
            self.client.text_document_did_change(types.DidChangeTextDocumentParams(file, [change]))

        self.wait(send())

    def errors(self):
        while (params := self.wait(self.published.get())).version != self.version:
            pass
        return [(found.code, self.within(found.range)) for found in params.diagnostics]

    def within(self, range):
        line = self.text.split("\n")[range.start.line].encode("utf-16-le")
        return line[2 * range.start.character : 2 * range.end.character].decode("utf-16-le")

    def position(self, place):
        before = self.text[: self.text.index(place.replace("|", "")) + place.index("|")].split("\n")
        return types.Position(len(before) - 1, len(before[-1].encode("utf-16-le")) // 2)

    def ask(self, method, params):
        async def request():
            return await self.client.protocol.send_request_async(method, params)

        return self.wait(request())

    def hover(self, place):
        found = self.ask("textDocument/hover", types.HoverParams(self.file, self.position(place)))
        return found and found.contents.value

    def definition(self, place):
        params = types.DefinitionParams(self.file, self.position(place))
        found = self.ask("textDocument/definition", params)
        return found and (found.range.start.line, self.within(found.range))

    def completions(self, place):
        params = types.CompletionParams(self.file, self.position(place))
        return {item.label for item in self.ask("textDocument/completion", params).items}

    def formatting(self):
        params = types.DocumentFormattingParams(self.file, types.FormattingOptions(2, True))
        return self.ask("textDocument/formatting", params)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    editor = Editor(tmp_path_factory.mktemp("a project"))
    yield editor
    editor.wait(editor.stop())
    editor.loop.close()


@pytest.fixture
def editor(started):
    started.type(TEXT)
    return started


def test_a_warning_has_its_severity_and_shows_beside_errors(editor):
    editor.errors()
    slip = TEXT.replace("[1, 1, 2, 2, 1]", "[1, 1, 1, 2, 2]")
    editor.type(slip)
    [found] = editor.wait(editor.published.get()).diagnostics
    assert (found.code, found.severity) == ("strides-ignored", types.DiagnosticSeverity.Warning)
    editor.type(slip.replace("= Leak(", "= Laek("))
    assert editor.errors() == [("unknown-operator", "Laek"), ("strides-ignored", "strides")]


def test_errors_come_and_go_as_you_type(editor):
    assert editor.errors() == []
    editor.type(TEXT.replace("2, 2, 1]", "2]").replace("= Leak(", "= Laek("))
    assert editor.errors() == [("strides-length", "strides"), ("unknown-operator", "Laek")]
    editor.type(TEXT.replace("seed=1", "seed=;").replace("x, w,", "x w,").replace("\n", "\r\n"))
    assert editor.errors() == [("syntax", ";"), ("syntax", "w")]
    editor.type(TEXT)
    assert editor.errors() == []


def test_a_constants_file_is_found_beside_the_text(editor):
    np.save(editor.folder / "w.npy", np.zeros((1, 1, 1, 3, 8)))
    editor.type(TEXT.replace("seed=1", 'file="w.npy"'))
    assert editor.errors() == []
    editor.type(TEXT.replace("seed=1", 'file="absent.npy"'))
    assert editor.errors() == [("file-read", "file")]


def test_hover_gives_inferred_types_and_rules(editor):
    for place in ("o|ut = ", "return |out", "Leak(`|😀", "return |y", "LeakyRelu(|x"):
        assert "float16[1, 4, 4, 4, 8] NDHWC" in editor.hover(place)
    about = editor.hover("Con|v3D")
    assert "float16[1, 4, 4, 4, 8] NDHWC" in about
    assert "strides-length" in about and "groups must be at least 1." in about
    about = editor.hover("|strides")
    assert "a list of integers" in about and "strides-length" in about and "x-rank" not in about
    assert "op Leak(x, slope=0.5)" in editor.hover("= |Leak(")
    assert editor.hover("[1, 1, |2") is editor.hover("|op Leak") is None


def test_go_to_definition(editor):
    assert editor.definition("Conv3D(x, |w") == (6, "w")
    assert editor.definition("Conv3D(|x") == (5, "x")
    assert editor.definition("LeakyRelu(x|") == (0, "x")
    assert editor.definition("Leak(`😀`|") == (7, "`😀`")
    assert editor.definition("= Le|ak(") == (0, "Leak")
    assert editor.definition("|slope=0.1") == editor.definition("=|slope") == (0, "slope")
    assert editor.definition("Con|v3D") is None


@pytest.mark.parametrize(
    ("typed", "some", "none"),
    [
        ("z = |", {"Conv3D", "Relu", "Leak", "Const"}, {"Data", "x"}),
        ("z = Con|", {"Conv3D"}, set()),
        ("z = Conv3D(|", {"x", "w", "out", "strides"}, {"y", "Relu"}),
        ("z = Conv3D(x, w, pads=[0],\n    str|", {"strides", "groups"}, {"pads", "w"}),
        ("z = Conv3D(x, w, |)", {"strides", "bias"}, {"slope"}),
        ("z = Conv3D(x, w, bias=|", {"w"}, {"strides"}),
        ("z = Leak(x, |", {"slope"}, {"strides"}),
        ("z = Const(|", {"seed", "file"}, {"source"}),
        ("z = Cast(x, dtype=|", {"int8"}, {"x"}),
        ("z = Relu(x) : |", {"float16"}, {"Relu"}),
        ("z = Relu(x) : int8[1, 2] |", {"NCHW"}, {"int8"}),
        ("// z = |", set(), {"Relu"}),
    ],
)
def test_completion_in_a_half_written_statement(editor, typed, some, none):
    editor.type(TEXT.replace("return out", f"{typed.replace('|', '')}\n  return out"))
    offered = editor.completions(typed)
    assert some <= offered and not none & offered


def test_the_rest_of_a_broken_file_still_answers(editor):
    editor.type(TEXT.replace("return out\n}\n", "z = Relu(out,,"))
    assert "float16[1, 4, 4, 4, 8] NDHWC" in editor.hover("|out = ")
    assert editor.definition("= |Leak(") == (0, "Leak")
    assert editor.formatting() is None


def test_formatting(editor):
    assert not editor.formatting()
    editor.type(TEXT.replace(", ", " ,") + "// 😀")
    [edit] = editor.formatting()
    assert edit.new_text == TEXT + "// 😀\n"
    assert edit.range == types.Range(types.Position(0, 0), types.Position(11, 5))


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(lsp, "find_spec", lambda name: None)
    assert "pip install 'pygls>=2'" in command("lsp", status=1).err
