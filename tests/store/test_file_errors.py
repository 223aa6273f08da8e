"""Damaged, missing and unwritable files never change an answer."""

import errno
import json
import shutil
import stat

import mlx.core as mx
import pytest

from qmlx_plugins.hosts.common.model import LoadedModel, ModelOrigin
from qmlx_plugins.store import file_format
from qmlx_plugins.support import problems
from tests.support import model_factory
from tests.support.harness import (
    EngineHarness,
    Ranks,
    concatenate_tokens,
    generate_tokens,
    load_test_model,
)

TOKENS = generate_tokens(0, 240)
LENGTHS = (80, 160, 240)


def fill_store(harness):
    for length in LENGTHS:
        harness.run_prompt(TOKENS[:length])
    harness.engine.shut_down()


def truncate_file(path, _):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def create_bit_flipper(offset):
    def damage(path, _):
        data = bytearray(path.read_bytes())
        data[offset] ^= 1
        path.write_bytes(data)

    return damage


def delete_file(path, _):
    path.unlink()


def swap_files(path, other):
    data, other_data = path.read_bytes(), other.read_bytes()
    path.write_bytes(other_data)
    other.write_bytes(data)


@pytest.mark.parametrize("is_running", [False, True], ids=["before the start", "while running"])
@pytest.mark.parametrize(
    "damage",
    [
        truncate_file,
        create_bit_flipper(8),
        create_bit_flipper(14),
        create_bit_flipper(60),
        create_bit_flipper(-9),
        delete_file,
        swap_files,
    ],
)
def test_damage_to_any_file_falls_back_to_a_shorter_checkpoint(
    loaded_model, tmp_path, damage, is_running
):
    harness = EngineHarness(loaded_model, tmp_path, "memory_limit = 0")
    fill_store(harness)
    paths = harness.list_files()
    assert len(paths) == 6
    originals = {path: path.read_bytes() for path in paths}
    cached_counts = []
    for path, other in zip(paths, paths[1:] + paths[:1], strict=True):
        for existing in harness.list_files():
            existing.unlink()
        for original, data in originals.items():
            original.write_bytes(data)
        if is_running:
            harness.start_engine()
        damage(path, other)
        if not is_running:
            harness.start_engine()
        cached_counts.append(harness.run_verified_prompt(TOKENS))
        if damage is swap_files:  # two files are damaged, and one may not have been read yet
            harness.run_verified_prompt(TOKENS)
        assert harness.run_verified_prompt(TOKENS) == 239  # the damaged file is not read again
    assert set(cached_counts) <= {0, 79, 159, 239}
    assert min(cached_counts) == 0
    assert damage is swap_files or sorted(cached_counts) == [0, 79, 159, 159, 239, 239]


def test_serving_continues_from_memory_when_the_disk_is_full(harness, monkeypatch, caplog):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(file_format.os, "utime", raise_disk_full)  # the last step before the rename
        assert [harness.run_verified_prompt(TOKENS[:length]) for length in LENGTHS] == [0, 79, 159]
    assert harness.list_files() == []
    assert caplog.text.count("No space left on device") == 1
    harness.restart_engine()
    assert harness.run_verified_prompt(TOKENS) == 239


def test_a_store_that_cannot_be_written_gives_one_warning(loaded_model, tmp_path, caplog):
    (tmp_path / "store").write_text("a file is in the way")
    harness = EngineHarness(loaded_model, tmp_path)
    assert [harness.run_verified_prompt(TOKENS[:length]) for length in LENGTHS] == [0, 79, 159]
    (error,) = [record.getMessage() for record in caplog.records if record.levelname != "INFO"]
    assert problems.list_problems() == [error.removeprefix("qmlx-plugins: ")]
    assert str(tmp_path / "store") in error
    assert "serving from memory" in error


def test_the_store_can_be_deleted_while_running(harness, tmp_path):
    harness.run_verified_prompt(TOKENS[:160])
    shutil.rmtree(tmp_path / "store")
    assert harness.run_verified_prompt(TOKENS) == 159
    harness.simulate_crash()
    assert harness.run_verified_prompt(TOKENS) == 239


def test_two_servers_share_a_store_and_its_limit(loaded_model, tmp_path):
    first, second = (
        EngineHarness(loaded_model, tmp_path, 'disk_limit = "600kB"') for _ in range(2)
    )
    first.run_verified_prompt(TOKENS[:160])
    assert second.run_verified_prompt(TOKENS) == 159
    assert first.run_verified_prompt(TOKENS) == 239
    for seed in range(1, 9):
        (first, second)[seed % 2].run_prompt(generate_tokens(seed, 200))
        assert sum(path.stat().st_size for path in first.list_files()) <= 600_000


def replace_weights(directory):
    model_factory.build_quick_model(directory, seed=1)


def replace_config(directory):
    config = json.loads((directory / "config.json").read_text())
    config["text_config"]["rms_norm_eps"] = 0.1
    (directory / "config.json").write_text(json.dumps(config))


def replace_code(directory):
    (directory / "custom.py").write_text("SCALE = 2")


@pytest.mark.parametrize("replace", [replace_weights, replace_config, replace_code])
def test_a_model_replaced_in_place_starts_cold(tmp_path, replace):
    directory = model_factory.build_quick_model(tmp_path / "model")
    fill_store(EngineHarness(load_test_model(directory), tmp_path))
    replace(directory)
    harness = EngineHarness(load_test_model(directory), tmp_path)
    expected = "its weights were replaced" if replace is replace_weights else ""
    assert {entry.unmatchable for entry in harness.disk.list_entries()} == {expected}
    assert harness.run_verified_prompt(TOKENS) == 0


def test_a_renamed_model_stays_warm(model, loaded_model, tmp_path):
    fill_store(EngineHarness(loaded_model, tmp_path))
    assert (
        EngineHarness(
            load_test_model(shutil.copytree(model, tmp_path / "copy")), tmp_path
        ).run_verified_prompt(TOKENS)
        == 239
    )


def test_an_adapters_settings_are_in_the_key(model, loaded_model, tmp_path):
    def compute_key(scale):
        (tmp_path / "adapter_config.json").write_text(json.dumps({"scale": scale}))
        return LoadedModel(loaded_model[0], ModelOrigin(model, {}, tmp_path), Ranks(), 256).key

    assert compute_key(1) == compute_key(1) != compute_key(2)


def test_foreign_files_are_not_modified(loaded_model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file_format, "VERSION", file_format.VERSION + 1)
        newer = EngineHarness(loaded_model, tmp_path)
        fill_store(newer)
    foreign = [tmp_path / "store" / "thesis.kv", newer.disk.directory / "notes.txt"]
    foreign.append(newer.disk.directory.with_name("v2") / f"{'0' * 32}.kv")
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"x" * 300_000)
    expected = {path: path.read_bytes() for path in [*foreign, *newer.list_files()]}
    harness = EngineHarness(loaded_model, tmp_path, 'disk_limit = "250kB"')
    assert harness.run_verified_prompt(TOKENS) == 0
    for seed in range(1, 4):
        harness.run_prompt(generate_tokens(seed, 200))
    assert {path: path.read_bytes() for path in expected} == expected


def test_the_store_is_private(harness, tmp_path):
    fill_store(harness)
    paths = [tmp_path / "store", *(tmp_path / "store").rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths if path.is_dir()} == {0o700}
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths if path.is_file()} == {0o600}
    assert "CACHEDIR.TAG" in {path.name for path in paths}


def test_restore_false_creates_no_store_directory(loaded_model, tmp_path):
    harness = EngineHarness(loaded_model, tmp_path, "restore = false")
    fill_store(harness)
    assert harness.run_verified_prompt(TOKENS) == 239
    assert not (tmp_path / "store").exists()


def test_a_turn_writes_only_its_new_tokens(harness):
    layout = harness.model.namespaces[0].layout
    harness.run_prompt(generate_tokens(0, 1000))
    before = harness.disk.written_bytes
    harness.run_prompt(concatenate_tokens(generate_tokens(0, 1000), generate_tokens(1, 100)))
    new_bytes = 100 * layout.token_bytes + layout.state_bytes
    assert new_bytes < harness.disk.written_bytes - before < new_bytes + 2000


def test_a_long_checkpoint_is_written_in_bounded_batches(harness, monkeypatch):
    monkeypatch.setattr("qmlx_plugins.store.writer.BATCH_BYTES", 50_000)
    monkeypatch.setattr("qmlx_plugins.store.writer.FILE_TOKENS", 64)
    harness.run_prompt(generate_tokens(0, 700))
    assert len(harness.list_files("kv")) == 11
    harness.simulate_crash()
    mx.clear_cache()
    assert harness.run_verified_prompt(generate_tokens(0, 700)) == 699
