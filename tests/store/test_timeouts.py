"""When the disk hangs, fails or is locked, serving continues from memory and later recovers."""

import errno
import os
import threading
import time
from contextlib import contextmanager

import pytest
from filelock import FileLock

from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.store import (
    directories,
    disk_space,
    file_format,
    health,
    reader,
    store,
    write_counter,
    writer,
)
from qmlx_plugins.support import problems
from tests.support.harness import EngineHarness, generate_tokens
from tests.support.helpers import wait_until

TOKENS = generate_tokens(0, 240)


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(health, "STALL_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(reader, "BACKOFF_SECONDS", 0.2)
    monkeypatch.setattr(writer, "RETRY_SECONDS", 0.05)


@contextmanager
def block_calls(module, name):
    release_event, original = threading.Event(), getattr(module, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            module,
            name,
            lambda *args, **kwargs: (release_event.wait(), original(*args, **kwargs))[1],
        )
        try:
            yield
        finally:
            release_event.set()


def drain_until(harness, condition):
    return wait_until(lambda: harness.drain_writes() or condition())


def wait_for_recovery(harness):
    drain_until(harness, lambda: not problems.list_problems())
    harness.drain_writes()


def test_serving_continues_while_another_process_holds_the_lock(
    loaded_model, tmp_path, short_timeouts, caplog
):
    harness = EngineHarness(loaded_model, tmp_path)
    harness.run_prompt(TOKENS[:160])
    with FileLock(harness.disk.lock_path):
        harness.start_engine()
        assert harness.run_verified_prompt(TOKENS) == 159  # reading takes no lock
        assert harness.run_verified_prompt(TOKENS) == 239
        harness.engine.shut_down()
        (problem,) = problems.list_problems()
        assert str(harness.disk.lock_path) in problem
        assert harness.store.disk_capacity == 0
    wait_for_recovery(harness)
    assert caplog.text.count("another process holds") == 1
    harness.restart_engine()
    assert harness.run_verified_prompt(TOKENS) == 239


def test_the_memory_limit_holds_while_nothing_can_be_written(
    loaded_model, tmp_path, short_timeouts
):
    harness = EngineHarness(loaded_model, tmp_path, 'memory_limit = "500kB"')
    harness.drain_writes()
    with FileLock(harness.disk.lock_path):
        for seed in range(5):
            harness.run_prompt(generate_tokens(seed, 300))
            assert 0 < harness.store.memory.nbytes <= 500_000
    wait_for_recovery(harness)


@pytest.mark.parametrize(
    "call",
    [
        (file_format, "write_file"),
        (directories, "get_change_time"),
        (disk_space.shutil, "disk_usage"),
        (write_counter, "read_bytes_today"),
    ],
    ids=lambda call: call[1],
)
def test_serving_continues_while_a_disk_call_hangs(harness, short_timeouts, call):
    harness.run_prompt(TOKENS[:80])
    with block_calls(*call):
        assert [harness.run_verified_prompt(TOKENS[:length]) for length in (160, 240)] == [79, 159]
        assert "does not answer" in drain_until(harness, problems.list_problems)[0]
        harness.engine.shut_down()
    wait_for_recovery(harness)
    harness.restart_engine()
    assert harness.run_verified_prompt(TOKENS) == 239


def test_serving_continues_while_the_startup_scan_hangs(harness, short_timeouts):
    harness.run_prompt(TOKENS)
    with block_calls(file_format, "read_header"):
        harness.start_engine()
        assert [harness.run_verified_prompt(generate_tokens(1, 100)) for _ in range(2)] == [0, 99]
        assert problems.list_problems()
    wait_for_recovery(harness)
    assert harness.run_verified_prompt(TOKENS) == 239


@pytest.mark.parametrize("suffix", ["kv", "state"])
def test_a_read_that_hangs_is_a_cache_miss(harness, short_timeouts, suffix, tmp_path):
    harness.run_prompt(TOKENS)
    (path,) = harness.list_files(suffix)
    harness.run_prompt(generate_tokens(1, 100))
    harness.start_engine()
    harness.drain_writes()
    os.mkfifo(pipe := tmp_path / "pipe")
    pipe.replace(path)  # atomically, or a concurrent scan could drop the file from the index
    assert harness.run_verified_prompt(TOKENS) == 0
    assert "does not answer" in problems.list_problems()[0]
    assert harness.run_verified_prompt(TOKENS) == 239
    path.write_bytes(b"")
    wait_for_recovery(harness)
    assert harness.run_verified_prompt(generate_tokens(1, 100)) == 99


@pytest.mark.parametrize(
    ("min_progress_bytes", "expected_cached"), [(1000, 239), (10**6, 0)], ids=["slow", "too slow"]
)
def test_a_slow_read_continues_while_it_is_faster_than_a_prefill(
    harness, monkeypatch, min_progress_bytes, expected_cached
):
    harness.run_prompt(TOKENS)
    harness.start_engine()
    monkeypatch.setattr(health, "STALL_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(health, "MIN_PROGRESS_BYTES", min_progress_bytes)
    monkeypatch.setattr(file_format, "READ_BLOCK_BYTES", 4096)
    iterate_blocks = file_format._iterate_blocks
    monkeypatch.setattr(
        file_format,
        "_iterate_blocks",
        lambda *args: (time.sleep(0.04) or block for block in iterate_blocks(*args)),
    )
    assert harness.run_verified_prompt(TOKENS) == expected_cached


def test_a_shutdown_times_out_even_if_the_disk_makes_progress(harness, monkeypatch):
    monkeypatch.setattr(health.StallDetector, "is_stalled", False)
    monkeypatch.setattr(store, "FLUSH_TIMEOUT_SECONDS", 0.2)
    with block_calls(file_format, "write_file"):
        harness.finish_run(*harness.begin_run(TOKENS))
        harness.engine.shut_down()
        assert harness.list_files() == []


def test_the_store_recovers_from_an_inaccessible_directory(
    harness, tmp_path, short_timeouts, caplog
):
    harness.run_prompt(generate_tokens(1, 100))
    harness.start_engine()
    harness.drain_writes()  # or the writer could recreate the directory between the next two steps
    directory = tmp_path / "store"
    directory.rename(tmp_path / "unplugged")
    directory.symlink_to("x" * 300)  # every call fails, even for root
    assert [harness.run_verified_prompt(TOKENS[:length]) for length in (80, 160, 240)] == [
        0,
        79,
        159,
    ]
    assert [record.levelname for record in caplog.records].count("WARNING") == 1
    assert "Traceback" not in caplog.text
    assert "store.dir" in problems.list_problems()[0]
    directory.unlink()
    (tmp_path / "unplugged").rename(directory)
    wait_for_recovery(harness)
    harness.simulate_crash()
    assert [
        harness.run_verified_prompt(generate_tokens(1, 100)),
        harness.run_verified_prompt(TOKENS),
    ] == [99, 239]


@pytest.mark.parametrize("function", ["read_file", "read_header"])
def test_an_unreadable_file_counts_toward_disk_usage_and_is_not_read_again(
    loaded_model, tmp_path, monkeypatch, function
):
    harness = EngineHarness(loaded_model, tmp_path, "memory_limit = 0")
    harness.run_prompt(TOKENS)
    (failing_path,) = harness.list_files("kv")
    attempts, original = [], getattr(file_format, function)

    def raise_error(directory, file, *rest):
        if getattr(file, "name", file) == failing_path.name:
            attempts.append(file)
            raise OSError(errno.EIO, "Input/output error")
        return original(directory, file, *rest)

    monkeypatch.setattr(file_format, function, raise_error)
    harness.start_engine()
    assert harness.run_verified_prompt(TOKENS) == 0
    (harness.disk.directory / "a change").touch()
    assert harness.run_verified_prompt(TOKENS) == 239
    assert len(attempts) == 1
    assert "it cannot be read" in {entry.unmatchable for entry in harness.disk.list_entries()}
    assert harness.disk.nbytes == sum(path.stat().st_size for path in harness.list_files())


def test_running_out_of_descriptors_discards_no_file(harness, short_timeouts, monkeypatch):
    def raise_error(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    harness.run_prompt(TOKENS)
    harness.start_engine()
    with monkeypatch.context() as patch:
        patch.setattr(file_format, "read_file", raise_error)
        run, _ = harness.begin_run(TOKENS)
        run.finish(RunOutcome.STATE_INVALID)
        assert run.cached_tokens == 0
    wait_for_recovery(harness)
    assert harness.run_verified_prompt(TOKENS) == 239
