"""A real server answers correctly through each failure of its store."""

import functools
import os
import shutil
import signal

import pytest
from filelock import FileLock

from tests.support.commands import fetch_report
from tests.support.helpers import ScriptedChat, assert_matches_cold, wait_until

SHORT_TIMEOUTS = "from qmlx_plugins.store import health\nhealth.STALL_TIMEOUT_SECONDS = 1.5"


@pytest.mark.long
def test_two_servers_damage_and_a_deleted_store(start_server, cold_server, tmp_path):
    options = {"store": "memory_limit = 0", "config": '[hooks]\ndisabled = ["prefill_ahead"]'}
    first, second = start_server(**options), start_server(**options)
    prompt = ScriptedChat(first, system=120, tools=None).add_user_message()

    def count_prefilled_tokens(server):
        return assert_matches_cold(server, cold_server, prompt, tools=None).prefilled_tokens

    def is_saved():
        return count_prefilled_tokens(first) <= 8

    wait_until(is_saved)
    assert count_prefilled_tokens(second) <= 8
    for path in (tmp_path / "store").rglob("*.kv"):
        path.write_bytes(path.read_bytes()[:-5] + b"wrong")
    assert count_prefilled_tokens(second) > 100
    wait_until(is_saved)
    wait_until(
        lambda: (
            shutil.rmtree(tmp_path / "store", ignore_errors=True)
            or count_prefilled_tokens(first) > 100
        )
    )
    wait_until(is_saved)


def fetch_problems(server):
    return "\n".join(fetch_report(server)["problems"])


@pytest.fixture
def start_with_short_timeouts(start_server, tmp_path):
    """Start a server with a short disk stall timeout, to keep these tests fast."""
    (tmp_path / "short_timeouts.py").write_text(SHORT_TIMEOUTS)
    return functools.partial(start_server, config='[hooks]\npaths = ["short_timeouts.py"]')


@pytest.mark.every_host
@pytest.mark.long
def test_a_server_recovers_from_each_disk_failure(
    start_with_short_timeouts, cold_server, tmp_path, config_file
):
    store = tmp_path / "store"
    store.symlink_to("x" * 300)  # it cannot be entered, even by root
    server = start_with_short_timeouts()
    chat = ScriptedChat(server, system=300, tools=None)
    chat.ask_question()

    def is_warm():
        prefilled = assert_matches_cold(
            server, cold_server, chat.add_user_message(), tools=None
        ).prefilled_tokens
        chat.request_reply()
        return prefilled <= 128

    assert is_warm()
    assert "change store.dir" in fetch_problems(server)
    assert server.log.count("serving from memory") == 1
    store.unlink()
    wait_until(lambda: not fetch_problems(server) and list(store.rglob("*.state")))

    with FileLock(store / "qmlx-store.noindex/v1.lock"):
        assert is_warm()
        wait_until(lambda: "another process holds" in fetch_problems(server))
        assert is_warm()
        assert server.stop() != -signal.SIGKILL
        server.start()
        assert (
            assert_matches_cold(
                server, cold_server, chat.add_user_message(), tools=None
            ).cached_tokens
            > 200
        )
    wait_until(lambda: not fetch_problems(server))

    config_file.write_text(f"{config_file.read_text()}\nmemory_limit = 0")
    wait_until(lambda: fetch_report(server)["memory"]["bytes"] == 0)
    kv_paths = list(store.rglob("*.kv"))
    for path in kv_paths:
        os.mkfifo(path.with_suffix(".pipe"))
        path.with_suffix(".pipe").replace(path)
    assert assert_matches_cold(server, cold_server, chat.messages, tools=None).cached_tokens == 0
    assert "does not answer" in fetch_problems(server)
    assert server.stop() != -signal.SIGKILL
    assert "Traceback" not in server.log
