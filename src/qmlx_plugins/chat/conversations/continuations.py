"""Matches a request to the turn that it continues, for settings that change the prompt.

A false match puts one conversation's text into another's prompt, so shared text is not enough. A
request continues a turn only if it contains a reply that this server generated in that
conversation, its scope is equal, and no other conversation has the same history.
"""

import copy
import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import xxhash

from qmlx_plugins.chat.messages import (
    dump_json,
    extract_text,
    get_function,
    parse_arguments,
    parse_message,
    validate_object_list,
)
from qmlx_plugins.support.text import encode_utf8

T = TypeVar("T")
Message = dict[str, Any]

LOOKBACK_COUNT = 8  # history prefixes to look up, newest first
MIN_DISTINCTIVE_LENGTH = 32  # characters; a shorter reply does not identify a conversation alone


@dataclass(frozen=True)
class Candidate(Generic[T]):
    """The state of one conversation after one turn. The field names are stored."""

    state: T
    fingerprint: str  # equal for candidates that give the same prompt
    is_verified: bool  # whether the history under its key has a reply generated with `state`


class Index(Protocol[T]):
    def get(self, key: str) -> T | None: ...

    def put(self, key: str, value: T) -> None: ...


class Match(NamedTuple, Generic[T]):
    """A history prefix that the server has seen. `state` is None unless the match is verified."""

    state: T | None


class _Chain(NamedTuple):
    """Hashes of a history prefix. They are stored as keys, so their inputs must not change."""

    all_messages: str
    replies_only: str  # unaffected by a client that rewrites its user messages or call ids

    def add_input(self, message: Message) -> "_Chain":
        """Add a message that is not a reply. Only user text counts: clients prune tool results."""
        role = str(message.get("role"))
        text = extract_text(message.get("content"), "") if role == "user" else ""
        return self._replace(all_messages=_hash_parts(self.all_messages, role, text.strip()))

    def add_reply(self, parts: Sequence[Message]) -> "_Chain":
        """Add the consecutive assistant messages `parts`, which a client may split a reply into."""
        text, calls = _extract_text(parts), _extract_calls(parts)
        return _Chain(
            _hash_parts(
                self.all_messages, "assistant", text, *(str(call.get("id")) for call in calls)
            ),
            _hash_parts(
                self.replies_only, text, *(str(get_function(call).get("name")) for call in calls)
            ),
        )

    def compute_reply_keys(self, parts: Sequence[Message]) -> list[str]:
        """Return the keys of the reply `parts` that follows this prefix, the strictest first."""
        calls, chain = _extract_calls(parts), self.add_reply(parts)
        arguments = [parse_arguments(get_function(call).get("arguments") or "{}") for call in calls]
        content = _extract_text(parts) + (json.dumps(arguments, sort_keys=True) if calls else "")
        reasoning = (
            "" if content else "".join(parse_message(part).reasoning for part in parts).strip()
        )
        if not (content or reasoning):
            return []
        keys = [_hash_parts(chain.all_messages, reasoning)]
        if calls or len(content or reasoning) >= MIN_DISTINCTIVE_LENGTH:
            keys.append(_hash_parts(chain.replies_only, content or reasoning))
        return keys


class HistoryKeys:
    """The index keys of one request's history. Requests with unequal `scope` share no key."""

    def __init__(self, messages: Sequence[Message], scope: object) -> None:
        chain = _Chain(
            _hash_parts("all", dump_json(scope)), _hash_parts("replies", dump_json(scope))
        )
        prefixes: list[tuple[_Chain, list[Message]]] = []  # each with the reply that follows it
        for is_reply, group in groupby(
            messages, lambda message: message.get("role") == "assistant"
        ):
            if is_reply:
                prefixes.append((chain, parts := list(group)))
                chain = chain.add_reply(parts)
                continue
            for index, message in enumerate(group):
                if index and message.get("role") == "user":  # the request may have had no reply
                    prefixes.append((chain, []))
                chain = chain.add_input(message)
        # A reply continues the assistant messages that end a request.
        ends_in_reply = bool(messages) and messages[-1].get("role") == "assistant"
        self._chain, partial_reply = prefixes[-1] if ends_in_reply else (chain, [])
        self._partial_reply = copy.deepcopy(partial_reply)  # hosts edit messages in place
        self.request_key = chain.all_messages
        self.lookup_keys = [
            key
            for prefix, reply in prefixes[::-1][:LOOKBACK_COUNT]
            for key in (*prefix.compute_reply_keys(reply), prefix.all_messages)
        ]

    def compute_reply_keys(self, reply: Message) -> list[str]:
        """Return the keys of this history followed by `reply`, or none if `reply` is empty."""
        keys = self._chain.compute_reply_keys([reply])
        if keys and self._partial_reply:
            return self._chain.compute_reply_keys([*self._partial_reply, reply])
        return keys


class ContinuationMatcher(Generic[T]):
    """Stores a state for each turn, and finds it for the turn's continuation. Thread-safe."""

    def __init__(self, index: Index[list[Candidate[T]]]) -> None:
        self._index = index
        self._lock = threading.Lock()  # makes the update of a key atomic

    def match_request(self, history: HistoryKeys) -> Match[T] | None:
        """Return None if the server has seen no recent prefix of `history`."""
        for key in history.lookup_keys:
            if candidates := self._index.get(key):
                is_verified = len(candidates) == 1 and candidates[0].is_verified
                return Match(candidates[0].state if is_verified else None)
        return None

    def record_request(self, history: HistoryKeys, candidate: Candidate[T]) -> None:
        """Store `candidate` for a continuation that lacks the reply, as after an interrupt."""
        self._add_candidate(history.request_key, candidate)

    def record_reply(self, reply_keys: Sequence[str], candidate: Candidate[T]) -> None:
        for key in reply_keys:
            self._add_candidate(key, replace(candidate, is_verified=True))

    def _add_candidate(self, key: str, new: Candidate[T]) -> None:
        """Store `new`. Two candidates make a key permanently ambiguous, so at most two are kept."""
        with self._lock:
            others = [
                other
                for other in self._index.get(key) or ()
                if other.fingerprint != new.fingerprint
            ]
            self._index.put(key, [*others[-1:], new])


def _hash_parts(*parts: str) -> str:
    return xxhash.xxh3_128_hexdigest(encode_utf8("\0".join(parts)))


def _extract_text(parts: Sequence[Message]) -> str:
    """Return the text without reasoning and whitespace, which clients do not send back exactly."""
    texts = (extract_text(part.get("content")).rpartition("</think>")[2] for part in parts)
    return "".join("".join(texts).split())


def _extract_calls(parts: Sequence[Message]) -> list[Message]:
    return [
        call
        for part in parts
        for call in validate_object_list(part.get("tool_calls"), "tool_calls")
    ]
