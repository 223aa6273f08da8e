"""The hook specifications. A hook may take any subset of its arguments, and must not call MLX.

Later plugins run first: drop-in files, then entry points, then the built-ins. Where a hook
has one result, it is the first that is not None.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from qmlx_plugins.config import Config
    from qmlx_plugins.types import Entry, Guess, Mark, Prompt, Request, Turn, Write

hookspec = pluggy.HookspecMarker("qmlx_plugins")


@hookspec
def qmlx_config_changed(config: Config) -> None:
    """Receive the current config: at startup, and after each reload."""


@hookspec
def qmlx_prepare_request(request: Request) -> None:
    """Edit `messages`, `tools` or `stop` in place, before the chat template renders them."""


@hookspec
def qmlx_turn_started(turn: Turn) -> None:
    """Observe a turn after its cache lookup and before its prefill."""


@hookspec
def qmlx_plan_checkpoints(prompt: Prompt) -> list[Mark] | None:
    """Return where `prompt` should have checkpoints. The marks of all plugins are combined."""


@hookspec(firstresult=True)
def qmlx_keep_interrupted(turn: Turn) -> bool | None:
    """Return whether to watch `turn` for a client disconnect, and keep its unfinished work."""


@hookspec
def qmlx_turn_ended(turn: Turn) -> None:
    """Observe the end of a turn. It is called once for each turn, whatever its outcome."""


@hookspec(firstresult=True)
def qmlx_allow_write(write: Write) -> bool | None:
    """Return whether to write a checkpoint to disk now. The host's own writers also ask."""


@hookspec(firstresult=True)
def qmlx_rank_eviction(entries: list[Entry]) -> list[Entry] | None:
    """Return `entries` in eviction order. Without a result, the least recently used is first."""


@hookspec(firstresult=True)
def qmlx_predict_prompts(turn: Turn) -> list[Guess] | None:
    """Return what to prefill while the server is idle after `turn`, the most useful first."""


@hookspec
def qmlx_lint_rules() -> list[Any] | None:
    """Return additional rules for `qmlx-lint`."""
