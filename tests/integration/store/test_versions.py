"""A store outlives the mlx-lm, and the release of this package, that wrote it."""

import os
import shutil
from pathlib import Path

import pytest

from qmlx_plugins.store import file_format
from qmlx_plugins.store.disk import DiskTier
from qmlx_plugins.support.tokens import to_token_array
from tests.support.helpers import ScriptedChat, assert_matches_cold

OTHER_PYTHON = os.environ.get("QMLX_OTHER_PYTHON")


@pytest.mark.every_version
@pytest.mark.skipif(
    not OTHER_PYTHON, reason="QMLX_OTHER_PYTHON names no environment with another mlx-lm"
)
def test_mlx_lm_versions_with_different_model_code_share_a_store(start_server, start_stock_server):
    current, other = start_server(), start_server(python=OTHER_PYTHON)
    assert len({server.log.split("attached to ")[1].split()[1] for server in (current, other)}) == 2
    chat = ScriptedChat(current)
    chat.ask_question(200)
    current.restart()
    messages = chat.add_user_message()
    assert other.complete_chat(messages).prefilled_tokens > 500
    assert assert_matches_cold(current, start_stock_server(), messages).prefilled_tokens <= 64


def test_format_1_opens(tmp_path):
    """The files were written by the first release, and must never be regenerated."""
    disk = DiskTier(tmp_path, sorted)
    shutil.copytree(Path(__file__).parents[2] / "data" / "store-v1", disk.directory.with_name("v1"))
    disk.refresh_index()
    match = disk.match_prefix(file_format.ModelId("model"), to_token_array([7, 8, -9, 10]))
    assert (match.length, [(s.end, s.role) for s in match.states]) == (3, [(3, "history")])
    payloads = []
    for file in (match.kv[0][0], match.states[0]):
        payloads.append(memoryview(bytearray(6)))
        key = file_format.read_file(disk.directory, file, [payloads[-1]])
    assert [*map(bytes, payloads), key] == [b"k1k2k3", b"state!", b'[[[]],[[[[1,3],"float16"]]]]']
