"""Compares consecutive recorded turns, and creates one finding for each cause of a miss."""

import json
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from qmlx_plugins.chat import dialects, rules
from qmlx_plugins.chat.conversations.index import ConversationIndex
from qmlx_plugins.chat.divergence import Divergence, find_argument_change, find_divergence
from qmlx_plugins.chat.divergence.history import find_reply_change
from qmlx_plugins.chat.messages import Chat, ParsedMessage, parse_message
from qmlx_plugins.lint.findings import Evidence, Finding
from qmlx_plugins.lint.requests.records import Record

if TYPE_CHECKING:
    from qmlx_plugins.lint.requests.model import Model

MAX_CONVERSATIONS = 5_000
MAX_CHARACTERS = 32 * 2**20


@dataclass(eq=False)
class LoggedRequest:
    chat: Chat
    path: str
    size: int
    reply: ParsedMessage | None
    request: dict[str, Any] | None  # kept only when a template will render it


class RequestLog:
    """The requests of one log file, or of a directory with one request per file."""

    def __init__(self, model: "Model | None") -> None:
        self.request_count = 0
        self.pair_count = 0
        self.paired_paths: set[str] = set()
        self._model = model
        self._conversations: ConversationIndex[LoggedRequest] = ConversationIndex()
        self._size = 0  # total characters of the tracked requests
        self._causes: dict[tuple[str, str | None], tuple[Finding, Evidence]] = {}

    def add_record(self, record: Record) -> None:
        """Compare the request in `record`, if any, with the previous turn of its conversation."""
        body = dialects.find_request(record.value)
        if body is None:
            return
        self.request_count += 1
        if body.get("previous_response_id"):  # the server holds the history
            return
        request = dialects.convert_to_chat(body)
        request["template_arguments"] = dialects.extract_template_arguments(body)
        reply = dialects.extract_reply(record.value.get("response"))
        turn = LoggedRequest(
            Chat.from_request(request),
            record.source.path,
            record.span[1] - record.span[0],
            parse_message(reply) if reply else None,
            request if self._model else None,
        )
        if turn.chat.history and (previous := self._link_to_previous(turn)):
            self.pair_count += 1
            self.paired_paths.update((previous.path, turn.path))
            if difference := self._compare_requests(previous, turn):
                self._record_cost(record, *difference)

    def close(self) -> None:
        """Release the tracked conversations."""
        self._conversations = ConversationIndex()

    def get_findings(self) -> list[Finding]:
        return [replace(finding, evidence=evidence) for finding, evidence in self._causes.values()]

    def _link_to_previous(self, turn: LoggedRequest) -> LoggedRequest | None:
        """Track `turn` and return its previous turn. The oldest conversations are evicted."""
        conversations = self._conversations
        match = conversations.match_request(turn)
        previous = match.previous if match else None
        superseded = conversations.add_turn(turn, previous)
        self._size += turn.size - (superseded.size if superseded else 0)
        while (
            len(conversations.latest_turns) > MAX_CONVERSATIONS
            or self._size > MAX_CHARACTERS + turn.size
        ):
            conversations.remove_turn(oldest := next(iter(conversations.latest_turns)))
            self._size -= oldest.size
        return previous

    def _compare_requests(
        self, old: LoggedRequest, new: LoggedRequest
    ) -> tuple[Divergence, int] | None:
        divergence = find_divergence(old.chat, new.chat) or find_argument_change(old.chat, new.chat)
        is_new_conversation = (
            divergence
            and divergence.rule is rules.HISTORY_TRIMMED
            and not divergence.lost_characters
        )
        if divergence and (divergence.is_branch or is_new_conversation):
            return None
        model, reply_index = self._model, len(old.chat.history)
        difference = (divergence, divergence.lost_characters) if divergence else None
        if model and old.request and new.request:
            difference = model.compare_requests(old.request, new.request, divergence)
            difference = difference or model.find_ignored_reasoning(new.chat, reply_index)
        if difference or not old.reply:
            return difference
        divergence = find_reply_change(old.reply, new.chat, reply_index)
        if divergence is None:
            return None
        return divergence, model.count_tokens(
            old.reply.full_text
        ) if model else divergence.lost_characters

    def _record_cost(self, record: Record, divergence: Divergence, cost: int) -> None:
        cause = (divergence.code, divergence.setting or divergence.subject)
        finding, evidence = self._causes.get(cause) or self._create_finding(record, divergence)
        saving = evidence.append_only_saves + int(cost * divergence.append_only_fraction)
        if saving and not finding.setting:
            finding = replace(finding, setting=rules.APPEND_ONLY)
        turns, total = evidence.turns + 1, evidence.read_again + cost
        evidence = replace(evidence, turns=turns, read_again=total, append_only_saves=saving)
        self._causes[cause] = finding, evidence

    def _create_finding(self, record: Record, divergence: Divergence) -> tuple[Finding, Evidence]:
        message = divergence.summary.removesuffix(".") + (
            f" ({divergence.subject})" if divergence.subject else ""
        )
        rewrite = divergence.rule is rules.TEMPLATE_REWRITE
        fix = self._model.rewrite_fix if self._model and rewrite else None
        span = _locate_text(record, divergence.new_text)
        finding = record.source.create_finding(
            divergence.rule, span, message, divergence.cadence, fix
        )
        unit = "tokens" if self._model else "characters"
        evidence = Evidence(divergence.old_text, divergence.new_text, 0, 0, unit)
        return replace(finding, setting=divergence.setting), evidence


def _locate_text(record: Record, text: str) -> tuple[int, int]:
    """Return the span of `text` in `record`, or the record's start if it is absent."""
    raw, (start, end) = record.source.text, record.span
    plain = max(re.findall(r"[\w .-]+", text, re.ASCII), key=len, default="")
    encodings = [json.dumps(text, ensure_ascii=escaped)[1:-1] for escaped in (False, True)]
    for needle in filter(None, [*encodings, text, plain if len(plain) > 8 else ""]):
        if (offset := raw.find(needle, start, end)) >= 0:
            return offset, offset + len(needle)
    return start, start + 1
