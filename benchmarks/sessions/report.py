"""Computes the figures of one session run, and formats many results as a table."""

from collections import Counter
from collections.abc import Iterator

from benchmarks.cache_shape_model import STATE_BYTES, TOKEN_BYTES
from benchmarks.sessions.modeled_server import TOKENS_PER_SECOND
from benchmarks.sessions.player import RequestRecord
from qmlx_plugins.check.reply import Json

LONG_WAIT_SECONDS = 30
COLUMNS = {
    "session": "Session",
    "server": "Server",
    "append_only": "`append_only`",
    "simulated_mac": "96 GB Mac",
    "new_minutes": "New text (min)",
    "repeated_minutes": "Repeated (min)",
    "failed_requests": "Failed",
    "idle_tokens": "Idle tokens",
    "written_gb": "Written (GB)",
}


def compute_figures(records: list[RequestRecord], events: list[Json]) -> Json:
    repeated: Counter[str] = Counter()
    for record in records:
        repeated[record.kind] += record.repeated_tokens
    states = [event for event in events if event["event"] == "write_state"]
    read_names = {event["name"] for event in events if event.get("tier") == "disk"}
    kv_bytes = TOKEN_BYTES * sum(event.get("token_count", 0) for event in events)
    long_wait_tokens = LONG_WAIT_SECONDS * TOKENS_PER_SECOND
    return {
        "requests": len(records),
        "failed_requests": sum(bool(record.error) for record in records),
        "first_error": next((record.error for record in records if record.error), ""),
        "longest_prompt": max(record.prompt_tokens for record in records),
        "new_minutes": convert_to_minutes(sum(record.new_tokens for record in records)),
        "repeated_minutes": convert_to_minutes(repeated.total()),
        "repeated_tokens": repeated,
        "long_waits": sum(record.repeated_tokens > long_wait_tokens for record in records),
        "idle_tokens": sum(record.idle_tokens for record in records),
        "written_gb": round((kv_bytes + len(states) * STATE_BYTES) / 1e9, 1),
        "written_kv_gb": round(kv_bytes / 1e9, 1),
        "states_written": Counter(state["role"] for state in states),
        "states_read": Counter(state["role"] for state in states if state["name"] in read_names),
    }


def convert_to_minutes(token_count: int) -> float:
    return round(token_count / TOKENS_PER_SECOND / 60, 2)


def format_table(results: list[Json]) -> Iterator[str]:
    """Yield the lines of a Markdown table."""
    rows = ([format_cell(result[key]) for key in COLUMNS] for result in results)
    for cells in (COLUMNS.values(), ["---"] * len(COLUMNS), *rows):
        yield f"| {' | '.join(cells)} |"


def format_cell(value: str | float) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, str) else f"{value:,}"
