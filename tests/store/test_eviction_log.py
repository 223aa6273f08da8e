"""Each eviction is logged with its checkpoint and its reason, at a limited rate."""

import logging
import re

import pytest

from qmlx_plugins.store import eviction_log
from qmlx_plugins.types import Entry
from tests.support.harness import EngineHarness, generate_tokens


@pytest.fixture(autouse=True)
def _capture_info(caplog):
    caplog.set_level(logging.INFO, "qmlx_plugins")


def list_evictions(caplog, tier):
    lines = (line for line in caplog.messages if line.startswith(f"evicted from {tier}: "))
    return [re.sub(r" unused=\d+s", "", line.partition(": ")[2]) for line in lines]


@pytest.mark.parametrize(("restore", "on_disk"), [("true", "yes"), ("false", "no")])
def test_the_memory_limit_is_logged(loaded_model, tmp_path, caplog, restore, on_disk):
    harness = EngineHarness(loaded_model, tmp_path, f'memory_limit = "700kB"\nrestore = {restore}')
    for seed in range(6):
        harness.run_prompt(generate_tokens(seed, 300))
    expected = (
        f"role=history position=299 rank=never_reused on_disk={on_disk}; "
        "reason: over the memory limit of 0.7 MB"
    )
    evicted_count = 6 - len(harness.store.memory.list_entries())
    assert evicted_count > 0
    assert list_evictions(caplog, "memory") == [expected] * evicted_count


def test_memory_pressure_and_the_conversation_count_are_logged(harness, caplog):
    for seed in range(3):
        harness.run_prompt(generate_tokens(seed, 100))
    harness.store.max_trees = 2
    harness.store.evict_to_limit()
    harness.store.evict_one(protect_active=False)
    assert [line.partition("reason: ")[2] for line in list_evictions(caplog, "memory")] == [
        "over the limit of 2 conversations in memory",
        "memory pressure",
    ]


def test_the_disk_limit_is_logged(loaded_model, tmp_path, caplog):
    harness = EngineHarness(loaded_model, tmp_path, 'disk_limit = "1MB"\nmemory_limit = 0')
    for seed in range(6):
        harness.run_prompt(generate_tokens(seed, 500))
    expected = "role=history position=499 rank=never_reused; reason: over the disk limit of 1.0 MB"
    evicted_count = 6 - len(harness.list_files("state"))
    assert evicted_count > 0
    assert list_evictions(caplog, "disk") == [expected] * evicted_count


def test_a_burst_of_evictions_moves_to_debug_until_the_next_window(caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "qmlx_plugins")
    log, limit = eviction_log.EvictionLog(), eviction_log.MAX_INFO_LINES
    for _ in range(limit + 5):
        log.record_eviction(Entry("disk", 1, 0), "a test")
    with monkeypatch.context() as patch:
        patch.setattr(eviction_log.time, "monotonic", lambda: float("inf"))
        log.record_eviction(Entry("disk", 1, 0), "a test")
    levels = [record.levelname for record in caplog.records]
    assert levels == ["INFO"] * (limit + 1) + ["DEBUG"] * 5 + ["INFO"]
