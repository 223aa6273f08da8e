"""Keep a streamed reply in an agent's history, however the stream loop ends.

    with keep_reply(stream, history) as chunks:
        for chunk in chunks:
            ...

This module uses only the standard library.
"""

import inspect
import json
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

__all__ = ["PartialReply", "akeep_reply", "keep_reply"]

Chunk = TypeVar("Chunk")
REASONING_FIELD = "reasoning_content"


@dataclass
class PartialReply:
    """Accumulates the first choice of a chat completion from its chunks."""

    content: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    _calls: dict[int, dict[str, Any]] = field(default_factory=dict, init=False, repr=False)

    def add(self, chunk: Any) -> None:
        """Add one chunk or a whole completion, as an object or as parsed JSON."""
        for choice in _get_field(chunk, "choices") or []:
            if _get_field(choice, "index"):
                continue
            delta = _get_field(choice, "delta") or _get_field(choice, "message")
            self.content += _get_field(delta, "content") or ""
            self.reasoning += (
                _get_field(delta, "reasoning_content") or _get_field(delta, "reasoning") or ""
            )
            self.finish_reason = _get_field(choice, "finish_reason") or self.finish_reason
            for part in _get_field(delta, "tool_calls") or []:
                self._add_call(part)

    @property
    def calls(self) -> list[dict[str, Any]]:
        """The tool calls that are complete."""
        return [call for call in self._calls.values() if self._is_complete(call["function"])]

    def message(self, reasoning_field: str | None = REASONING_FIELD) -> dict[str, Any]:
        """Return the assistant message. A `reasoning_field` of None omits the reasoning."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if reasoning_field and self.reasoning:
            message[reasoning_field] = self.reasoning
        if calls := self.calls:
            message["tool_calls"] = calls
        return message

    def _add_call(self, part: Any) -> None:
        index = _get_field(part, "index")
        if index is None:  # Without indexes, a call's first part is the one that has its id.
            index = len(self._calls) if _get_field(part, "id") else len(self._calls) - 1
        empty_call = {"id": "", "type": "function", "function": {"name": "", "arguments": ""}}
        call = self._calls.setdefault(index, empty_call)
        function = _get_field(part, "function")
        call["id"] = _get_field(part, "id") or call["id"]
        call["function"]["name"] = _get_field(function, "name") or call["function"]["name"]
        call["function"]["arguments"] += _get_field(function, "arguments") or ""

    def _is_complete(self, function: dict[str, str]) -> bool:
        if not function["name"]:
            return False
        if not function["arguments"]:  # They may be empty, or may not have arrived yet.
            return self.finish_reason in ("stop", "tool_calls")
        try:
            return isinstance(json.loads(function["arguments"]), dict)
        except ValueError:
            return False


@contextmanager
def keep_reply(
    stream: Iterable[Chunk],
    history: list[Any],
    *,
    reasoning_field: str | None = REASONING_FIELD,
) -> Iterator[Iterator[Chunk]]:
    """Yield `stream`'s chunks. On any exit, append the reply to `history` and close `stream`."""
    if not isinstance(stream, Iterable) or _get_field(stream, "choices") is not None:
        raise _create_stream_error(stream, "use stream=True, and akeep_reply for an async client")
    reply = PartialReply()
    try:
        yield (_record_chunk(reply, chunk) for chunk in stream)
    finally:
        _append_reply(reply, history, reasoning_field)
        if close := getattr(stream, "close", None):
            close()


@asynccontextmanager
async def akeep_reply(
    stream: AsyncIterable[Chunk],
    history: list[Any],
    *,
    reasoning_field: str | None = REASONING_FIELD,
) -> AsyncIterator[AsyncIterator[Chunk]]:
    """Do the same as `keep_reply` for an async `stream`."""
    if not isinstance(stream, AsyncIterable):
        raise _create_stream_error(
            stream, "await a stream=True request, or use keep_reply if it is sync"
        )
    reply = PartialReply()
    try:
        yield (_record_chunk(reply, chunk) async for chunk in stream)
    finally:
        # Append before any await, which could be canceled.
        _append_reply(reply, history, reasoning_field)
        close = getattr(stream, "aclose", None) or getattr(stream, "close", None)
        if close and inspect.isawaitable(close_result := close()):
            await close_result


def _record_chunk(reply: PartialReply, chunk: Chunk) -> Chunk:
    reply.add(chunk)
    return chunk


def _append_reply(reply: PartialReply, history: list[Any], reasoning_field: str | None) -> None:
    message = reply.message(reasoning_field)
    if any(value for key, value in message.items() if key != "role"):
        history.append(message)


def _create_stream_error(stream: object, resolution: str) -> TypeError:
    return TypeError(f"expected a stream of chunks, not {type(stream).__name__}: {resolution}")


def _get_field(source: Any, name: str) -> Any:
    return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
