"""Requests that share a long cold prefix prefill it once."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.helpers import MAX_DRIFT, ScriptedChat, wait_until
from tests.support.recording_server import CHUNK_TOKENS

pytest_plugins = ["tests.support.recording_server"]
pytestmark = pytest.mark.mlx_lm
PREFIX_TOKENS = 10 * CHUNK_TOKENS


@pytest.fixture
def recorded(recording_server):
    return recording_server.reset_records()


def create_prompts(server, seed, count, role="system", prefix_tokens=PREFIX_TOKENS):
    """Return prompts with a common prefix: a system prompt, or most of one long question."""
    chat = ScriptedChat(server, seed=seed)
    prefix = chat.generate_text(prefix_tokens)
    if role == "user":
        return [
            [{"role": role, "content": f"{prefix}\n{chat.generate_text(3 * CHUNK_TOKENS)}"}]
            for _ in range(count)
        ]
    system = {"role": role, "content": prefix}
    return [[system, {"role": "user", "content": chat.generate_text(24)}] for _ in range(count)]


@pytest.mark.parametrize(
    ("seed", "role"), [pytest.param(1, "system", marks=pytest.mark.every_version), (2, "user")]
)
def test_a_shared_prefix_is_prefilled_once(recorded, cold_server, seed, role):
    server, prompts = recorded.server, create_prompts(recorded.server, seed, 3, role)
    options = {"tools": None, "max_tokens": 3, "presence_penalty": 1.0}
    # Stock mlx-lm 0.31 drops the penalty of the first request that has one.
    cold_server.complete_chat(prompts[0][-1:], **options)
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: server.complete_chat(prompt, **options), prompts))
    first, *others = sorted(reply.cached_tokens for reply in replies)
    assert first == 0
    assert min(others) >= PREFIX_TOKENS - CHUNK_TOKENS
    assert recorded.count_prefilled_tokens() <= sum(reply.prefilled_tokens for reply in replies)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.measure_drift(cold_server.complete_chat(prompt, **options)) < MAX_DRIFT


def test_a_waiting_request_continues_the_prefill_when_the_leader_disconnects(recorded, cold_server):
    # The leader prefills on until the disconnect, and must leave enough for the others to share.
    server, prefix_tokens = recorded.server, 2 * PREFIX_TOKENS
    leader_prompt, *prompts = create_prompts(server, 3, 3, prefix_tokens=prefix_tokens)
    with ThreadPoolExecutor(2) as pool:
        with recorded.begin_request(leader_prompt, 2 * CHUNK_TOKENS, tools=None):
            waiting = [pool.submit(server.complete_chat, prompt, tools=None) for prompt in prompts]
            wait_until(lambda: recorded.count_prefilled_tokens() >= 5 * CHUNK_TOKENS)
        replies = [future.result() for future in waiting]
    new_leader, last = sorted(replies, key=lambda reply: reply.cached_tokens)
    assert new_leader.cached_tokens >= 4 * CHUNK_TOKENS
    assert last.cached_tokens >= prefix_tokens - CHUNK_TOKENS
    assert recorded.count_prefilled_tokens() < prefix_tokens + 3 * CHUNK_TOKENS
    assert replies[0].measure_drift(cold_server.complete_chat(prompts[0], tools=None)) < MAX_DRIFT


def test_a_waiting_request_gets_keep_alives_and_can_disconnect(recorded):
    server, (leader_prompt, waiting_prompt) = recorded.server, create_prompts(recorded.server, 4, 2)
    with recorded.begin_request(leader_prompt, CHUNK_TOKENS, tools=None, max_tokens=1):
        request = server.send_request(server.build_body(waiting_prompt, tools=None))
        with closing(request) as connection, connection.getresponse() as response:
            assert response.readline().startswith(b": keepalive")
        wait_until(lambda: len(recorded.read_turns()) == 2)
    assert [turn[0] for turn in recorded.read_turns()] == ["interrupted", "finished"]
    assert recorded.count_prefilled_tokens() < PREFIX_TOKENS + CHUNK_TOKENS


def test_an_unrelated_request_does_not_wait(recorded):
    server = recorded.server
    (leader_prompt,) = create_prompts(server, 5, 1)
    other = ScriptedChat(server, system=24, seed=6).add_user_message()
    with recorded.begin_request(leader_prompt, CHUNK_TOKENS, tools=None):
        server.stream_chat(other, tools=None, max_tokens=1)
        assert [turn[0] for turn in recorded.read_turns()] in ([], ["finished"])
        assert recorded.count_prefilled_tokens() < PREFIX_TOKENS
    wait_until(lambda: len(recorded.read_turns()) == 2)
