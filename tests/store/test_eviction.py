"""Unmatchable files are evicted first, and the limits are enforced."""

import shutil
import time
from random import Random

import pytest

from qmlx_plugins.builtin.eviction import Plugin
from qmlx_plugins.store import file_format, pruning
from qmlx_plugins.types import Entry, Write
from tests.support.harness import EngineHarness, concatenate_tokens, generate_tokens

OLDEST_FIRST = '[hooks]\nenabled = ["hybrid_cache"]'


def count_disk_bytes(harness):
    return sum(path.stat().st_size for path in harness.list_files())


@pytest.mark.parametrize(("config", "expected_cached"), [(OLDEST_FIRST, 0), ("", 299)])
def test_unmatchable_files_are_evicted_before_a_checkpoint(
    loaded_model, tmp_path, config, expected_cached
):
    harness = EngineHarness(loaded_model, tmp_path, 'disk_limit = "1MB"', config)
    harness.run_prompt(generate_tokens(0, 300))
    for index in range(12):
        (harness.disk.directory / f"{index:032x}.state").write_bytes(bytes(100_000))
    harness.restart_engine()
    harness.drain_writes()
    assert count_disk_bytes(harness) <= 1_000_000
    assert harness.run_verified_prompt(generate_tokens(0, 300)) == expected_cached


@pytest.mark.parametrize(("store", "expected"), [("", False), ("restore = false", True)])
def test_unkeyed_writes_are_rejected_while_restore_is_enabled(
    loaded_model, tmp_path, store, expected
):
    policy = EngineHarness(loaded_model, tmp_path, store).engine.policy
    assert policy.allows_write(Write("periodic", keyed=False)) is expected


def test_entries_are_ranked_in_the_documented_order():
    now = time.time()

    def create_entry(age, role="history", position=1000, **fields):
        return Entry("disk", 1, now - age, role, position, 2000, **fields)

    expected = [
        create_entry(0, unmatchable="it is torn"),
        create_entry(0, stale=True, reused=True),
        create_entry(50),  # never reused
        create_entry(0.5, "ahead"),  # a prediction
        create_entry(9000, reused=True, position=2000),  # a later checkpoint before an earlier one
        create_entry(9000, reused=True),
        create_entry(0.5),  # the latest request
        create_entry(30, reused=True),  # the active conversation
        create_entry(90_000, "system", reused=True),
        create_entry(900_000, "pinned"),
    ]
    expected[1].used_at = 1.0
    assert Plugin().qmlx_rank_eviction(Random(0).sample(expected, len(expected))) == expected


def test_one_off_requests_do_not_evict_a_conversation(loaded_model, tmp_path, monkeypatch):
    harness = EngineHarness(loaded_model, tmp_path, 'disk_limit = "1MB"\nmemory_limit = 0')
    disk_byte_counts, write_file = [], file_format.write_file
    monkeypatch.setattr(
        file_format,
        "write_file",
        lambda *args: (write_file(*args), disk_byte_counts.append(count_disk_bytes(harness))),
    )
    conversation = generate_tokens(0, 600)
    harness.run_prompt(conversation[:300])
    harness.run_prompt(conversation, continued=True)
    for seed in range(1, 8):
        harness.run_prompt(generate_tokens(seed, 500))
    assert 700_000 < max(disk_byte_counts) <= 1_000_000
    assert harness.run_verified_prompt(conversation) == 599
    assert harness.run_verified_prompt(generate_tokens(7, 500)) == 499


def test_a_conversation_too_long_for_the_store_keeps_its_prefix(loaded_model, tmp_path):
    harness = EngineHarness(loaded_model, tmp_path, 'disk_limit = "400kB"')
    tokens = generate_tokens(0, 1200)
    for length in (400, 800, 1200):
        harness.run_prompt(tokens[:length], continued=True)
    harness.restart_engine()
    assert harness.run_verified_prompt(tokens) == 399


def test_keep_free_is_respected(loaded_model, tmp_path, caplog):
    EngineHarness(loaded_model, tmp_path).run_prompt(generate_tokens(0, 200))
    harness = EngineHarness(
        loaded_model, tmp_path, f'keep_free = "{shutil.disk_usage(tmp_path).total} B"'
    )
    before = harness.list_files()
    harness.run_prompt(generate_tokens(1, 200))
    harness.restart_engine()
    assert "too full" in caplog.text
    assert harness.list_files() == before  # eviction would not help, so none is deleted
    assert harness.run_verified_prompt(generate_tokens(0, 200)) == 199


def test_memory_stays_under_its_limit_and_spills_to_disk(loaded_model, tmp_path):
    harness = EngineHarness(loaded_model, tmp_path, 'memory_limit = "700kB"')
    for seed in range(6):
        harness.run_prompt(generate_tokens(seed, 300))
        assert 0 < harness.store.memory.nbytes <= 700_000
    assert [harness.run_verified_prompt(generate_tokens(seed, 300)) for seed in range(6)] == [
        299
    ] * 6


def test_old_states_are_pruned(harness, monkeypatch):
    monkeypatch.setattr(pruning, "RECENT_STATE_COUNT", 3)
    tokens = generate_tokens(0, 1500)
    for length in range(100, 1501, 100):
        harness.run_prompt(tokens[:length], continued=True)
    match = harness.disk.match_prefix(harness.model.namespaces[0].model_id, tokens)
    assert [state.end for state in match.states] == [599, 1199, 1299, 1399, 1499]
    assert len(harness.store.memory.get_active_checkpoints()) <= 2
    harness.simulate_crash()
    assert (
        harness.run_verified_prompt(concatenate_tokens(tokens[:1000], generate_tokens(1, 10)))
        == 599
    )
