"""`append_only`: a conversation keeps its first preamble, and changes are appended as notices."""

import json
import re
import time
from pathlib import Path

import xxhash

from qmlx_plugins.builtin.records import RecordStore
from qmlx_plugins.builtin.stability.history import ChangeNotice, HashedHistory, RenderingRecord
from qmlx_plugins.builtin.stability.released_records import find_released_rendering
from qmlx_plugins.builtin.stability.turn_states import TurnStates
from qmlx_plugins.chat import change_notices
from qmlx_plugins.chat.change_notices import (
    MAX_NOTICE_CHARACTERS,
    MAX_NOTICE_FRACTION,
    MIN_SHARED_CHARACTERS,
)
from qmlx_plugins.chat.conversations.continuations import Candidate, HistoryKeys
from qmlx_plugins.chat.messages import dump_json, validate_object_list
from qmlx_plugins.chat.notice_rendering import create_notice_message
from qmlx_plugins.chat.preamble import Preamble, iterate_preamble_splits
from qmlx_plugins.support.text import encode_utf8
from qmlx_plugins.types import Message, Request

MAX_RECORDS = 4096
MAX_PREAMBLES = 256
# Template arguments that keep the reasoning of earlier turns in the prompt.
KEEP_REASONING_ARGUMENTS = {
    "preserve_thinking": True,
    "keep_past_thinking": True,
    "clear_thinking": False,
    "drop_thinking": False,
    "truncate_history_thinking": False,
}


class AppendOnly:
    """Applies `append_only` to requests. Thread-safe."""

    def __init__(self, store_directory: Path | None) -> None:
        self.turns = TurnStates(
            RecordStore(list[Candidate[RenderingRecord]], store_directory, "notes", MAX_RECORDS)
        )
        self._released_records = RecordStore(
            list[RenderingRecord], store_directory, "notes", MAX_RECORDS
        )
        self._preambles: RecordStore[str] = RecordStore(
            str, store_directory, "preambles", MAX_PREAMBLES
        )

    def rewrite_request(self, request: Request) -> None:
        request.system_in_place = True
        request.template_arguments = KEEP_REASONING_ARGUMENTS | request.template_arguments
        if not (split := self._split_request(request)):
            return
        preamble, messages, keys, previous = split
        history = HashedHistory(messages)
        sent_digest = self._save_preamble(preamble)
        continued = previous and self._extend_rendering(previous, history, preamble, sent_digest)
        if isinstance(continued, str):
            request.append_only_restart, continued = continued, None
        frozen, notices = continued or (preamble, [])
        frozen_digest = previous.frozen_digest if previous and continued else sent_digest
        rendering = RenderingRecord(
            frozen_digest, sent_digest, notices, history.list_prefixes(), time.time()
        )
        fingerprint = _compute_digest(json.dumps([frozen_digest, notices]))
        self.turns.record_request(request, keys, Candidate(rendering, fingerprint, bool(continued)))
        if frozen_digest != sent_digest or notices:
            request.sent_messages = request.messages
        request.messages = frozen.prepend_to(_insert_notices(messages, notices))
        has_same_tools = dump_json(frozen.tools) == dump_json(preamble.tools)
        request.rendered_tools = None if has_same_tools else frozen.tools

    def _split_request(
        self, request: Request
    ) -> tuple[Preamble, list[Message], HistoryKeys, RenderingRecord | None] | None:
        """Return the preamble, the history, its keys, and the rendering of the turn it continues.

        Of the possible splits, the first whose history the server has seen is used.
        """
        client = re.sub(r"\d+", "", request.client)  # without its version, so an upgrade matches
        default_split = None
        for preamble, messages in iterate_preamble_splits(
            request.messages, validate_object_list(request.tools, "tools")
        ):
            keys = HistoryKeys(messages, [client, request.identity])
            if match := self.turns.match_request(keys):
                return preamble, messages, keys, match.state
            if released := find_released_rendering(
                self._released_records, messages, client, request.identity
            ):
                return preamble, messages, keys, released
            default_split = default_split or (preamble, messages, keys, None)
        return default_split

    def _extend_rendering(
        self,
        previous: RenderingRecord,
        history: HashedHistory,
        preamble: Preamble,
        sent_digest: str,
    ) -> tuple[Preamble, list[ChangeNotice]] | str:
        """Return the preamble and the notices to render, or the reason to restart without them."""
        shared_count = history.count_shared_messages(previous)
        notices = [
            notice
            for notice in previous.notices
            if notice.after.length < len(history.messages) and history.has_prefix(notice.after)
        ]
        if len(notices) == len(previous.notices):
            effective_digest = previous.sent_digest
        else:
            effective_digest = notices[-1].preamble_digest if notices else previous.frozen_digest
        effective = self._load_preamble(effective_digest)  # `frozen` with the notices applied
        frozen = self._load_preamble(previous.frozen_digest)
        if not (frozen and effective):
            return "its record of the first preamble was evicted"
        if history.sizes[shared_count] < MIN_SHARED_CHARACTERS:
            return "the unchanged part of the history was too short to be worth a notice"
        has_changed = sent_digest != previous.sent_digest
        if has_changed and not change_notices.is_similar_preamble(frozen, preamble):
            return "most of the preamble changed"
        if texts := change_notices.describe_changes(frozen, effective, preamble):
            index = history.find_newest_index(shared_count)
            index = max([index, *(notice.after.length for notice in notices)])
            prefix = history.get_prefix(index)
            notices += [ChangeNotice(prefix, text, sent_digest) for text in texts]
            prompt_length = len(dump_json(list(frozen))) + history.sizes[-1]
            if (
                sum(map(len, texts)) > MAX_NOTICE_CHARACTERS
                or sum(len(notice.text) for notice in notices) > MAX_NOTICE_FRACTION * prompt_length
            ):
                return "the change notices would have exceeded their size limit"
        if previous.frozen_digest != sent_digest:
            self._save_preamble(frozen)  # records expire by their last write
        return frozen, notices

    def _save_preamble(self, preamble: Preamble) -> str:
        text = dump_json(list(preamble))
        digest = _compute_digest(text)
        self._preambles.put(digest, text)
        return digest

    def _load_preamble(self, digest: str) -> Preamble | None:
        text = self._preambles.get(digest) or ""
        return Preamble(*json.loads(text)) if _compute_digest(text) == digest else None


def _compute_digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(encode_utf8(text))


def _insert_notices(messages: list[Message], notices: list[ChangeNotice]) -> list[Message]:
    result = list(messages)
    for notice in reversed(notices):
        result.insert(notice.after.length, create_notice_message(notice.text))
    return result
