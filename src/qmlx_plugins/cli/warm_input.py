"""Converts the input file of `warm` into a chat request, using the linter's parsers."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any, TextIO

from qmlx_plugins.chat.dialects import Json, convert_to_chat, find_request
from qmlx_plugins.chat.messages import Chat
from qmlx_plugins.cli.common import CommandError
from qmlx_plugins.cli.warm_selection import SelectedRequest, select_main_request
from qmlx_plugins.lint import files
from qmlx_plugins.lint.checker import detect_format
from qmlx_plugins.lint.requests import records
from qmlx_plugins.lint.source_text import Source
from qmlx_plugins.support.errors import InputError


def read_request(path: Path, tools: Path | None) -> SelectedRequest:
    """Return the main request recorded in `path`, or one with its text as the system prompt.

    `tools` is the path of a JSON list of tools, which replaces the request's own.
    """
    with _open_input(path) as stream:
        head, kind = detect_format(stream)
        kind_from_name = files.get_file_kind(str(path))
        if kind_from_name and (kind == "text" or kind_from_name == "json"):
            kind = kind_from_name
        if kind in ("json", "jsonl"):
            selection = _select_request(
                _read_json_values(path, head, stream, is_jsonl=kind == "jsonl")
            )
        elif kind == "text":
            system = {"role": "system", "content": _read_text(head, stream)}
            selection = SelectedRequest({"messages": [system]}, 1, 1)
        else:
            raise InputError("give a system prompt as plain text, or a request as JSON")
        body = selection.request
        if selection.request_count > 1:  # drop the history: it is slow to prefill and not pinned
            body["messages"] = [
                *takewhile(lambda message: message.get("role") != "assistant", body["messages"])
            ]
        if tools:
            body["tools"] = _read_tools(tools)
        chat = Chat.from_request(body)
        if not (chat.system_text.strip() or chat.tools):
            raise InputError("it has no system prompt and no tools, so there is nothing to pin")
    if not chat.history:
        body["messages"].append({"role": "user", "content": "Hello"})  # chat templates require one
    return selection


def _read_tools(path: Path) -> list[Json]:
    with _open_input(path) as stream:
        match list(_read_json_values(path, "", stream, is_jsonl=False)):
            case [{"tools": list(definitions)}] | [*definitions]:
                tools: list[Json] = (
                    convert_to_chat({"messages": [], "tools": definitions})["tools"] or []
                )
        if not (tools and all(isinstance(tool.get("function"), dict) for tool in tools)):
            raise InputError("not a JSON list of tools, each with a name")
    return tools


@contextmanager
def _open_input(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as stream:
            yield stream
    except UnicodeDecodeError:
        raise CommandError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (InputError, ValueError, RecursionError) as error:
        raise CommandError(f"{path}: {error}") from None


def _read_text(head: str, stream: TextIO) -> str:
    text = head + stream.read(records.MAX_RECORD_LENGTH + 1)
    if len(text) > records.MAX_RECORD_LENGTH:
        raise InputError(f"larger than the limit of {records.MAX_RECORD_LENGTH >> 20} MiB")
    if "\0" in text:
        raise InputError("holds NUL bytes; save it as UTF-8 text")
    return text


def _read_json_values(path: Path, head: str, stream: TextIO, *, is_jsonl: bool) -> Iterator[Any]:
    def raise_input_error(problem: str) -> None:
        raise InputError(problem)

    if is_jsonl:
        json_records = records.read_json_lines(str(path), head, stream, raise_input_error)
    else:
        json_records = records.read_json_documents(Source(str(path), _read_text(head, stream)))
    return (record.value for record in json_records)


def _select_request(values: Iterator[Any]) -> SelectedRequest:
    selection = select_main_request(filter(None, map(find_request, values)))
    if selection is None:
        raise InputError('no OpenAI or Anthropic request found; it needs "messages"')
    return selection
