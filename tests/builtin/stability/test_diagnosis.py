"""The diagnosis of a cold turn to which more than one cause applies."""

import numpy as np
import pytest

from qmlx_plugins.builtin.stability.diagnosis import PreviousTurn, diagnose_cold_turn
from qmlx_plugins.chat.divergence.token_overlap import count_retained_tokens
from qmlx_plugins.config.schema import StabilityConfig
from qmlx_plugins.types import Request, Turn

HISTORY = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
EDITED = [*HISTORY[:2], {"role": "user", "content": "other words"}]
TOKENS = np.arange(5000)
SETTINGS = StabilityConfig()


@pytest.mark.parametrize(
    ("messages", "answered", "tier", "shared", "stored", "cached", "kind"),
    [
        (HISTORY, True, "memory", 5000, 5000, 4800, None),
        (HISTORY, True, "memory", 5000, 5000, 1000, "eviction"),  # its KV is there, its state not
        (HISTORY, False, "memory", 5000, 1000, 1000, None),  # a retry: the rest was never read
        (HISTORY[:1], True, "memory", 5000, 5000, 1000, "branch"),
        (EDITED, True, "memory", 5000, 5000, 1000, "prompt"),  # text was added at the very end
        (EDITED, True, "memory", 4900, 4900, 1000, "prompt"),
        (EDITED, True, "none", 4900, 0, 0, "eviction"),
        (EDITED, True, "host", 4900, 0, 0, "prompt"),
        (EDITED, False, "none", 1000, 0, 0, "prompt"),
    ],
)
def test_the_costlier_cause_is_named(messages, answered, tier, shared, stored, cached, kind):
    first_token_seconds, tokens = 1.0 if answered else None, np.insert(TOKENS, shared, 9999)
    previous = Turn(
        1,
        Request(HISTORY),
        tokens=TOKENS,
        prompt_tokens=5000,
        first_token_seconds=first_token_seconds,
    )
    counts = {"shared_tokens": shared, "stored_tokens": stored, "cached_tokens": cached}
    turn = Turn(2, Request(messages), tokens=tokens, prompt_tokens=5001, tier=tier, **counts)
    cold = diagnose_cold_turn(PreviousTurn.from_turns(previous, turn, SETTINGS), turn, SETTINGS)
    assert (cold and (cold.kind, cold.lost_tokens)) == (kind and (kind, 5000 - cached))


@pytest.mark.parametrize("seed", range(20))
def test_only_tokens_in_both_prompts_count(seed):
    rng = np.random.default_rng(seed)
    segments = np.split(rng.permutation(TOKENS), np.sort(rng.choice(99, 9, replace=False) + 1) * 50)
    retained = [segments[index] for index in rng.permutation(10)[:6]]
    added = [5000 + rng.integers(5000, size=rng.integers(100)) for _ in retained]
    new = np.concatenate([part for pair in zip(retained, added, strict=True) for part in pair] * 2)
    assert count_retained_tokens(np.concatenate(segments), new) == sum(map(len, retained))
