"""Turns the steps of a session shape into requests, and records what each one prefilled."""

import functools
import json
import signal
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from random import Random

from benchmarks.sessions.modeled_server import ModeledServer
from qmlx_plugins.check import script
from qmlx_plugins.check.reply import Json
from tests.support.servers import ServerError

SESSIONS = {path.stem: path for path in sorted(Path(__file__).parent.glob("shapes/*.jsonl"))}
EDIT_KINDS = ("system_tokens", "edit_system_at", "truncate_at", "compact_keeping")
RESULT_CHARACTER_LIMIT = 2000
CHUNKS_BEFORE_DISCONNECT = 3
FINAL_PAUSE_SECONDS = 120  # long enough for the writes that follow idleness

# Played uncounted before a session that compacts: its client has compacted on an earlier day.
EARLIER_SESSION: list[Json] = [
    {"role": "user", "pause": 0, "tokens": 60, "system_tokens": 3000},
    *({"role": role, "pause": 1, "tokens": 900} for role in ("tool", "tool", "user") * 3),
    {"role": "user", "pause": 5, "tokens": 60, "compact_keeping": 3},
]


@dataclass
class RequestRecord:
    kind: str  # one of EDIT_KINDS, `summary`, or the role of the newest message
    prompt_tokens: int  # 0 if the request was aborted or failed
    new_tokens: int
    repeated_tokens: int
    idle_tokens: int  # prefilled in the pause before the request
    error: str


def load_steps(session: str) -> list[Json]:
    return [json.loads(line) for line in SESSIONS[session].read_text().splitlines()]


def build_summary_request(messages: list[Json]) -> list[Json]:
    """Serialize `messages` as one text under another system prompt, as pi and opencode do."""
    parts = []
    for message in messages:
        text = message["content"]
        if message["role"] == "tool" and (excess := len(text) - RESULT_CHARACTER_LIMIT) > 0:
            text = f"{text[:RESULT_CHARACTER_LIMIT]}\n({excess} characters omitted)"
        parts.append(f"{message['role'].upper()}: {text}")
        for call in message.get("tool_calls", []):
            parts.append(f"CALL: {call['function']['name']} {call['function']['arguments']}")
    transcript = "\n\n".join(parts)
    return [
        {"role": "system", "content": "You write summaries of work logs. " * 10},
        {"role": "user", "content": f"<log>\n{transcript}\n</log>\n\nSummarise the log above."},
    ]


def truncate_history(history: list[Json], fraction: float) -> list[Json]:
    """Keep about `fraction` of the characters, ending after an assistant message."""
    budget, end = fraction * sum(len(message["content"]) for message in history), 1
    while end < len(history) and (budget := budget - len(history[end - 1]["content"])) > 0:
        end += 1
    while end > 1 and history[end - 1]["role"] != "assistant":
        end -= 1
    return history[:end]


class SessionPlayer:
    def __init__(self, server: ModeledServer) -> None:
        self.server = server
        self.records: list[RequestRecord] = []
        self.first_event_index = 0  # of the server's store events that belong to the session
        self._generate_text = functools.partial(script.generate_filler, Random(7))
        self._histories: list[list[Json]] = []  # by step, with that step's reply

    def play_session(self, steps: list[Json]) -> None:
        if any("compact_keeping" in step for step in steps):
            self._play_steps(EARLIER_SESSION)
        self.first_event_index = len(self.server.read_store_events())
        self._play_steps(steps)

    def _play_steps(self, steps: list[Json]) -> None:
        self._histories, self.records = [], []
        self.server.read_passes()
        next_roles = [*(step["role"] for step in steps[1:]), "user"]
        for step, next_role in zip(steps, next_roles, strict=True):
            self.server.run_pause(step["pause"])
            self._play_step(step, is_final=next_role != "tool")
        self.server.run_pause(FINAL_PAUSE_SECONDS)

    def _play_step(self, step: Json, *, is_final: bool) -> None:
        previous = self._histories[step.get("parent", -1)] if self._histories else []
        history, text = self._edit_history(previous, step), self._generate_text(step["tokens"])
        if calls := history[-1].get("tool_calls"):
            history = [*history, {"role": "tool", "tool_call_id": calls[0]["id"], "content": text}]
        else:
            history = [*history, {"role": "user", "content": text}]
        kind = next((key for key in EDIT_KINDS if key in step), step["role"])
        new_tokens, is_aborted = step["tokens"] + step.get("system_tokens", 0), "aborted" in step
        reply = self._send_request(kind, history, new_tokens, final=is_final, is_aborted=is_aborted)
        self._histories.append(history if is_aborted else [*history, reply])

    def _edit_history(self, history: list[Json], step: Json) -> list[Json]:
        if "system_tokens" in step:
            return [{"role": "system", "content": self._generate_text(step["system_tokens"])}]
        if "edit_system_at" in step:
            lines = history[0]["content"].split("\n")
            lines[int(step["edit_system_at"] * (len(lines) - 1))] = self._generate_text(12)
            return [{"role": "system", "content": "\n".join(lines)}, *history[1:]]
        if "truncate_at" in step:
            return truncate_history(history, step["truncate_at"])
        if "compact_keeping" in step:
            split_index = len(history) - 2 * step["compact_keeping"]
            while history[split_index]["role"] == "tool":
                split_index -= 1
            request = build_summary_request(history[1:split_index])
            summary = self._send_request("summary", request, 0, final=True, tools=None)["content"]
            message = {"role": "user", "content": f"Summary so far:\n{summary}"}
            return [history[0], message, *history[split_index:]]
        return history

    def _send_request(
        self, kind: str, messages: list[Json], new_tokens: int, is_aborted: bool = False, **options
    ) -> Json:
        """Send and record a request. Return its reply, or a plain answer if it failed."""
        server, reply, error = self.server, None, ""
        idle_tokens = sum(server.read_passes())
        try:
            with server.delay_decoding() if is_aborted else nullcontext():
                chunk_count = CHUNKS_BEFORE_DISCONNECT if is_aborted else 0
                reply = server.stream_chat(messages, disconnect_after=chunk_count, **options)
        except ServerError as failure:
            error = str(failure).partition("\n")[0]
        passes, prompt_tokens = server.read_passes(), reply.prompt_tokens if reply else 0
        # Without usage figures, count the passes that were not decoding steps.
        prefilled = reply.prefilled_tokens if prompt_tokens else sum(n for n in passes if n > 1)
        new_tokens = min(new_tokens, prefilled)
        repeated_tokens = prefilled - new_tokens
        self.records.append(
            RequestRecord(kind, prompt_tokens, new_tokens, repeated_tokens, idle_tokens, error)
        )
        if server.process.poll() is not None:
            server.restart(signal.SIGKILL)
            server.read_passes()
        return reply.message() if reply else {"role": "assistant", "content": script.ANSWER}
