"""Stores each conversation's last turn, so that a cold turn after a restart can be diagnosed.

A record has the preamble, and only hashes of the rest of the history and of the tokens.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from qmlx_plugins.builtin.records import RecordStore
from qmlx_plugins.builtin.stability.diagnosis import (
    MAX_GENERATION_PROMPT_TOKENS,
    PreviousTurn,
    count_processed_tokens,
)
from qmlx_plugins.chat import rules
from qmlx_plugins.chat.conversations.matcher import LOOKBACK_KEY_COUNT, ConversationMatcher
from qmlx_plugins.chat.conversations.matching import is_new_conversation
from qmlx_plugins.chat.divergence import Divergence, find_divergence
from qmlx_plugins.chat.divergence.append_only import get_opening_context
from qmlx_plugins.chat.messages import (
    Chat,
    ParsedMessage,
    compute_prefix_keys,
    dump_json,
    parse_arguments,
)
from qmlx_plugins.config.schema import StabilityConfig
from qmlx_plugins.support.text import encode_utf8, measure_common_prefix
from qmlx_plugins.support.tokens import Tokens
from qmlx_plugins.types import Turn

MAX_RECORDS = 64
BLOCK_TOKENS = 128  # the precision with which the hashes locate a difference


@dataclass(eq=False)
class TurnRecord:
    """The field names are JSON keys in `turns-v1`."""

    model: str
    settings: str  # `StabilityConfig` as JSON
    prompt_tokens: int
    read_tokens: int  # fewer than `prompt_tokens` if the prefill did not finish
    head: Chat  # the request, with its history truncated to the opening context
    history: list[int]  # a hash of each message
    blocks: list[int]  # a hash of each block of tokens


class TurnRecordStore(ConversationMatcher[Turn, TurnRecord]):
    """The on-disk index of conversations. Thread-safe."""

    def __init__(self, store_directory: Path) -> None:
        self._records = RecordStore(TurnRecord, store_directory, "turns", MAX_RECORDS)

    def save_turn(self, turn: Turn, settings: StabilityConfig) -> None:
        chat, tokens = turn.chat, turn.tokens
        if not chat.keys or tokens is None:
            return
        newest_key, *older_keys = _compute_keys(turn)
        record = TurnRecord(
            turn.model,
            settings.model_dump_json(),
            len(tokens),
            count_processed_tokens(turn),
            replace(chat, history=get_opening_context(chat), keys=()),
            list(map(_hash_message, chat.history)),
            _hash_blocks(tokens, len(tokens)),
        )
        self._records.put(newest_key, record)
        for key in older_keys if turn.previous else ():
            self._records.remove(key)

    def find_previous_turn(self, turn: Turn) -> PreviousTurn | None:
        """Return the recorded turn that `turn` follows, or None if no record matches."""
        if turn.tokens is None or (match := self.match_request(turn)) is None:
            return None
        record = match.previous
        old, new = match.previous_chat, turn.chat
        resent_history = new.history[: len(record.history)]
        shared_tokens = _estimate_shared_tokens(record, turn.tokens)
        return PreviousTurn(
            old,
            record.model,
            len(old.system) + len(record.history),
            record.prompt_tokens,
            record.read_tokens,
            shared_tokens,
            StabilityConfig().model_copy(update=json.loads(record.settings)),
            lambda: (
                find_divergence(old, replace(new, history=resent_history))
                or _find_history_edit(record, new)
            ),
            lambda: max(
                0, _estimate_known_tokens(record, turn) - max(shared_tokens, turn.cached_tokens)
            ),
        )

    def _iterate_candidates(self, request: Turn) -> Iterator[tuple[TurnRecord, Chat]]:
        """Yield the record under the newest key of `request`.

        A record has only hashes of the messages after the opening context, so its chat takes them
        from `request`. An edit to them is found by `_find_history_edit`, and not by the match.
        """
        if is_new_conversation(request.request.messages):
            return
        if record := next(filter(None, map(self._records.get, _compute_keys(request))), None):
            opening = record.head.history
            remainder = request.chat.history[len(opening) : len(record.history)]
            yield record, replace(record.head, history=opening + remainder)


def _compute_keys(turn: Turn) -> list[str]:
    """Return the record keys of `turn` in lookup order. They are stored, and so is their seed.

    The keys that omit the first message, which clients change, come before those that have it.
    """
    chat = turn.chat
    later_keys = compute_prefix_keys(turn.request.messages[len(chat.system) + 1 :], "later")[1:]
    return [*later_keys[::-1][:LOOKBACK_KEY_COUNT], *chat.keys[::-1][:LOOKBACK_KEY_COUNT]]


def _estimate_known_tokens(record: TurnRecord, turn: Turn) -> int:
    """Estimate from character counts how many tokens of `turn` were in the recorded prompt."""
    chat = turn.chat
    recorded_hashes = set(record.history)
    messages = chat.history[len(record.head.history) :]
    new_size = sum(
        message.size for message in messages if _hash_message(message) not in recorded_hashes
    )
    total_size = chat.count_characters_from(0) + sum(len(tool.definition) for tool in chat.tools)
    return min(record.prompt_tokens, int(turn.prompt_tokens * (1 - new_size / max(1, total_size))))


def _list_block_ends(length: int) -> range:
    """Align blocks to the start of the generation prompt, so that a continuation matches all."""
    return range(length - MAX_GENERATION_PROMPT_TOKENS, 0, -BLOCK_TOKENS)[::-1]


def _hash_blocks(tokens: Tokens, length: int) -> list[int]:
    return [
        xxhash.xxh3_64_intdigest(tokens[max(0, end - BLOCK_TOKENS) : end].data)
        for end in _list_block_ends(length)
    ]


def _estimate_shared_tokens(record: TurnRecord, tokens: Tokens) -> int:
    """Return the length of the common prefix of the two prompts, rounded down to a block end."""
    block_count = measure_common_prefix(record.blocks, _hash_blocks(tokens, record.prompt_tokens))
    return [0, *_list_block_ends(record.prompt_tokens)][block_count]


def _hash_message(message: ParsedMessage) -> int:
    calls = [(call.name, parse_arguments(call.arguments)) for call in message.calls]
    parts = [message.role, message.text.strip(), message.reasoning.strip(), calls]
    return xxhash.xxh3_64_intdigest(encode_utf8(dump_json(parts)))


def _find_history_edit(record: TurnRecord, new: Chat) -> Divergence | None:
    index = measure_common_prefix(record.history, list(map(_hash_message, new.history)))
    if index == min(len(record.history), len(new.history)):
        return None
    role = new.history[index].role
    position = len(new.system) + index
    rule = rules.RESULT_REPLACED if role == "tool" else rules.HISTORY_EDITED
    summary = f"Message {position} is not as it was sent before."
    return Divergence(rule, position, role, "", "", summary, new.count_characters_from(position))
