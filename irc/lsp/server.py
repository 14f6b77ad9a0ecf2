"""The Language Server Protocol's handlers. Each answers from an analyzed `Document`."""

import asyncio
import functools

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from irc.diagnostics import Diagnostic, IrcError, printable
from irc.frontend.text.formatter import formatted
from irc.frontend.text.source import Source
from irc.lsp.completion import Offer, offers
from irc.lsp.document import Document, Mention
from irc.version import __version__

_PAUSE = 0.1  # The seconds to wait after the last keystroke before checking the text.
_KINDS = {
    "operator": types.CompletionItemKind.Function,
    "attribute": types.CompletionItemKind.Property,
    "value": types.CompletionItemKind.Variable,
    "word": types.CompletionItemKind.EnumMember,
}

# The editor sends the whole text on each change. With incremental edits, pygls would treat form
# feeds and similar characters as line ends, and misplace the edit.
server = LanguageServer("irc", __version__, types.TextDocumentSyncKind.Full)


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
@server.feature(types.TEXT_DOCUMENT_DID_SAVE)
def check(params: types.DidOpenTextDocumentParams | types.DidSaveTextDocumentParams) -> None:
    _analyze.cache_clear()  # Files that the text's constants read may have changed on disk.
    _publish(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
async def check_after_a_pause(params: types.DidChangeTextDocumentParams) -> None:
    await asyncio.sleep(_PAUSE)
    latest = server.workspace.get_text_document(params.text_document.uri)
    if latest.version == params.text_document.version:
        _publish(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def forget(params: types.DidCloseTextDocumentParams) -> None:
    nothing = types.PublishDiagnosticsParams(params.text_document.uri, [])
    server.text_document_publish_diagnostics(nothing)


@server.feature(types.TEXT_DOCUMENT_HOVER)
def hover(params: types.HoverParams) -> types.Hover | None:
    document, mention = _mention(params)
    if mention is None:
        return None
    text = types.MarkupContent(types.MarkupKind.Markdown, mention.description)
    return types.Hover(text, _token_range(document, document.start_of(mention.word)))


@server.feature(types.TEXT_DOCUMENT_DEFINITION)
def definition(params: types.DefinitionParams) -> types.Location | None:
    document, mention = _mention(params)
    if mention is None or mention.declaration is None:
        return None
    place = _token_range(document, document.start_of(mention.declaration))
    return types.Location(params.text_document.uri, place)


@server.feature(
    types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=[*"(,=:"])
)
def completion(params: types.CompletionParams) -> types.CompletionList:
    document = _document(params.text_document.uri)
    found = offers(document, _offset(document.source, params.position))
    return types.CompletionList(is_incomplete=False, items=list(map(_item, found)))


@server.feature(types.TEXT_DOCUMENT_FORMATTING)
def formatting(params: types.DocumentFormattingParams) -> list[types.TextEdit] | None:
    source = _document(params.text_document.uri).source
    try:
        text = formatted(source)
    except IrcError:
        return None  # The syntax errors have already been published as diagnostics.
    whole = types.Range(types.Position(0, 0), _position(source, len(source.text)))
    return [] if text == source.text else [types.TextEdit(whole, text)]


def _document(uri: str) -> Document:
    return _analyze(uri, server.workspace.get_text_document(uri).source)


@functools.lru_cache(maxsize=4)
def _analyze(uri: str, text: str) -> Document:
    return Document(Source(text, to_fs_path(uri) if uri.startswith("file:") else None))


def _publish(uri: str) -> None:
    document = _document(uri)
    found = [_diagnostic(document, diagnostic) for diagnostic in document.diagnostics]
    version = server.workspace.get_text_document(uri).version
    server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, found, version))


def _diagnostic(document: Document, found: Diagnostic) -> types.Diagnostic:
    message, start = found.message, 0
    if found.line and found.location.file == document.source.file:
        start = document.source.offset_of(found.line, found.column or 1)
    elif found.location.file:
        message = f"{found.location}: {message}"
    place = _token_range(document, start)
    severity = types.DiagnosticSeverity[found.severity.capitalize()]
    return types.Diagnostic(place, printable(message), severity, found.rule, source="irc")


def _mention(params: types.HoverParams | types.DefinitionParams) -> tuple[Document, Mention | None]:
    document = _document(params.text_document.uri)
    return document, document.mention_at(_offset(document.source, params.position))


def _item(offer: Offer) -> types.CompletionItem:
    text = f"{offer.label}=" if offer.kind == "attribute" else offer.label
    kind = _KINDS[offer.kind]
    return types.CompletionItem(offer.label, kind=kind, detail=offer.detail, insert_text=text)


def _token_range(document: Document, start: int) -> types.Range:
    source = document.source
    return types.Range(_position(source, start), _position(source, document.end_of(start)))


def _position(source: Source, offset: int) -> types.Position:
    """Convert a character offset to an LSP position, whose columns are UTF-16 units by default."""
    place = source.at_offset(offset)
    before = (place.source_line or "")[: (place.column or 1) - 1]
    units = server.workspace.position_codec.client_num_units(before)
    return types.Position((place.line or 1) - 1, units)


def _offset(source: Source, position: types.Position) -> int:
    if position.line >= len(source.lines):
        return len(source.text)
    line, codec = source.lines[position.line], server.workspace.position_codec
    found = codec.position_from_client_units([f"{line}\n"], types.Position(0, position.character))
    return source.offset_of(position.line + 1, min(found.character, len(line)) + 1)
