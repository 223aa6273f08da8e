"""Calls the policy hooks, and supplies the defaults for when no plugin returns a result."""

from dataclasses import replace
from operator import attrgetter

from qmlx_plugins.engine.host_chunks import HostChunkTracker
from qmlx_plugins.engine.prompt_layout import Rendering, compute_layout
from qmlx_plugins.engine.run import Run
from qmlx_plugins.plugins.manager import PluginRegistry
from qmlx_plugins.types import Entry, Guess, Mark, Prompt, Turn, Write


class Policy:
    def __init__(self, plugins: PluginRegistry) -> None:
        self._plugins = plugins
        self._host_chunks = HostChunkTracker()

    @property
    def plans_checkpoints(self) -> bool:
        """With no plugin to plan checkpoints, the host keeps its own cache."""
        return self._plugins.has_implementation("qmlx_plan_checkpoints")

    @property
    def predicts_prompts(self) -> bool:
        return self._plugins.has_implementation("qmlx_predict_prompts")

    def plan_turn_checkpoints(
        self, turn: Turn, run: Run, rendering: Rendering | None, stored: int
    ) -> list[Mark]:
        """Return the marks for `turn`, whose prompt shares `stored` tokens with a stored one."""
        state_tokens = run.lease.namespace.layout.state_tokens
        prompt = compute_layout(
            turn.request, run.tokens, rendering, run.cached_tokens, stored, state_tokens
        )
        chunk_ends = self._host_chunks.compute_chunk_ends(
            run.tokens, prompt.history_end, run.chunk_tokens
        )
        was_predicted = run.lease.resumed_from == "ahead"
        return self.collect_marks(
            turn, replace(prompt, chunk_ends=chunk_ends, prefilled_ahead=was_predicted)
        )

    def collect_marks(self, turn: Turn, prompt: Prompt) -> list[Mark]:
        results = self._plugins.get_turn_hooks(turn).qmlx_plan_checkpoints(prompt=prompt)
        return [Mark(int(position), role) for marks in results for position, role in marks]

    def keeps_interrupted(self, turn: Turn) -> bool:
        return bool(self._plugins.get_turn_hooks(turn).qmlx_keep_interrupted(turn=turn))

    def allows_write(self, write: Write) -> bool:
        return self._plugins.hook.qmlx_allow_write(write=write) is not False

    def rank_evictions(self, entries: list[Entry]) -> list[Entry]:
        """Return `entries` in eviction order. Those that a plugin omits go last, oldest first."""
        ranked_entries = self._plugins.hook.qmlx_rank_eviction(entries=entries) or []
        return list(dict.fromkeys([*ranked_entries, *sorted(entries, key=attrgetter("used_at"))]))

    def predict_prompts(self, turn: Turn) -> list[Guess]:
        return self._plugins.hook.qmlx_predict_prompts(turn=turn) or []
