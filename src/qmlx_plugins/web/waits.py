"""Divides each long wait for a first token among its causes."""

import time
from collections.abc import Iterator

from qmlx_plugins.chat.dialects import Json
from qmlx_plugins.types import Cold, Turn

MIN_WAIT_SECONDS = 10.0
MIN_PART_FRACTION = 0.05  # of the wait; a smaller part is not listed


def describe_wait(turn: Turn, summary: Json, cold: Cold | None, blocker: str) -> Json | None:
    """Return the causes of the wait of the ended `turn`, longest first, or None if it was short.

    `summary` is the turn as `status` lists it, and `cold` is its final diagnosis. `blocker` is the
    client of the turn that it waited for, or "". The result contains no prompt text.
    """
    seconds = turn.first_token_seconds
    if seconds is None:  # the client disconnected, or the turn failed
        seconds = time.time() - turn.started_at
    if seconds <= MIN_WAIT_SECONDS:
        return None
    parts: list[Json] = [
        {"kind": kind, "seconds": part_seconds, "tokens": token_count, "summary": text}
        for kind, part_seconds, token_count, text in _iterate_parts(
            turn, seconds, summary, cold, blocker
        )
        if part_seconds >= MIN_PART_FRACTION * seconds
    ]
    parts.sort(key=lambda part: -part["seconds"])
    return summary | {"seconds": seconds, "parts": parts}


def _iterate_parts(
    turn: Turn, seconds: float, summary: Json, cold: Cold | None, blocker: str
) -> Iterator[tuple[str, float, int, str]]:
    """Yield the kind, seconds, token count and description of each part of the wait."""
    lost_tokens = cold.lost_tokens if cold else 0
    if cold:
        text = f"Prefilled {lost_tokens:,} tokens again. {cold.summary}"
        yield cold.kind, summary["lost_seconds"], lost_tokens, text
    new_tokens = max(0, summary["prefilled_tokens"] - lost_tokens)
    text = f"Prefilled {new_tokens:,} tokens of new input."
    yield "input", turn.prefill_seconds - summary["lost_seconds"], new_tokens, text
    text = f"Restored {turn.cached_tokens:,} tokens from the {turn.tier} cache."
    yield "restore", turn.restore_seconds, turn.cached_tokens, text
    remaining_seconds = max(0.0, seconds - turn.prefill_seconds - turn.restore_seconds)
    queue_seconds = min(turn.wait_seconds, remaining_seconds)
    client = f" from {blocker}" if blocker else ""
    yield (
        "queue",
        queue_seconds,
        0,
        f"Waited behind another request (turn {turn.waited_for}{client}).",
    )
    text = (
        "Spent outside this turn's prefill: on loading the model, on rendering and tokenizing the "
        "prompt, or on other work on the GPU."
    )
    yield "other", remaining_seconds - queue_seconds, 0, text
