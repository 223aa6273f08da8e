"""Extracts and checks the prompt strings in YAML, JSON and TOML files."""

import json
import re
import tomllib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from qmlx_plugins.lint import prompts
from qmlx_plugins.lint.source_text import PromptSegment, ScanResult, Source
from qmlx_plugins.support.errors import InputError
from qmlx_plugins.support.text import split_words

Spans = defaultdict[str, deque[tuple[int, int]]]

_PROMPT_WORDS = {"prompt", "prompts", "instructions", "instruction", "backstory"}
_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'
_TOML_TOKEN = (
    rf'''#.*|(?s:"""(?:[^\\]|\\.)*?"{{3,5}}|\'{{3}}.*?\'{{3,5}})|{_JSON_STRING}|'[^']*\''''
)
_MAX_DEPTH = 200


def read_json(source: Source, documents: list[Any]) -> ScanResult:
    return _scan_documents(
        source, documents, _find_string_spans(source.text, _JSON_STRING, json.loads)
    )


def read_toml(source: Source) -> ScanResult:
    try:
        document = tomllib.loads(source.text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"not valid TOML: {error}") from error
    spans = _find_string_spans(
        source.text, _TOML_TOKEN, lambda raw: tomllib.loads(f"x = {raw}")["x"]
    )
    return _scan_documents(source, [document], spans)


def read_yaml(source: Source) -> ScanResult:
    import yaml  # slow to import, and most runs do not need it

    spans: Spans = defaultdict(deque)
    stack: list[list[Any]] = [[]]
    anchors: dict[str, str] = {}
    # Events, unlike a loader, accept any tag and do not expand aliases of collections.
    try:
        for event in yaml.parse(source.text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            if isinstance(event, yaml.ScalarEvent):
                spans[event.value].append(_get_yaml_span(event))
                stack[-1].append(event.value)
                anchors[event.anchor or ""] = event.value
            elif isinstance(event, yaml.AliasEvent):
                stack[-1].append(anchors.get(event.anchor or ""))
            elif isinstance(event, yaml.CollectionStartEvent):
                stack.append([])
                if len(stack) > _MAX_DEPTH:
                    raise InputError(f"nested more than {_MAX_DEPTH} levels deep")
            elif isinstance(event, yaml.CollectionEndEvent):
                items = stack.pop()
                pairs = zip(map(str, items[::2]), items[1::2], strict=False)
                stack[-1].append(dict(pairs) if isinstance(event, yaml.MappingEndEvent) else items)
    except yaml.YAMLError as error:
        raise InputError(f"not valid YAML: {' '.join(str(error).split())}") from error
    return _scan_documents(source, stack[0], spans)


def _get_yaml_span(event: Any) -> tuple[int, int]:
    return event.start_mark.index, event.end_mark.index


def _find_string_spans(text: str, pattern: str, decode: Callable[[str], str]) -> Spans:
    """Map each decoded string to its spans, because the parsers do not report positions."""
    spans: Spans = defaultdict(deque)
    for match in re.finditer(pattern, text):
        if not match[0].startswith("#"):
            spans[decode(match[0])].append(match.span())
    return spans


def _scan_documents(source: Source, documents: list[Any], spans: Spans) -> ScanResult:
    scan = ScanResult()
    in_prompts = "prompt" in source.path.lower()
    role = prompts.infer_role_from_path(source.path) if in_prompts else None
    for text, found_role, is_prompt in _iterate_strings(documents, role, in_prompts):
        occurrences = spans[text]
        span = occurrences.popleft() if len(occurrences) > 1 else occurrences[0]
        scan.strings.append(span)
        if is_prompt or prompts.is_chat_template(text):
            segment = PromptSegment(text, found_role, span)
            scan.segments.append(segment)
            scan.findings += prompts.check_segment(source, segment)
    return scan


def _iterate_strings(
    value: Any, role: str | None, is_prompt: bool
) -> Iterator[tuple[str, str | None, bool]]:
    """Yield each string in `value`, its inferred role, and whether it is a prompt."""
    if isinstance(value, str):
        yield value, role, is_prompt
    elif isinstance(value, list):
        if len(value) == 2 and value[0] in ("system", "user", "human", "assistant"):
            role, is_prompt = prompts.infer_role_from_name(value[0]), True
        for item in value:
            yield from _iterate_strings(item, role, is_prompt)
    elif isinstance(value, dict):
        declared = value.get("role")
        message_role = prompts.infer_role_from_name(declared) if isinstance(declared, str) else None
        message_role = "tool" if declared == "tool" else message_role
        for key, item in value.items():
            key_role = prompts.infer_role_from_name(key)
            is_prompt_key = not _PROMPT_WORDS.isdisjoint(split_words(key))
            # A table named `system` often contains application settings instead of a prompt.
            if key_role == "system" and isinstance(item, dict) and not (is_prompt_key or is_prompt):
                key_role = None
            item_role = message_role or key_role or role
            yield from _iterate_strings(
                item, item_role, is_prompt or is_prompt_key or item_role == "system"
            )
