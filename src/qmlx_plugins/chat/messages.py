"""Parses an OpenAI chat request into the parts that a chat template renders."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson
import xxhash

from qmlx_plugins.support.errors import InputError
from qmlx_plugins.support.text import encode_utf8

SYSTEM_ROLES = ("system", "developer")
KEYED_ROLES = ("user", "assistant")  # its repr is hashed into stored keys, so it must stay a tuple
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "reasoning_text")


class Call(NamedTuple):
    """A tool call. Its repr is hashed into stored digests, so its names must not change."""

    name: str
    arguments: str


class ParsedMessage(NamedTuple):
    """One message. Turn records store the fields in this order."""

    role: str
    text: str
    calls: tuple[Call, ...] = ()
    reasoning: str = ""
    reasoning_field: str = ""
    attachments: int = 0  # a hash of the content that is not text, such as images

    @property
    def full_text(self) -> str:
        return self.reasoning + self.text + "".join([call.arguments for call in self.calls])

    @property
    def size(self) -> int:
        """The length of `full_text` in characters."""
        return len(self.full_text if self.calls or self.reasoning else self.text)


class Tool(NamedTuple):
    name: str
    definition: str


@dataclass(frozen=True, slots=True)
class Chat:
    """An immutable snapshot of a request. The field names are JSON keys in turn records."""

    tools: tuple[Tool, ...] = ()
    system: tuple[ParsedMessage, ...] = ()  # the leading system messages
    history: tuple[ParsedMessage, ...] = ()  # all later messages
    keys: tuple[str, ...] = ()  # from `compute_prefix_keys`
    arguments: tuple[tuple[str, str], ...] = ()  # template arguments: name and JSON value
    moved_up: tuple[str, ...] = ()  # late system messages that the host merged into the first
    system_in_place: bool = False  # whether late system messages keep their positions

    @classmethod
    def from_request(cls, request: Mapping[str, Any]) -> "Chat":
        """Parse `request`, which has some or all of the fields of a `Request`."""
        raw_messages = validate_object_list(request.get("messages"), "messages")
        messages = tuple(map(parse_message, raw_messages))
        start = find_history_start(raw_messages)
        raw_tools = validate_object_list(request.get("tools"), "tools")
        tools = tuple(
            Tool(get_tool_name(raw), dump_json(_strip_cache_control(raw))) for raw in raw_tools
        )
        arguments = request.get("template_arguments", {})
        if effort := request.get("reasoning_effort"):
            arguments = {"reasoning_effort": effort} | arguments
        return cls(
            tools,
            messages[:start],
            messages[start:],
            tuple(compute_prefix_keys(raw_messages)),
            tuple((str(name), dump_json(value)) for name, value in arguments.items()),
            tuple(request.get("late_system", ())),
            bool(request.get("system_in_place")),
        )

    def __deepcopy__(self, _: object) -> "Chat":
        return self

    @property
    def preamble(self) -> tuple[object, ...]:
        return self.tools, self.system

    def extends(self, old: "Chat") -> bool:
        """Return whether this chat is `old` with zero or more messages appended."""
        return self.preamble == old.preamble and self.history[: len(old.history)] == old.history

    @property
    def system_text(self) -> str:
        return "\n".join(message.text for message in self.system)

    def count_characters_from(self, index: int) -> int:
        """Count the characters from message `index` to the end, in `system + history`."""
        return sum(message.size for message in (self.system + self.history)[index:])


def validate_object_list(value: Any, name: str) -> list[dict[str, Any]]:
    """Return `value` as a list of JSON objects, or raise `InputError`. None is an empty list."""
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise InputError(f"`{name}` must be a list of objects")
    return value


def find_history_start(messages: Sequence[Mapping[str, Any]]) -> int:
    """Return the index of the first message after the leading system messages."""
    indices = (
        index for index, message in enumerate(messages) if message.get("role") not in SYSTEM_ROLES
    )
    return next(indices, len(messages))


def dump_json(value: Any) -> str:
    """Serialize `value` as compact JSON, preserving key order."""
    try:
        return orjson.dumps(value).decode()
    except TypeError:  # orjson rejects integers over 64 bits and lone surrogates
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def parse_arguments(arguments: Any) -> Any:
    """Parse tool-call `arguments` as a host does for the template. Invalid JSON is unchanged."""
    try:
        return json.loads(arguments)
    except (TypeError, ValueError, RecursionError):
        return arguments


def extract_text(content: Any, separator: str = "\n") -> str:
    """Return the text of a string or a list of parts. Templates use the `separator` ""."""
    if isinstance(content, list):
        return separator.join([str(part["text"]) for part in content if _is_text(part)])
    return content if isinstance(content, str) else ""


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and "text" in part


def compute_prefix_keys(
    messages: Iterable[Mapping[str, Any]], seed: str = "", roles: Sequence[str] = KEYED_ROLES
) -> list[str]:
    """Return, for each message with one of `roles`, a hash of all such messages up to it.

    The hash omits reasoning and surrounding whitespace, which clients do not resend exactly. Pins
    and turn records are stored under these keys, so the hashed bytes must never change. They
    include the repr of `roles`, which differs between a list and a tuple.
    """
    hasher = xxhash.xxh3_128(encode_utf8(f"{roles}{seed}"))
    keys = []
    for message in messages:
        if (role := message.get("role")) not in roles:
            continue
        text = extract_text(message.get("content"), "")
        if role == "assistant":
            text = text.rpartition("</think>")[2]
        tool_calls = message.get("tool_calls")
        calls = tool_calls if isinstance(tool_calls, list) else ()
        call_ids = [call.get("id") for call in calls if isinstance(call, dict)]
        hasher.update(encode_utf8(f"\0{role}\0{text.strip()}{call_ids}"))
        keys.append(hasher.hexdigest())
    return keys


def get_function(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the object with the name and schema of a tool, or the name and arguments of a call."""
    function = entry.get("function")
    return function if isinstance(function, dict) else entry


def parse_message(raw: Mapping[str, Any]) -> ParsedMessage:
    role, content = str(raw.get("role")), raw.get("content")
    text = extract_text(content)
    if role != "assistant":
        return ParsedMessage(role, text, attachments=_hash_attachments(content))
    calls = tuple(
        _parse_call(call) for call in validate_object_list(raw.get("tool_calls"), "tool_calls")
    )
    for field in REASONING_FIELDS:
        if reasoning := raw.get(field):
            return ParsedMessage(role, text, calls, extract_text(reasoning), field)
    return ParsedMessage(role, text, calls)


def _hash_attachments(content: Any) -> int:
    if isinstance(content, str | None):
        return 0
    parts = content if isinstance(content, list) else [content]
    attachments = [_strip_cache_control(part) for part in parts if not _is_text(part)]
    return xxhash.xxh3_64_intdigest(encode_utf8(dump_json(attachments))) if attachments else 0


def _strip_cache_control(value: Any) -> Any:
    """Remove Anthropic's cache marker, which moves from turn to turn and is not rendered."""
    if isinstance(value, dict) and "cache_control" in value:
        return {key: item for key, item in value.items() if key != "cache_control"}
    return value


def _parse_call(raw: Mapping[str, Any]) -> Call:
    function = get_function(raw)
    arguments = function.get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else dump_json(arguments)
    return Call(str(function.get("name")), text)


def get_tool_name(raw: Mapping[str, Any]) -> str:
    return str(get_function(raw).get("name") or raw.get("type"))
