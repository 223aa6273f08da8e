"""Rapid-MLX's speculative decoding works on prompts that are restored from the store."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from qmlx_plugins.check import script
from tests.support import model_factory, mtp
from tests.support.helpers import MAX_DRIFT, ScriptedChat, assert_matches_cold, wait_until
from tests.support.rapid_server import create_probed_server

pytestmark = pytest.mark.rapid_mlx
# The host drops a request when its client disconnects, which fails an MTP step in progress.
DISCONNECT_RACE_ERROR = (
    "RuntimeError: [MTP-vendored] request sampling contract changed after MTP emitted"
)
FULL_REPLY_TOKENS = 40  # more than the scripted reply has


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    """A single request takes the single-request path. Cold ones without tools form a cohort."""
    mtp_model = mtp.add_head(model, tmp_path_factory.mktemp("drafting"))
    config = {"method": "mtp", "model": str(mtp_model / "mtp"), "num_speculative_tokens": 2}
    config |= {"continuous_batching": True, "disable_auto_k": True}
    flags = "--speculative-config", json.dumps(config), "--force-spec-decode"
    server = create_probed_server(mtp_model, tmp_path_factory.mktemp("mtp"), *flags)
    with server, server.override_settings(cap=1 << 40):  # a cohort needs free memory
        yield server
        assert server.log.count("Traceback") == server.log.count(DISCONNECT_RACE_ERROR)
        assert "not keeping a checkpoint" not in server.log


def get_draft_counts(server):
    """Return the numbers of attempted and accepted drafts."""
    text = server.get_text("/metrics")
    pattern = r"^rapid_mlx_spec_decode_{}_total\S* (\S+)$"
    return [
        sum(map(float, re.findall(pattern.format(name), text, re.M)))
        for name in ("attempts", "accepts")
    ]


@pytest.mark.parametrize(
    ("ending", "seed"), [("end", 11), ("stop", 12), ("length", 13), ("disconnect", 14)]
)
def test_single_request_drafts_and_saves_correct_checkpoints(server, cold_server, ending, seed):
    """The head is random. With each `seed`, some drafts are accepted and some are rejected."""
    chat, before = ScriptedChat(server, system=100, seed=seed), get_draft_counts(server)
    extra = {
        "stop": {"final": True},
        "length": {"max_tokens": 9},
        "disconnect": {"disconnect_after": 3},
    }
    reply = server.stream_chat(chat.add_user_message(), **extra.get(ending, {}))
    prompt_tokens = server.get_last_turn()["prompt_tokens"]
    chat.messages.append({"role": "assistant", "content": reply.content})
    warm = assert_matches_cold(
        server, cold_server, chat.add_user_message(), max_tokens=FULL_REPLY_TOKENS
    )
    assert warm.cached_tokens >= prompt_tokens - 8
    assert server.get_last_turn()["tier"] == "memory"
    attempted, accepted = (
        current - previous
        for current, previous in zip(get_draft_counts(server), before, strict=True)
    )
    assert 0 < accepted < attempted


def test_request_that_yields_to_another_is_restored_correctly(server, cold_server):
    first, second = (
        ScriptedChat(server, system=100, seed=seed).add_user_message() for seed in (1, 2)
    )
    with server.pause_during_reply(server.build_body(first)) as first_connection:
        second_connection = server.send_request(server.build_body(second))
        wait_until(lambda: server.get_json("/v1/status")["num_waiting"])
    with closing(first_connection), closing(second_connection):
        assert first_connection.getresponse().read() and second_connection.getresponse().read()
    assert "yielded the singleton verifier" in server.log
    server.get_last_turn()
    assert len({turn["reply_tokens"] for turn in server.read_turns()[-2:]}) == 1
    for messages in (first, second):
        assert assert_matches_cold(server, cold_server, messages).prefilled_tokens <= 8


def send_together(server, chats, **settings):
    """Return the replies to cold requests that enter the generator in the same step."""
    with ThreadPoolExecutor() as pool, server.override_settings(gather=len(chats), **settings):
        futures = [
            pool.submit(server.stream_chat, chat.add_user_message(), tools=None, max_tokens=6)
            for chat in chats
        ]
        return [future.result() for future in futures]


def test_long_prefill_stays_out_of_a_cohort(server, cold_server):
    """A cohort is prefilled without interruption, so its short members would wait."""
    chats = [ScriptedChat(server, system=size, seed=size, tools=None) for size in (700, 20, 30)]
    log_length = len(server.log)
    replies = send_together(server, chats, slice_tokens=256)
    assert re.findall(r"continuous_planned lanes=(\d)", server.log[log_length:]) == ["2"]
    assert server.get_last_turn() and server.read_turns()[-1]["prompt_tokens"] > 256
    for chat, reply in zip(chats, replies, strict=True):
        assert reply.text == cold_server.stream_chat(chat.messages, tools=None, max_tokens=6).text


def test_cohort_saves_correct_checkpoints(server, cold_server):
    chats = [ScriptedChat(server, system=size, seed=size, tools=None) for size in (150, 190)]
    log_length = len(server.log)
    replies = send_together(server, chats, slice_tokens=1024)
    assert "admitted continuous cohort" in server.log[log_length:]
    server.get_last_turn()
    assert [turn["reply_tokens"] for turn in server.read_turns()[-2:]] == [6, 6]
    for chat, reply in zip(chats, replies, strict=True):
        assert reply.text == cold_server.stream_chat(chat.messages, tools=None, max_tokens=6).text
        assert (
            assert_matches_cold(server, cold_server, chat.messages, tools=None).prefilled_tokens
            <= 8
        )
        chat.messages[-1]["content"] = chat.generate_text(24)
        assert (
            assert_matches_cold(server, cold_server, chat.messages, tools=None).prefilled_tokens
            <= 40
        )
        assert server.get_last_turn()["tier"] != "host"


@pytest.mark.long
def test_suffix_decoding_drafts_and_saves_correct_checkpoints(tmp_path):
    """It drafts from the prompt, which holds the scripted reply once that has been given."""
    model = model_factory.build_family_model("llama", tmp_path / "model")
    flags = "--speculative-config", '{"method": "suffix"}', "--force-spec-decode"
    options = {"tools": None, "max_tokens": 1}  # the host cannot give a draft's log-probabilities
    with create_probed_server(model, tmp_path, *flags) as server:
        chat, turns = ScriptedChat(server, system=60, tools=None), []
        chat.messages[0]["content"] += f"\n{script.REASONING}\n{script.ANSWER}"
        for length in (FULL_REPLY_TOKENS, 4, 5, 6):
            chat.ask_question(max_tokens=length)
            turns.append(
                (list(chat.add_user_message()), server.complete_chat(chat.messages, **options))
            )
            assert turns[-1][1].prefilled_tokens <= 64
            assert server.get_last_turn()["tier"] == "memory"
            chat.messages.append({"role": "assistant", "content": "index"})
        assert re.search(r"suffix\w*accepted\S* [1-9]", server.get_text("/metrics"))
        for messages, warm in turns:
            server.post_json({}, "/v1/cache/clear")
            cold = server.complete_chat(messages, **options)
            assert (cold.cached_tokens, cold.text) == (0, warm.text)
            assert warm.measure_drift(cold) < MAX_DRIFT
        assert "not keeping a checkpoint" not in server.log
