"""The default memory limit follows the available memory, and the disk limits are enforced."""

import os
import time
from types import SimpleNamespace

import pytest

from qmlx_plugins.builtin.records import RecordStore
from qmlx_plugins.engine import engine, memory_limit
from qmlx_plugins.store import disk_space, memory
from qmlx_plugins.support import problems
from tests.support.harness import EngineHarness, generate_tokens
from tests.support.helpers import wait_until

GB = 10**9


@pytest.fixture
def machine(monkeypatch):
    machine = SimpleNamespace(total=128 * GB, available=100 * GB)
    monkeypatch.setattr(memory_limit.psutil, "virtual_memory", lambda: machine)
    return machine


def list_tree_lengths(harness):
    return sorted(tree.length for tree in harness.store.memory.trees)


@pytest.mark.parametrize(
    ("available", "held", "headroom", "limit"),
    [(100, 0, None, 43.6), (30, 0, None, 8.6), (10, 20, None, 8.6), (100, 5, -1, 4), (2, 3, -5, 3)],
)
def test_the_default_memory_limit_follows_available_memory(
    machine, monkeypatch, available, held, headroom, limit
):
    monkeypatch.setattr(memory_limit, "MARGIN_BYTES", 0)
    machine.available = available * GB
    sizes = {"spare": 83 * GB, "held": held * GB, "live": 3 * GB}
    actual = memory_limit.compute_default_limit(**sizes, headroom=headroom and headroom * GB)
    assert actual == pytest.approx(limit * GB)


@pytest.mark.parametrize("pressure_source", ["other apps", "the host"])
@pytest.mark.parametrize("disk", ["true", "false"])
def test_memory_pressure_keeps_only_the_active_conversation(
    loaded_model, tmp_path, machine, monkeypatch, pressure_source, disk
):
    monkeypatch.setattr(memory_limit, "MARGIN_BYTES", 0)
    harness = EngineHarness(loaded_model, tmp_path, f"restore = {disk}")
    harness.run_prompt(generate_tokens(1, 300), continued=True)
    harness.run_prompt(generate_tokens(0, 500))
    assert list_tree_lengths(harness) == [299, 499]
    if pressure_source == "the host":
        harness.engine.get_host_headroom = lambda: -GB
    else:
        machine.available = GB
    harness.run_prompt(generate_tokens(2, 100))  # a short side request, as for a title
    assert list_tree_lengths(harness) == [99, 499]
    run, caches = harness.begin_run(generate_tokens(0, 600), continued=True)
    assert (run.cached_tokens, run.turn.tier) == (499, "memory")
    harness.finish_run(run, caches)
    harness.drain_writes()
    assert list_tree_lengths(harness) == [599]
    assert harness.run_verified_prompt(generate_tokens(1, 300)) == (299 if disk == "true" else 0)


@pytest.mark.parametrize(
    ("store", "expected_lengths"),
    [("", [199]), ('memory_limit = "1GB"', [199, 299]), ('disk_limit = "1kB"', [199, 299])],
    ids=["default", "the user's limit", "not on disk"],
)
def test_idle_conversations_leave_memory_once_on_disk(
    loaded_model, tmp_path, monkeypatch, store, expected_lengths
):
    monkeypatch.setattr(engine, "RELEASE_INTERVAL_SECONDS", 0)
    harness = EngineHarness(loaded_model, tmp_path, store)
    harness.run_prompt(generate_tokens(0, 300))
    harness.run_prompt(generate_tokens(1, 200))
    assert list_tree_lengths(harness) == [199, 299]
    for _, checkpoint in harness.store.memory.list_entries().values():
        checkpoint.used_at -= memory.IDLE_SECONDS
    harness.drain_writes()
    assert list_tree_lengths(harness) == expected_lengths
    assert harness.run_verified_prompt(generate_tokens(0, 300)) == 299


def test_eviction_protects_a_reservation_and_the_active_conversation(loaded_model, tmp_path):
    harness = EngineHarness(loaded_model, tmp_path, "restore = false")
    for seed, length in enumerate((100, 150, 200)):
        harness.run_prompt(generate_tokens(seed, length))
    request = EngineHarness  # any object that outlives the test
    assert harness.engine.reserve_prefix(request, generate_tokens(0, 120)) == (99, True)
    while harness.engine.evict_one(protect_active=True):
        pass
    assert list_tree_lengths(harness) == [99, 199]
    harness.engine.evict_all()
    assert list_tree_lengths(harness) == [99]
    harness.engine.release_reservation(request)
    assert harness.engine.evict_one(protect_active=False)


def test_a_limit_of_zero_stores_nothing_and_empties_the_store(loaded_model, tmp_path):
    def run_with_limit(limit):
        harness = EngineHarness(loaded_model, tmp_path, limit)
        records = RecordStore(str, tmp_path / "store", "notes", 8)
        records.put("key", "a system prompt")
        harness.run_prompt(generate_tokens(0, 200))
        harness.engine.shut_down()
        assert (harness.run_verified_prompt(generate_tokens(0, 200)), records.get("key")) == (
            199,
            "a system prompt",
        )
        return harness.engine.usage.disk_bytes, len(list(tmp_path.glob("store/*/*/*")))

    assert run_with_limit('disk_limit = "0GB"') == (0, 0)
    assert not (tmp_path / "store").exists()
    assert run_with_limit("")[1] == 3
    assert run_with_limit('disk_limit = "0GB"') == (0, 0)
    assert not problems.list_problems()


def test_future_timestamps_do_not_block_new_conversations(loaded_model, tmp_path):
    harness = EngineHarness(loaded_model, tmp_path, 'disk_limit = "400kB"\nmemory_limit = 0')
    for seed in range(4):
        harness.run_prompt(generate_tokens(seed, 100), continued=True)
    for path in harness.list_files():
        os.utime(path, (time.time() + 1e7,) * 2)
    harness.start_engine()
    for seed in (8, 9):
        assert [harness.run_verified_prompt(generate_tokens(seed, 100)) for _ in range(2)] == [
            0,
            99,
        ]


@pytest.mark.parametrize("snapshot", [False, True])
def test_eviction_for_free_space_stops_if_deleting_frees_nothing(
    loaded_model, tmp_path, monkeypatch, snapshot
):
    harness = EngineHarness(
        loaded_model, tmp_path, 'disk_limit = "1GB"\nkeep_free = "1GB"\nmemory_limit = 0'
    )
    for seed in range(8):
        harness.run_prompt(generate_tokens(seed, 80), continued=True)
    initial_bytes, other_apps = harness.disk.nbytes, SimpleNamespace(used_bytes=50_000)

    def get_disk_usage(_):
        freed = (
            0
            if snapshot
            else initial_bytes - sum(path.stat().st_size for path in harness.list_files())
        )
        return SimpleNamespace(total=100 * GB, free=GB - other_apps.used_bytes + freed)

    monkeypatch.setattr(disk_space.shutil, "disk_usage", get_disk_usage)
    monkeypatch.setattr(disk_space, "SAMPLE_BYTES", 50_000)
    for seed in range(8, 12):
        harness.run_prompt(generate_tokens(seed, 80), continued=True)
    assert 0.7 * initial_bytes < harness.disk.nbytes < initial_bytes
    assert ("snapshots" in "".join(problems.list_problems())) is snapshot
    assert harness.run_verified_prompt(generate_tokens(7 if snapshot else 11, 80)) == 79
    other_apps.used_bytes = -GB
    wait_until(lambda: harness.drain_writes() or not problems.list_problems())
    assert [harness.run_verified_prompt(generate_tokens(20, 80)) for _ in range(2)] == [0, 79]


def test_the_memory_limit_covers_all_loaded_models(loaded_model, tmp_path):
    first, second = (
        EngineHarness(loaded_model, tmp_path, 'memory_limit = "900kB"') for _ in range(2)
    )
    second.engine = first.engine.create_secondary_engine()
    second.engine.attach_model(second.model)
    second.store = second.engine.store
    for seed, harness in enumerate([first, second] * 4):
        harness.run_prompt(generate_tokens(seed, 200))
    assert first.store.memory.nbytes and second.store.memory.nbytes
    assert first.engine.usage.memory_bytes <= first.engine.usage.memory_limit == 900_000
