"""The write policy of the `hybrid_cache` plugin."""

import pytest

from qmlx_plugins.builtin.hybrid_cache import Plugin
from qmlx_plugins.types import Write


@pytest.mark.parametrize(
    ("role", "unsaved_tokens", "state_tokens", "expected"),
    [
        ("ahead", 389, 6250, False),
        ("ahead", 390, 6250, True),
        ("history", 389, 6250, False),
        ("history", 1, 15, True),
        ("pinned", 1, 6250, True),
        ("progress", 390, 6250, False),
        ("progress", 12_500, 6250, True),
    ],
)
def test_a_periodic_write_needs_enough_unsaved_tokens(role, unsaved_tokens, state_tokens, expected):
    write = Write("periodic", role, True, unsaved_tokens, state_tokens, position=20_000)
    assert Plugin().qmlx_allow_write(write) is expected
