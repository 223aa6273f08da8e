"""On every host, turns restore from the cache and match an uncached server's replies."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from qmlx_plugins.store import file_format
from tests.support.helpers import (
    SLOW_DECODE_DROP_IN,
    ScriptedChat,
    assert_matches_cold,
    has_idle_prefill_finished,
    slow_down_replies,
    wait_until,
)
from tests.support.servers import Server, build_patched_command

pytestmark = pytest.mark.every_lane

WITHOUT_PREFILL_AHEAD = '[hooks]\nenabled = ["hybrid_cache", "interrupt", "eviction"]'
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "repetition_context_size": 200}
SAVE_ONLY_AT_SHUTDOWN = """
from pathlib import Path

from qmlx_plugins import hookimpl

@hookimpl
def qmlx_allow_write(write):
    is_held = Path(__file__).with_name("hold").exists()
    return False if is_held and write.reason != "shutdown" else None
"""


@pytest.fixture(scope="module")
def server(host_command, model, tmp_path_factory):
    """A shared server without idle prefill, so that its cache does not depend on timing.

    Each test uses its own seeds, so that no two tests share a prompt.
    """
    config = tmp_path_factory.mktemp("shared") / "qmlx.toml"
    config.with_name("paced.py").write_text(SLOW_DECODE_DROP_IN)
    config.write_text(f'{WITHOUT_PREFILL_AHEAD}\npaths = ["paced.py"]\n[store]\ndir = "store"\n')
    with Server(build_patched_command(host_command, config), model) as server:
        server.directory = config.parent
        yield server


@pytest.mark.long("vision")
def test_a_conversation_stays_warm(server, cold_server):
    chat = ScriptedChat(server, system=300)
    first = chat.ask_question(400)
    assert first.prefilled_tokens > 650
    assert chat.ask_question(400).cached_tokens > first.prompt_tokens - 8

    follow_up = assert_matches_cold(server, cold_server, chat.add_user_message())
    assert follow_up.prefilled_tokens <= 64
    line = f"HIT cached={follow_up.cached_tokens} prefill={follow_up.prefilled_tokens} tier=memory"
    wait_until(lambda: re.search(rf"uid=\d+ {line}", server.log))

    repeated = assert_matches_cold(server, cold_server, chat.messages)
    assert 1 <= repeated.prefilled_tokens <= 8

    for _ in range(2):
        chat.call_tool(200)
    chat.call_tool()
    assert assert_matches_cold(server, cold_server, chat.messages).prefilled_tokens <= 64

    for number in range(12):
        ScriptedChat(server, system=40, seed=number + 1, tools=None).ask_question()
    assert assert_matches_cold(server, cold_server, chat.messages).prefilled_tokens <= 8

    del chat.messages[3:]  # the second question is replaced
    assert assert_matches_cold(server, cold_server, chat.add_user_message()).prefilled_tokens <= 64

    del chat.messages[1:]  # a new conversation with the same system prompt
    assert assert_matches_cold(server, cold_server, chat.add_user_message()).prefilled_tokens <= 48


@pytest.mark.long("text")
def test_a_conversation_stays_warm_after_idle_prefill_and_restarts(
    start_server, cold_server, tmp_path
):
    (tmp_path / "saving.py").write_text(SAVE_ONLY_AT_SHUTDOWN)
    (tmp_path / "hold").touch()
    server = start_server(config='[hooks]\npaths = ["saving.py"]')
    chat = ScriptedChat(server, system=100)

    def get_saved_length():
        """Return the length of the longest checkpoint on disk."""
        paths = (tmp_path / "store").rglob("*.state")
        return max(
            (file_format.read_header(path.parent, path.name).end for path in paths), default=0
        )

    chat.add_user_message()
    for _ in range(3):
        chat.call_tool(150)
    chat.request_reply()
    wait_until(lambda: has_idle_prefill_finished(server))  # the template rewrites the tool loop
    assert assert_matches_cold(server, cold_server, chat.add_user_message()).prefilled_tokens <= 40

    for stop_signal in (signal.SIGTERM, signal.SIGINT):
        assert chat.ask_question(200).prompt_tokens > get_saved_length() + 150
        assert server.stop(stop_signal) in (0, -stop_signal, 128 + stop_signal)
        server.start()
        assert (
            assert_matches_cold(server, cold_server, chat.add_user_message()).prefilled_tokens <= 64
        )

    (tmp_path / "hold").unlink()
    length = chat.ask_question(200).prompt_tokens
    wait_until(lambda: get_saved_length() >= length)
    server.restart(signal.SIGKILL)
    assert assert_matches_cold(server, cold_server, chat.add_user_message()).prefilled_tokens <= 64
    assert "Traceback" not in server.log


def test_a_seeded_request_with_penalties_matches_its_cold_reply(server):
    extra = {"seed": 7, "temperature": 0.7, "tools": None, **PENALTIES}
    messages = ScriptedChat(server, seed=20).add_user_message(200)
    reference = server.complete_chat(messages, **extra)
    assert reference.cached_tokens == 0
    messages += [{"role": "assistant", "content": "Noted."}, {"role": "user", "content": "Go on."}]
    assert server.complete_chat(messages, **extra).prefilled_tokens <= 64
    warm = server.complete_chat(messages[:2], **extra)
    assert warm.prefilled_tokens <= 64
    assert warm.text == reference.text
    assert warm.measure_drift(reference) < 1e-3


def test_concurrent_prompts_of_unequal_length_match_a_cold_run(server, cold_server):
    chats = [ScriptedChat(server, system=90 + 70 * number, seed=30 + number) for number in range(5)]
    for limit in (None, 64):
        prompts = [
            chat.add_user_message(12 * (1 + number % 2)) for number, chat in enumerate(chats)
        ]
        with ThreadPoolExecutor(5) as pool:
            replies = list(pool.map(server.complete_chat, prompts))
        for chat, reply in zip(chats, replies, strict=True):
            assert reply.measure_drift(cold_server.complete_chat(chat.messages)) < 1e-3
            assert limit is None or reply.prefilled_tokens <= limit
            chat.messages.append({"role": "assistant", "content": "Noted."})


def test_a_disconnect_during_decoding_keeps_the_prompt_cached(server, cold_server):
    for number, kept_part in enumerate(["all", "part", "none"]):
        chat = ScriptedChat(server, system=100, seed=40 + number)
        with slow_down_replies(server.directory):
            partial = server.stream_chat(chat.add_user_message(200), disconnect_after=16).message()
            if kept_part == "part":
                partial["content"] = partial["content"][:5]
            chat.messages += [] if kept_part == "none" else [partial]
            assert (
                assert_matches_cold(server, cold_server, chat.add_user_message()).prefilled_tokens
                <= 64
            )


def test_agents_with_similar_system_prompts_keep_their_own_checkpoints(server):
    chats = [ScriptedChat(server, seed=50), ScriptedChat(server, seed=50)]
    chats[1].messages[0]["content"] += "\nYou review the code."
    for chat in chats:
        chat.ask_question(400)
    assert [chat.ask_question().prefilled_tokens <= 64 for chat in chats * 2] == [True] * 4


def test_the_openai_client_gets_correct_token_counts(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    chat = ScriptedChat(server, seed=60)

    def request_usage():
        options = {"model": server.model_name, "max_tokens": 4, "temperature": 0}
        return client.chat.completions.create(messages=chat.messages, **options).usage

    chat.add_user_message()
    first, second = request_usage(), request_usage()
    assert first.prompt_tokens == second.prompt_tokens
    assert 1 <= second.prompt_tokens - second.prompt_tokens_details.cached_tokens <= 8
