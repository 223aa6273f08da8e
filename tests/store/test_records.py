"""Records never make a request wait, and count against the store's limit."""

import os
import threading
import time

import pytest

from qmlx_plugins.builtin.records import RecordStore
from qmlx_plugins.store import record_files
from qmlx_plugins.store.record_files import get_record_files
from qmlx_plugins.support import problems
from tests.support.harness import EngineHarness, generate_tokens
from tests.support.helpers import wait_until


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def list_written_records(store):
    get_record_files(store).flush()
    return {path.name: path for path in store.rglob("notes-v1/*")}


def reopen_records(store, limit=8):
    get_record_files(store).flush()
    get_record_files.cache_clear()
    return RecordStore(str, store, "notes", limit)


def test_records_are_bounded_and_a_damaged_one_is_a_miss(store):
    records = RecordStore(str, store, "notes", 8)
    for index in range(40):
        records.put(str(index), f"note {index}")
    records.remove("38")
    files = list_written_records(store)
    assert 0 < len(files) <= 8
    assert [reopen_records(store).get(key) for key in ("39", "38", "0")] == ["note 39", None, None]
    for damage in (b"", b"[]", b"\xff", b"[" * 100_000):
        files["39"].write_bytes(damage)
        assert reopen_records(store).get("39") is None


def test_an_unchanged_record_updates_only_its_timestamp(store):
    records = RecordStore(str, store, "notes", 8)
    records.put("key", "value")
    os.utime(path := list_written_records(store)["key"], (1, 1))
    inode = path.stat().st_ino
    records.put("key", "value")
    assert list_written_records(store)["key"].stat().st_mtime > 1
    assert path.stat().st_ino == inode


def test_a_stalled_write_blocks_nothing_and_loses_nothing(store, monkeypatch):
    release_event, replace = threading.Event(), record_files._replace_if_changed
    monkeypatch.setattr(
        record_files, "_replace_if_changed", lambda *args: (release_event.wait(), replace(*args))
    )
    monkeypatch.setattr(record_files, "TIMEOUT_SECONDS", 0.1)
    records = RecordStore(str, store, "notes", 8)
    for value in ("old", "new"):
        records.put("key", value)
    assert records.get("key") == RecordStore(str, store, "notes", 8).get("key") == "new"
    assert list_written_records(store) == {}
    release_event.set()
    wait_until(lambda: [path.read_text() for path in store.rglob("key")] == ['"new"'])


def test_a_stalled_read_is_a_miss_until_the_disk_recovers(store, monkeypatch):
    RecordStore(str, store, "notes", 8).put("key", "value")
    os.mkfifo(pipe := list_written_records(store)["key"].with_name("hung"))
    records = reopen_records(store)
    with monkeypatch.context() as patch:
        patch.setattr(record_files, "TIMEOUT_SECONDS", 0.1)
        assert [records.get("hung"), records.get("key")] == [None, None]
    assert "does not answer" in problems.list_problems()[0]
    pipe.write_bytes(b"")
    wait_until(lambda: not problems.list_problems())
    assert records.get("key") == "value"


def test_records_are_written_once_the_store_is_writable(store, monkeypatch):
    monkeypatch.setattr(record_files, "RETRY_SECONDS", 0.05)
    store.write_text("a file is in the way")
    records = RecordStore(str, store, "notes", 8)
    records.put("key", "value")
    assert "cannot write the store" in wait_until(problems.list_problems)[0]
    assert records.get("key") == "value"
    store.unlink()
    wait_until(lambda: not problems.list_problems())
    assert reopen_records(store).get("key") == "value"


def test_records_share_the_disk_limit_with_checkpoints(loaded_model, tmp_path, store):
    harness = EngineHarness(loaded_model, tmp_path, 'disk_limit = "1MB"')
    records = RecordStore(str, store, "notes", 100)
    for seed in range(6):
        harness.run_prompt(generate_tokens(seed, 300))
    before = harness.engine.usage.disk_bytes
    for index in range(12):
        records.put(str(index), "x" * 40_000)
    assert set(list_written_records(store)) == {str(index) for index in range(6, 12)}
    assert before + 240_000 > 1_000_000
    harness.drain_writes()
    total = sum(path.stat().st_size for path in store.glob("*/*/*"))
    assert 500_000 < total == harness.engine.usage.disk_bytes <= 1_000_000


def test_a_record_with_a_future_timestamp_is_evicted_first(store):
    RecordStore(str, store, "notes", 2).put("future", "value")
    os.utime(list_written_records(store)["future"], (time.time() + 1e6,) * 2)
    records = reopen_records(store, 2)
    for key in "ab":
        records.put(key, "value")
    assert set(list_written_records(store)) == {"a", "b"}
