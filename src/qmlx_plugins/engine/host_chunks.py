"""Models where the host's cache would save states, so that checkpoints cover those positions.

Rapid-MLX saves a state at the end of each prefill chunk, counted from where it resumed, and keeps
four for each prompt. It resumes from one of those, or from a little before the end of an earlier
prompt's history. Its two lanes differ in which four they keep, so both are modeled.
"""

import math
from collections import deque
from typing import NamedTuple

from qmlx_plugins.support.tokens import Tokens, count_common_prefix
from qmlx_plugins.types.checkpoints import TAIL_TOKENS

STRIDE_TOKENS = 2048  # the minimum distance between two of the host's states
# The host's last state is 8 to 40 tokens before the end of the history; we assume TAIL_TOKENS.
UNCERTAINTY_TOKENS = TAIL_TOKENS - 8
MAX_PROMPTS = 8  # in the host's cache
MAX_STATES = 4  # for each prompt in the host's cache


class HostEntry(NamedTuple):
    """The host's cache entry for one prompt, in token positions."""

    states: tuple[int, ...] = ()  # ascending
    anchor: int = 0  # a state that is never dropped; 0 if there is none
    end: int = 0  # where the next turn resumes

    def truncate(self, limit: int) -> "HostEntry":
        """Return the part of this entry that a common prefix of `limit` tokens can use."""
        states = tuple(position for position in self.states if position <= limit)
        end = self.end if self.end <= limit else max(states, default=0)
        return HostEntry(states, self.anchor if self.anchor in states else 0, end)

    def add_state(self, position: int, *, is_forced: bool = False) -> "HostEntry":
        """Add a state. Past MAX_STATES, drop the older one that is nearest to its predecessor."""
        if self.states and position - self.states[-1] < (1 if is_forced else STRIDE_TOKENS):
            return self
        states = [*self.states, position]
        anchor = self.anchor or (position if is_forced else 0)
        if len(states) > MAX_STATES:
            pairs = zip(states[:-1], [0, *states], strict=False)
            gaps = {state: state - previous for state, previous in pairs if state != anchor}
            states.remove(min(gaps, key=gaps.__getitem__))
        return HostEntry(tuple(states), anchor, self.end)


class HostLane:
    """A model of one lane's prompt cache.

    With `forces_end`, the end of each history takes one of the states, as in the text lane.
    """

    def __init__(self, *, forces_end: bool) -> None:
        self._forces_end = forces_end
        self._entries: deque[tuple[Tokens, HostEntry]] = deque(maxlen=MAX_PROMPTS)

    def add_prompt(self, tokens: Tokens, end: int, stride: int) -> set[int]:
        """Return the positions before `end` where the lane would hold a state for this prompt."""
        matches = [
            (count_common_prefix(previous_tokens, tokens), entry)
            for previous_tokens, entry in self._entries
        ]
        positions: set[int] = set()
        # If the prompt diverges close to a state, the host may or may not resume from it.
        for margin in (UNCERTAINTY_TOKENS, 0):
            usable_entries = (
                entry.truncate(common_tokens - margin) for common_tokens, entry in reversed(matches)
            )
            entry = max(usable_entries, key=lambda entry: entry.end, default=HostEntry())
            for position in range(entry.end + stride, end, stride):
                entry = entry.add_state(position)
            entry = entry.add_state(end, is_forced=self._forces_end)
            positions.update(position for position in entry.states if position < end)
        self._entries.append((tokens, entry._replace(end=end)))
        return positions


class HostChunkTracker:
    """Combines the models of both lanes."""

    def __init__(self) -> None:
        self._lanes = HostLane(forces_end=True), HostLane(forces_end=False)

    def compute_chunk_ends(self, tokens: Tokens, history_end: int, step: int) -> list[int]:
        """Return positions at or just before the host's states, given chunks of `step` tokens."""
        stride = math.ceil(STRIDE_TOKENS / step) * step
        end = history_end - TAIL_TOKENS
        return sorted(
            {position for lane in self._lanes for position in lane.add_prompt(tokens, end, stride)}
        )
