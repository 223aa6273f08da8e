"""Prefilled tokens stay cached however a request ends, and each turn ends exactly once."""

import signal
from contextlib import closing

import pytest

from qmlx_plugins.check import script
from tests.support.helpers import (
    ScriptedChat,
    assert_matches_cold,
    has_idle_prefill_finished,
    wait_until,
)
from tests.support.recording_server import CHUNK_TOKENS, HOOKS, get_status
from tests.support.servers import ServerError

pytest_plugins = ["tests.support.recording_server"]
pytestmark = pytest.mark.mlx_lm


@pytest.fixture
def recorded(recording_server):
    return recording_server.enable_hooks(HOOKS).reset_records()


def build_long_prompt(server, seed, tokens=900):
    return ScriptedChat(server, system=tokens, seed=seed).add_user_message()


def test_a_retry_does_not_prefill_a_chunk_twice(recorded, cold_server):
    server = recorded.server
    for seed, extra in enumerate([{}, {"stream": False}, {"seed": 1}]):
        recorded.reset_records()
        prompt = build_long_prompt(server, seed)
        with recorded.begin_request(prompt, 4 * CHUNK_TOKENS, tools=None, **extra):
            pass
        reply = assert_matches_cold(server, cold_server, prompt, tools=None)
        assert 3 * CHUNK_TOKENS <= reply.cached_tokens < reply.prompt_tokens - 4 * CHUNK_TOKENS
        assert recorded.count_prefilled_tokens() < reply.prompt_tokens
        wait_until(lambda: len(recorded.read_turns()) == 2)
        assert [turn[0] for turn in recorded.read_turns()] == ["interrupted", "finished"]


def test_a_retry_resumes_from_a_request_that_is_still_connected(recorded, cold_server):
    prompt = build_long_prompt(recorded.server, 3)
    with recorded.begin_request(prompt, 6 * CHUNK_TOKENS, tools=None):
        assert (
            assert_matches_cold(recorded.server, cold_server, prompt, tools=None).cached_tokens
            >= 5 * CHUNK_TOKENS
        )


@pytest.mark.parametrize("stream", [True, False])
def test_repeated_client_timeouts_accumulate_prefill_progress(recorded, stream):
    prompt = build_long_prompt(recorded.server, 4 + stream)
    for attempt in range(1, 4):  # each disconnects after a fifth of the prefill
        with recorded.begin_request(prompt, 3 * CHUNK_TOKENS * attempt, stream=stream, tools=None):
            pass
    reply = recorded.server.stream_chat(prompt, tools=None, final=True)
    assert script.ANSWER in reply.content
    assert recorded.count_prefilled_tokens() < reply.prompt_tokens


def test_each_exit_ends_its_turn_once(recorded):
    server, chat = recorded.server, ScriptedChat(recorded.server, system=24)
    for extra in ({}, {"seed": 1}):
        recorded.reset_records()
        server.stream_chat(chat.add_user_message(), **extra)
        server.stream_chat(chat.messages, final=True, **extra)
        server.stream_chat(chat.messages, disconnect_after=3, **extra)
        wait_until(lambda: len(recorded.read_turns()) == 3)
        with pytest.raises(ServerError):
            server.stream_chat([{"role": "wizard", "content": "x"}], **extra)
        wait_until(lambda: len(recorded.read_turns()) == 4)
        completed, stopped, partial, failed = recorded.read_turns()
        assert completed[0] == stopped[0] == "finished"
        assert script.ANSWER in completed[2] and script.ANSWER in stopped[2]
        assert partial[0] == "interrupted"
        assert partial[1].strip() and script.REPLY.strip().startswith(partial[1].strip())
        assert failed == ["error", "", ""]


def test_a_disconnect_without_streaming_reports_the_reply_so_far(recorded):
    server = recorded.server
    with closing(
        server.send_request(
            server.build_body(ScriptedChat(server, system=24).add_user_message(), stream=False)
        )
    ):
        wait_until(lambda: recorded.read_passes().count(1) > 6)
    ((outcome, reasoning, _),) = wait_until(recorded.read_turns)
    assert (outcome, reasoning.split()[0]) == ("interrupted", script.REASONING.split()[0])


@pytest.mark.long
def test_a_signal_during_a_long_prefill_keeps_its_progress(recorded, cold_server):
    server = recorded.server
    cases = [(signal.SIGINT, {}), (signal.SIGTERM, {"seed": 1}), (signal.SIGKILL, {})]
    for seed, (stop_signal, extra) in enumerate(cases, 10):
        prompt, is_killed = build_long_prompt(server, seed, 1200), stop_signal == signal.SIGKILL
        recorded.reset_records()
        with recorded.begin_request(prompt, 6 * CHUNK_TOKENS, tools=None, **extra):
            if is_killed:
                recorded.wait_for_progress_on_disk()
            status = server.stop(stop_signal)
        assert status == (0 if stop_signal == signal.SIGINT else -stop_signal)
        prefilled_count, turns = recorded.count_prefilled_tokens(), recorded.read_turns()
        assert turns == ([] if is_killed else [["shutdown", "", ""]])
        server.start()
        with recorded.disable_delays():
            assert assert_matches_cold(server, cold_server, prompt, tools=None).cached_tokens >= (
                CHUNK_TOKENS if is_killed else prefilled_count
            )


def test_an_error_in_the_model_keeps_the_checkpoints(recorded, cold_server):
    server = recorded.server
    chats = ScriptedChat(server, seed=20), ScriptedChat(server, seed=21)
    for chat, extra in zip(chats, [{}, {"seed": 1}], strict=True):
        recorded.reset_records()
        with recorded.begin_request(
            chat.add_user_message(600), 450, tools=None, stream=False, **extra
        ) as connection:
            (recorded.directory / "fail").touch()
            response = connection.getresponse()
            assert (response.status, b"the model failed" in response.read()) == (500, True)
        assert wait_until(recorded.read_turns) == [["error", "", ""]]
        if not extra:  # the generation thread died: the store is saved with no signal or idle time
            assert "generation thread failed" in " ".join(get_status(server)["problems"])
            assert_matches_cold(
                server, cold_server, ScriptedChat(server, system=24).add_user_message()
            )
            server.restart(signal.SIGKILL)
    server.restart()
    with recorded.disable_delays():
        for chat in chats:
            assert (
                assert_matches_cold(server, cold_server, chat.messages, tools=None).cached_tokens
                >= 300
            )


def test_without_the_interrupt_plugin_an_interrupted_prefill_is_discarded(recorded):
    server = recorded.enable_hooks(["hybrid_cache"]).server
    prompt = [{"role": "user", "content": ScriptedChat(server, seed=30).generate_text(900)}]
    with recorded.begin_request(prompt, 3 * CHUNK_TOKENS, tools=None):
        pass
    wait_until(recorded.read_turns)
    with recorded.disable_delays():
        assert server.stream_chat(prompt, max_tokens=1, tools=None).cached_tokens == 0


def test_an_interrupted_prefill_is_finished_while_idle(recorded, cold_server):
    server = recorded.enable_hooks([*HOOKS, "prefill_ahead"]).server
    prompt = build_long_prompt(server, 31, 600)
    with recorded.begin_request(prompt, 3 * CHUNK_TOKENS, tools=None):
        pass
    wait_until(lambda: recorded.read_turns() and has_idle_prefill_finished(server))
    assert assert_matches_cold(server, cold_server, prompt, tools=None).prefilled_tokens <= 8
