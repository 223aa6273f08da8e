"""Parses JSON and JSON Lines into records that keep their span in the file."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from io import StringIO
from itertools import chain
from typing import Any, NamedTuple, TextIO

import orjson

from qmlx_plugins.lint.source_text import Source
from qmlx_plugins.support.errors import InputError

MAX_RECORD_LENGTH = 64 * 2**20
_SPACE = re.compile(r"\s*")
_NON_JSON_SYNTAX = {("```", "~~~"): "a Markdown code fence", ("//", "/*", "#"): "a comment"}
_DECODER = json.JSONDecoder()


class Record(NamedTuple):
    value: Any
    source: Source
    span: tuple[int, int]


def read_json_lines(
    path: str, head: str, stream: TextIO, report: Callable[[str], None]
) -> Iterator[Record]:
    """Yield the records of `head` and then of `stream`, and pass invalid lines to `report`."""
    rest = iter(lambda: stream.readline(MAX_RECORD_LENGTH + 1), "")
    for number, line in enumerate(chain(StringIO(head), rest), 1):
        if len(line) > MAX_RECORD_LENGTH:
            raise InputError(f"line {number} is longer than {MAX_RECORD_LENGTH >> 20} MiB")
        if line.isspace():
            continue
        try:
            value = _parse_json(line)
        except json.JSONDecodeError as error:
            cause = _describe_error(error)
            report(f"line {number} is not valid JSON: {cause} at column {error.pos + 1}")
        else:
            yield Record(value, Source(path, line, number), (0, len(line)))


def _parse_json(line: str) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:  # json.dumps writes NaN and lone surrogates
        return json.loads(line)


def read_json_documents(source: Source) -> Iterator[Record]:
    """Yield each top-level JSON value, or each item of a top-level array of objects."""
    text = source.text
    position = _skip_whitespace(text, 0)
    try:
        while position < len(text):
            value, end = _DECODER.raw_decode(text, position)
            if value and isinstance(value, list) and all(isinstance(v, dict) for v in value):
                for item in value:
                    start = _skip_whitespace(text, position + 1)
                    stop = _DECODER.raw_decode(text, start)[1]
                    yield Record(item, source, (start, stop))
                    position = _skip_whitespace(text, stop)
            else:
                yield Record(value, source, (position, end))
            position = _skip_whitespace(text, end)
    except json.JSONDecodeError as error:
        location = f"line {error.lineno} column {error.colno}"
        raise InputError(f"not valid JSON: {_describe_error(error)} at {location}") from error


def _describe_error(error: json.JSONDecodeError) -> str:
    """Name the text at `error.pos` if an editor or a chat page is likely to have added it."""
    for prefixes, description in _NON_JSON_SYNTAX.items():
        if error.doc.startswith(prefixes, error.pos):
            return f"remove {description}"
    character = error.doc[error.pos : error.pos + 1]
    if not character.isascii():
        name = unicodedata.name(character, "character").lower()
        return f"unexpected {name} (U+{ord(character):04X})"
    return error.msg.removesuffix(" at")


def _skip_whitespace(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position
