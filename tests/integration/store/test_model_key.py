"""A checkpoint's key follows the code that computes the model, and not the host's version."""

import importlib.metadata
import importlib.util
import os
import shutil
from pathlib import Path

import mlx.core as mx
import pytest

from qmlx_plugins.cli.cache import read_store
from qmlx_plugins.hosts.registry import HOSTS
from qmlx_plugins.store import inventory
from tests.conftest import VISION
from tests.support import model_factory
from tests.support.commands import run_command
from tests.support.helpers import MAX_DRIFT, ScriptedChat
from tests.support.servers import RAPID_MLX, Host, Server, build_patched_command

# Release 0.2.1 wrote v1/ for model/ and MESSAGES, with a pin: on mlx-lm 0.32.2, and in both lanes
# of Rapid-MLX 0.16.10. Never regenerate it.
RELEASED = Path(__file__).parents[2] / "data" / "released-0.2.1"
MESSAGES = [
    {"role": "system", "content": "You answer questions about rivers. " * 4},
    {"role": "user", "content": "Which river is the longest?"},
]
SCALED_LAYER = """
_unscaled = {0}.__call__
{0}.__call__ = lambda self, *args, **kwargs: 1.5 * _unscaled(self, *args, **kwargs)
"""


def copy_with_edit(directory, relative_path, appended_text):
    """Mirror an installed package in `directory`, with `appended_text` added to one file."""
    package = relative_path.partition("/")[0]
    installed = Path(importlib.util.find_spec(package).origin).parent
    shutil.copytree(installed, directory / package, copy_function=os.symlink)
    path = directory / relative_path
    source = path.read_text()
    path.unlink()
    path.write_text(source + appended_text)
    return {"PYTHONPATH": str(directory)}


def create_newer_release(directory, host):
    """The host under another version number, with a changed server and the same model code."""
    metadata = directory / f"{host.replace('-', '_')}-9.0.0.dist-info" / "METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text(f"Metadata-Version: 2.1\nName: {host}\nVersion: 9.0.0\n")
    server_file = "mlx_lm/server.py" if host is Host.MLX_LM else "rapid_mlx/engine/batched.py"
    return copy_with_edit(directory, server_file, "\nUNRELATED = 1\n")


def get_unmatchable_reasons(store_directory):
    return {
        group.unmatchable_reason
        for group in inventory.list_groups(read_store(store_directory).index)
    } - {""}


def ask_and_stop(server):
    reply = server.complete_chat(MESSAGES, tools=None)
    server.stop()
    return reply


@pytest.mark.every_lane
@pytest.mark.long("text")
def test_released_checkpoints_follow_the_model_code(start_server, host, tmp_path):
    if host is Host.RAPID_MLX and (
        importlib.metadata.version(host) != "0.16.10" or mx.metal.is_available()
    ):
        pytest.skip("the fixture's keys are for Rapid-MLX 0.16.10 without Metal")
    model, store_directory = RELEASED / "model", tmp_path / "store"
    shutil.copytree(RELEASED / "v1", store_directory / "qmlx-store.noindex" / "v1")
    model_file, layer = "mlx_lm/models/qwen3_5.py", "GatedDeltaNet"
    if VISION:
        model_file, layer = "mlx_vlm/models/qwen3_5/language.py", "Qwen3_5GatedDeltaNet"

    edited_env = copy_with_edit(tmp_path / "edited", model_file, SCALED_LAYER.format(layer))
    edited = ask_and_stop(start_server(model=model, env=edited_env))
    assert edited.cached_tokens == 0

    restored = ask_and_stop(start_server(model=model))
    assert restored.cached_tokens > 100
    assert restored.measure_drift(edited) > 10 * MAX_DRIFT

    newer = start_server(model=model, env=create_newer_release(tmp_path / "newer", host))
    assert newer.complete_chat(MESSAGES, tools=None).cached_tokens >= restored.cached_tokens
    assert get_unmatchable_reasons(store_directory) == set()

    assert (
        run_command(newer.home, "cache", "clear", "--config", tmp_path / "qmlx.toml").returncode
        == 0
    )
    cold = newer.complete_chat(MESSAGES, tools=None)
    assert cold.cached_tokens == 0
    assert restored.measure_drift(cold) < MAX_DRIFT


@pytest.mark.rapid_mlx
def test_switching_lanes_keeps_both_lanes_checkpoints(tmp_path, config_file):
    model = model_factory.build_quick_model(tmp_path / "model", vision=True)
    config_file.write_text('[store]\ndir = "store"\n')
    for lane_command in (HOSTS["rapid-mlx"].serve_command, RAPID_MLX):
        with Server(build_patched_command(lane_command, config_file), model) as server:
            server.complete_chat(ScriptedChat(server).add_user_message(), qmlx_pin=True)
            server.stop()
    groups = inventory.list_groups(read_store(tmp_path / "store").index)
    assert [group.kind for group in groups].count("pinned") == 2
    assert get_unmatchable_reasons(tmp_path / "store") == set()
