"""Reads the `notes-v1` and `pins-v1` records that have no identity and no `Candidate`.

The first release matched conversations by shared text, so one of its records may hold another
conversation's preamble. It is used only if the records prove that it does not. The turn then
stores a current record, and the conversation no longer needs this module.
"""

from collections.abc import Mapping

from qmlx_plugins.builtin.records import RecordStore
from qmlx_plugins.builtin.stability.history import RenderingRecord
from qmlx_plugins.chat.conversations.identity import has_end_user
from qmlx_plugins.chat.messages import compute_prefix_keys
from qmlx_plugins.types import Message

CONTEXT_HEADING = " your opening context"


def find_released_pins(
    records: RecordStore[dict[str, list[str]]],
    messages: list[Message],
    agent: str,
    identity: Mapping[str, str],
) -> dict[str, list[str]]:
    """Return the lines stored under the newest reply in `messages`."""
    prefix = _truncate_after_reply(messages)
    if not prefix or has_end_user(identity):
        return {}
    return records.get(compute_prefix_keys(prefix, agent)[-1]) or {}


def find_released_rendering(
    records: RecordStore[list[RenderingRecord]],
    messages: list[Message],
    client: str,
    identity: Mapping[str, str],
) -> RenderingRecord | None:
    """Return the rendering that generated the newest reply in `messages`, if it is safe to use."""
    rendering = _find_reply_rendering(records, messages, client)
    if rendering is None or not rendering.notices:
        return rendering
    if has_end_user(identity):
        return None
    if any(CONTEXT_HEADING in notice.text for notice in rendering.notices):
        return None  # the opening context is user text, and such a notice has the system role
    origin = _find_reply_rendering(records, messages[: rendering.notices[0].after.length], client)
    if origin and origin.frozen_digest == rendering.frozen_digest and not origin.notices:
        return rendering
    return None


def _find_reply_rendering(
    records: RecordStore[list[RenderingRecord]], messages: list[Message], client: str
) -> RenderingRecord | None:
    """Return None unless exactly one conversation has generated the last reply in `messages`."""
    if not (prefix := _truncate_after_reply(messages)):
        return None
    candidates = records.get(compute_prefix_keys(prefix, client)[-1]) or []
    if len(candidates) != 1:
        return None
    # A request that ends in a tool result replaced the record under the first key.
    reply_candidates = records.get(compute_prefix_keys(prefix, client, ["assistant"])[-1]) or []
    for rendering in (*candidates, *reply_candidates):
        is_reply_record = rendering.prefixes[0].length == len(prefix) - 1
        if is_reply_record and rendering.frozen_digest == candidates[0].frozen_digest:
            return rendering
    return None


def _truncate_after_reply(messages: list[Message]) -> list[Message]:
    ends = (
        index + 1 for index, message in enumerate(messages) if message.get("role") == "assistant"
    )
    return messages[: max(ends, default=0)]
