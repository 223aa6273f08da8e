"""The first stop signal saves the cache within a timeout, and a second exits at once."""

import signal
from contextlib import closing

import pytest

from tests.support.helpers import ScriptedChat, assert_matches_cold, wait_until
from tests.support.recording_server import CHUNK_TOKENS, HOOKS

pytest_plugins = ["tests.support.recording_server"]
pytestmark = pytest.mark.every_host


@pytest.fixture
def recorded(recording_server):
    if recording_server.server.process.poll() is not None:
        recording_server.server.start()
    return recording_server.reset_records()


def block_generation_thread(recorded, timeout_seconds):
    """Block the thread permanently, as a hung disk would. `timeout_seconds` limits the stop."""
    (recorded.directory / "limit").write_text(str(timeout_seconds))
    trigger_file = (recorded.directory / "limit").rename(recorded.directory / "stick")
    connection = recorded.server.send_request(
        recorded.server.build_body(ScriptedChat(recorded.server).add_user_message())
    )
    wait_until(lambda: not trigger_file.exists())
    return connection


@pytest.mark.logged_error("recorder.* failed in qmlx_turn_ended")
@pytest.mark.long("text")
def test_sighup_saves_the_cache_although_a_hook_blocks(recorded, cold_server):
    server, chat = recorded.server, ScriptedChat(recorded.server, tools=None)
    recorded.enable_hooks(HOOKS, hook_timeout=1)
    (recorded.directory / "block").touch()
    chat.ask_question(max_tokens=2)  # each stream ends, although the hook never does
    chat.ask_question(max_tokens=2)
    with recorded.begin_request(chat.add_user_message(900), 700, tools=None):
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "is saving the cache" in server.log)
        server.stop(signal.SIGHUP)  # the shell sends one, and so does the kernel
    assert "did not stop" not in server.log
    (recorded.directory / "block").unlink()
    recorded.write_config()
    server.start()
    with recorded.disable_delays():
        assert (
            assert_matches_cold(server, cold_server, chat.messages, tools=None).cached_tokens
            >= 700 - 2 * CHUNK_TOKENS
        )


@pytest.mark.mlx_lm  # both hosts share the code
def test_a_blocked_server_exits_at_the_stop_timeout(recorded):
    with closing(block_generation_thread(recorded, timeout_seconds=1)):
        assert recorded.server.stop() == 128 + signal.SIGTERM
    assert "did not stop within 1 s" in recorded.server.log


def test_a_second_signal_stops_at_once(recorded):
    server = recorded.server
    previous_count = server.log.count("is saving the cache")
    with closing(block_generation_thread(recorded, timeout_seconds=3600)):
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: server.log.count("is saving the cache") > previous_count)
        assert server.stop() == -signal.SIGTERM
