"""Saves each interrupted reply to interrupted.jsonl, because many agents discard it."""

from datetime import UTC, datetime

from qmlx_plugins import hookimpl, journal
from qmlx_plugins.types import Turn


@hookimpl
def qmlx_turn_ended(turn: Turn) -> None:
    has_output = turn.reply_text or turn.reply_reasoning or turn.reply_tool_calls
    if turn.outcome != "finished" and has_output:
        record = {
            "time": datetime.fromtimestamp(turn.started_at, UTC).isoformat(timespec="seconds"),
            "uid": turn.uid,
            "client": turn.request.client,
            "outcome": turn.outcome,
            "reasoning": turn.reply_reasoning,
            "text": turn.reply_text,
            "tool_calls": turn.reply_tool_calls,
        }
        journal.append("interrupted", record)
