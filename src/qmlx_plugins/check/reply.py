"""A server's reply to one chat request."""

from dataclasses import dataclass, field
from typing import Any

from qmlx_plugins.client import PartialReply

Json = dict[str, Any]


@dataclass
class Reply(PartialReply):
    body: Json = field(default_factory=dict)
    """The request that was sent."""
    ttft: float = 0.0
    """Seconds to the first text; 0 if the reply was not streamed."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    top_logprobs: list[dict[str, float]] = field(default_factory=list)
    """For each generated token, the likeliest tokens and their log-probabilities."""

    @property
    def prefilled_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens

    @property
    def text(self) -> str:
        """The reasoning, then the content."""
        return self.reasoning + self.content

    def add(self, chunk: Json) -> None:
        """Merge one stream event, or a complete response, into the reply."""
        super().add(chunk)
        if usage := chunk.get("usage"):
            self.prompt_tokens = usage["prompt_tokens"]
            details = usage.get("prompt_tokens_details") or {}
            self.cached_tokens = details.get("cached_tokens") or 0
        for choice in chunk.get("choices") or []:
            steps = (choice.get("logprobs") or {}).get("content") or []
            self.top_logprobs += [_index_by_token(step.get("top_logprobs") or []) for step in steps]


def _index_by_token(entries: list[Json]) -> dict[str, float]:
    """Map token text to log-probability, appending NULs to tokens that decode to the same text."""
    logprobs: dict[str, float] = {}
    for entry in sorted(entries, key=lambda entry: -entry["logprob"]):
        token = str(entry["token"])
        while token in logprobs:
            token += "\0"
        logprobs[token] = entry["logprob"]
    return logprobs
