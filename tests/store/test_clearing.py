"""`cache clear` on a store that an engine is using, and the deletion of a model's files."""

import errno
import shutil
from pathlib import Path
from random import Random

import numpy as np
import pytest
from typer.testing import CliRunner

from qmlx_plugins.builtin.records import RecordStore
from qmlx_plugins.cli import app
from qmlx_plugins.cli.cache import read_store
from qmlx_plugins.store import conversations, file_format, writer
from qmlx_plugins.store.disk import DiskTier, WriteRequest
from qmlx_plugins.store.file_format import Label, ModelId
from qmlx_plugins.types import Request
from tests.support.harness import EngineHarness, concatenate_tokens, generate_tokens

SHARED, SECRET, OTHER = generate_tokens(0, 200), generate_tokens(1, 150), generate_tokens(2, 150)


def run_clear(config, *ids):
    result = CliRunner().invoke(app, ["cache", "clear", *ids, "--config", str(config)])
    assert result.exit_code == 0, result.output


def list_groups(directory):
    return conversations.list_conversations(read_store(directory / "store").index)


def contains_tokens(directory, tokens):
    token_bytes = tokens[4:12].astype("<i8").tobytes()
    return any(token_bytes in path.read_bytes() for path in directory.rglob("*.kv"))


def write_config(directory):
    (directory / "qmlx.toml").write_text('[store]\ndir = "store"\n')
    return directory / "qmlx.toml"


def test_a_shutdown_does_not_rewrite_cleared_prompts_but_a_new_request_is_stored(
    loaded_model, tmp_path
):
    harness = EngineHarness(loaded_model, tmp_path)
    harness.run_prompt(SECRET, continued=True)
    run_clear(harness.config_file)
    harness.restart_engine()
    assert not harness.list_files()

    harness.run_prompt(OTHER, continued=True)
    run_clear(harness.config_file)
    assert harness.run_verified_prompt(OTHER, continued=True) == 0
    harness.restart_engine()
    assert harness.run_verified_prompt(OTHER) == len(OTHER) - 1


def test_a_request_that_runs_during_a_clear_stores_nothing(loaded_model, tmp_path):
    harness = EngineHarness(loaded_model, tmp_path)
    run, caches = harness.begin_run(SECRET, continued=True)
    harness.prefill_run(run, caches, 100)
    run_clear(harness.config_file)
    harness.engine.flush_store()
    assert (
        np.abs(harness.finish_run(run, caches) - harness.compute_cold_logprobs(SECRET)).max() < 1e-3
    )
    harness.run_prompt(OTHER, continued=True)
    harness.restart_engine()
    assert not contains_tokens(tmp_path, SECRET)
    assert contains_tokens(tmp_path, OTHER)


def test_a_batch_that_waits_for_the_lock_during_a_clear_is_dropped(
    loaded_model, tmp_path, monkeypatch
):
    harness = EngineHarness(loaded_model, tmp_path)
    harness.drain_writes()
    harness.finish_run(*harness.begin_run(SECRET, continued=True))
    write_batch = writer.DiskWriter._write_batch

    def clear_then_write(self, batch, results):
        assert batch.requests
        run_clear(harness.config_file)
        write_batch(self, batch, results)

    monkeypatch.setattr(writer.DiskWriter, "_write_batch", clear_then_write)
    harness.store.flush_checkpoints()
    assert not harness.list_files()


def test_cleared_records_are_not_restored_from_memory_or_by_a_running_turn(loaded_model, tmp_path):
    harness = EngineHarness(loaded_model, tmp_path)
    records, turns = RecordStore(str, tmp_path / "store", "later", 8), harness.engine.turns
    records.put("old", "secret")
    harness.store.flush_records()
    turn = turns.begin_turn(Request([{"role": "user", "content": "secret"}]))
    run_clear(harness.config_file)
    with turns._attribute_records(turn):
        records.put("late", "secret")
    harness.store.flush_records()
    turns.begin_turn(Request([]))
    assert [records.get("old"), records.get("late")] == [None, None]
    assert not list(tmp_path.glob("store/*/later-v1/*"))


@pytest.mark.parametrize("seed", range(8))
def test_clearing_a_conversation_leaves_exactly_the_others(seed, tmp_path):
    random, config = Random(seed), write_config(tmp_path)
    disk, model_id = DiskTier(tmp_path / "store", list), ModelId("key")
    disk.set_limits(None, 0)
    prompts = {}

    def create_kv(tokens):
        return [memoryview(tokens.astype(dtype).tobytes()) for dtype in ("u1", "<u2")]

    for index in range(6):
        base = random.choice([SHARED, *prompts.values()])
        exclusive_tokens = concatenate_tokens([1000 + index], generate_tokens(100 + index, 60))
        tokens = prompts[f"question {index}"] = concatenate_tokens(
            base[: random.randrange(len(base))], exclusive_tokens
        )
        request = WriteRequest(
            model_id,
            tokens,
            "history",
            True,
            1e9,
            3,
            1,
            label=Label(first_question=f"question {index}"),
        )
        request.kv, request.state = [(0, len(tokens), create_kv(tokens))], (b"", [memoryview(b"s")])
        with disk.lock_for_write():
            assert disk.write_checkpoint(request)

    while prompts:
        group = random.choice(list_groups(tmp_path))
        run_clear(config, group.id)
        del prompts[group.label.first_question]
        disk.refresh_index()
        assert not disk.index.unmatchable_files
        for tokens in prompts.values():
            assert disk.match_prefix(model_id, tokens).get_last_state_end() == len(tokens)
        stored = [file for file in disk.index.files.values() if not file.is_state]
        prefixes = {
            prompt[:end].tobytes()
            for prompt in prompts.values()
            for end in range(1, len(prompt) + 1)
        }
        assert sum(len(file.tokens) for file in stored) == len(prefixes)
        for file in stored:
            assert file_format.read_payload(disk.directory, file)[1] == b"".join(
                create_kv(file.tokens)
            )


def test_a_conversation_that_branched_from_a_cleared_one_restores_correctly(loaded_model, tmp_path):
    harness = EngineHarness(loaded_model, tmp_path)
    for tokens in (SECRET, OTHER):
        harness.run_prompt(concatenate_tokens(SHARED[:20], tokens), continued=True)
        harness.restart_engine()
    *_, oldest = list_groups(tmp_path)
    run_clear(harness.config_file, oldest.id)
    assert not contains_tokens(tmp_path, SECRET)
    assert (
        harness.run_verified_prompt(concatenate_tokens(SHARED[:20], OTHER)) == 20 + len(OTHER) - 1
    )


def test_cleared_tokens_are_masked_in_a_file_of_the_released_format(tmp_path):
    released = Path(__file__).parents[1] / "data" / "store-v1"
    disk, model_id = DiskTier(tmp_path / "store", list), ModelId("model")
    shutil.copytree(released, disk.directory)
    disk.set_limits(None, 0)
    branch = np.array([7, 55])
    request = WriteRequest(model_id, branch, "history", True, 1e9, 2, 1)
    request.kv, request.state = [(1, 2, [memoryview(b"k5")])], (b"", [memoryview(b"s")])
    with disk.lock_for_write():
        assert disk.write_checkpoint(request)
    (cleared,) = (group for group in list_groups(tmp_path) if group.members[0].end == 3)
    run_clear(write_config(tmp_path), cleared.id)
    disk.refresh_index()
    assert disk.match_prefix(model_id, np.array([7, 8, -9])).length == 1
    assert disk.match_prefix(model_id, branch).get_last_state_end() == 2


@pytest.mark.parametrize(
    "failing", ["pathlib.Path.unlink", "qmlx_plugins.store.directories.create_private_directory"]
)
def test_cleared_files_are_deleted_once_a_failed_disk_recovers(loaded_model, tmp_path, failing):
    harness = EngineHarness(loaded_model, tmp_path)
    harness.run_prompt(SECRET, continued=True)
    harness.engine.flush_store()

    def raise_io_error(*args, **kwargs):
        raise OSError(errno.EIO, "I/O error")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(failing, raise_io_error)
        harness.engine.clear_cache()
    assert harness.list_files()
    harness.store.writer.pending_operations += [lambda: None] * 2 * writer.MAX_PENDING_OPERATIONS
    harness.drain_writes()
    harness.engine.flush_store()
    assert not harness.list_files()
