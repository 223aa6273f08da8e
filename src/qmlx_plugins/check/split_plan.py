"""Computes where an uncached run must split a prompt to repeat a warm run's arithmetic.

Rounding depends on the chunk boundaries of a prefill. A warm prompt was processed by several runs:
earlier turns, their replies (one token at a time), and idle prefills.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RecordedRun:
    """One line of the recorder's log."""

    prompt: list[int]
    reply: list[int]
    cached_tokens: int
    chunk_ends: list[int]  # end position of each prefill chunk
    checkpoint_positions: list[int]

    @property
    def split_positions(self) -> list[int]:
        decoded = range(len(self.prompt), len(self.prompt) + len(self.reply) + 1)
        return [*self.chunk_ends, *(decoded if self.reply else ())]


def write_plan(log_path: Path, plan_path: Path) -> None:
    """Write each answered prompt's split positions. For a repeated prompt, the last entry wins."""
    runs = [RecordedRun(**json.loads(line)) for line in log_path.read_text().splitlines()]
    entries = [
        [run.prompt, compute_split_positions(run, runs[:index], len(run.prompt) - 1)]
        for index, run in enumerate(runs)
        if run.reply
    ]
    plan_path.write_text(json.dumps(entries))


def compute_split_positions(
    run: RecordedRun, previous_runs: Sequence[RecordedRun], end: int
) -> list[int]:
    """Return the split positions up to `end`: of the runs that `run` resumed from, then its own."""
    own_positions = [
        position for position in run.split_positions if run.cached_tokens < position <= end
    ]
    cached_prefix = run.prompt[: run.cached_tokens]
    producer_indices = [
        index
        for index, candidate in enumerate(previous_runs)
        if candidate.cached_tokens < len(cached_prefix) <= max(candidate.split_positions, default=0)
        and (candidate.prompt + candidate.reply)[: len(cached_prefix)] == cached_prefix
    ]
    if not producer_indices:
        return own_positions
    # The store keeps the first checkpoint created at a position. If no run created one there, the
    # model needs only KV, which comes from the last run that processed those tokens.
    source_index = next(
        (
            index
            for index in producer_indices
            if run.cached_tokens in previous_runs[index].checkpoint_positions
        ),
        producer_indices[-1],
    )
    return sorted(
        {
            *compute_split_positions(
                previous_runs[source_index], previous_runs[:source_index], run.cached_tokens
            ),
            run.cached_tokens,
            *own_positions,
        }
    )
