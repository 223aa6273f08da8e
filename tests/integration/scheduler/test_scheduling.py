"""A warm turn beside another request's long prefill."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from tests.conftest import HOST, VISION
from tests.support import guided
from tests.support.helpers import MAX_DRIFT, ScriptedChat, assert_matches_cold, set_flag, wait_until
from tests.support.servers import Host, Server, ServerError, build_patched_command
from tests.support.vision import create_screenshot

pytestmark = pytest.mark.every_lane
SLICE_TOKENS = 128
LONG_TOKENS = 8 * SLICE_TOKENS
CONFIG = '[hooks]\npaths = ["probe.py"]\ndisabled = ["prefill_ahead"]\n[store]\ndir = "store"\n'
PROBE = f"""
import pathlib, time
import mlx.nn
from qmlx_plugins.engine.scheduler import queue, scheduler

DIRECTORY = pathlib.Path(__file__).parent
scheduler.Scheduler.slice_tokens, queue.MAX_WAIT_SECONDS = {SLICE_TOKENS}, 600

def embed(self, ids, original=mlx.nn.Embedding.__call__):
    with (DIRECTORY / "passes").open("a") as log:
        print(ids.size, file=log)
    if ids.size == {SLICE_TOKENS} and (DIRECTORY / "slow").exists():
        time.sleep(0.3)
    if ids.size == 1 and (DIRECTORY / "slow_decoding").exists():
        time.sleep(0.1)
    if ids.size == 1 and (DIRECTORY / "fail").exists():
        (DIRECTORY / "fail").unlink()
        raise RuntimeError("a simulated error")
    return original(self, ids)

mlx.nn.Embedding.__call__ = embed
"""


def create_server(command, model, directory):
    (directory / "probe.py").write_text(PROBE + (guided.CPU_MASK if HOST is Host.RAPID_MLX else ""))
    (directory / "qmlx.toml").write_text(CONFIG)
    return Server(build_patched_command(command, directory / "qmlx.toml"), model, home=directory)


@pytest.fixture(scope="module")
def server(host_command, model, tmp_path_factory):
    with create_server(host_command, model, tmp_path_factory.mktemp("scheduling")) as server:
        yield server


def read_passes(server):
    return [int(line) for line in (server.home / "passes").read_text().split()]


def create_conversations(server, seed):
    """Return a warm conversation with its next question, and a cold prompt."""
    warm = ScriptedChat(server, system=200, seed=seed)
    warm.ask_question()
    (server.home / "passes").write_text("")
    cold = ScriptedChat(server, system=40, seed=seed + 100)
    return warm.add_user_message(), cold.add_user_message(LONG_TOKENS)


def wait_for_first_slice(server):
    wait_until(lambda: SLICE_TOKENS in read_passes(server))


def assert_decoded_without_slices(passes):
    decode_indices = [index for index, token_count in enumerate(passes) if token_count == 1]
    assert SLICE_TOKENS not in passes[decode_indices[0] : decode_indices[-1]]


def clear_cache(server):
    wait_until(lambda: not server.get_status()["running"])
    server.post_json({}, "/v1/cache/clear")


def assert_warm_turn_preempts(server, cold_server):
    warm_prompt, long_prompt = create_conversations(server, 1)
    with ThreadPoolExecutor(2) as pool:
        with set_flag(server.home, "slow"), set_flag(server.home, "slow_decoding"):
            long_future = pool.submit(server.complete_chat, long_prompt)
            wait_for_first_slice(server)
            warm_future = pool.submit(server.complete_chat, warm_prompt, max_tokens=12)
            wait_until(lambda: "waiting for turn" in str(server.get_status()["active"]))
            warm_reply, passes = warm_future.result(), read_passes(server)
            assert not long_future.done()
        long_reply = long_future.result()
    assert_decoded_without_slices(passes)
    assert warm_reply.prefilled_tokens <= SLICE_TOKENS
    assert (
        warm_reply.measure_drift(cold_server.complete_chat(warm_prompt, max_tokens=12)) < MAX_DRIFT
    )
    assert long_reply.measure_drift(cold_server.complete_chat(long_prompt)) < MAX_DRIFT
    repeated_tokens = (
        sum(read_passes(server)) - long_reply.prefilled_tokens - warm_reply.prefilled_tokens
    )
    assert repeated_tokens <= 12 + 6 + 2  # only the replies


def test_a_warm_turn_preempts_a_long_prefill(server, cold_server):
    assert_warm_turn_preempts(server, cold_server)


@pytest.mark.rapid_mlx
@pytest.mark.skipif(VISION, reason="the flag applies to the text lane")
@pytest.mark.long
def test_preemption_with_the_hosts_shortest_tail_policy(host_command, model, cold_server, tmp_path):
    command = [*host_command, "--scheduling-policy", "shortest_validated_tail"]
    with create_server(command, model, tmp_path) as server:
        assert_warm_turn_preempts(server, cold_server)


@pytest.mark.mlx_lm
@pytest.mark.every_version
@pytest.mark.parametrize(("seed", "is_long_seeded"), [(6, True), (7, False)])
def test_a_request_outside_the_batch_loop_is_scheduled_too(
    server, cold_server, seed, is_long_seeded
):
    """The sampled tokens of the seeded request also stay the same."""
    warm_prompt, long_prompt = create_conversations(server, seed)
    sampling = {"seed": seed, "temperature": 3.0}
    long_options, warm_options = (sampling, {}) if is_long_seeded else ({}, sampling)
    with ThreadPoolExecutor(1) as pool:
        with set_flag(server.home, "slow"):
            long_future = pool.submit(server.complete_chat, long_prompt, **long_options)
            wait_for_first_slice(server)
            warm_reply = server.complete_chat(warm_prompt, **warm_options)
            assert not long_future.done()
        long_reply = long_future.result()
    for reply in (long_reply, warm_reply):
        expected = cold_server.request_logprobs(reply.body)
        assert reply.text == expected.text
        assert reply.measure_drift(expected) < MAX_DRIFT


@pytest.mark.rapid_mlx
@pytest.mark.skipif(VISION, reason="only the text lane has a separate loop for `json_schema`")
@pytest.mark.parametrize(("seed", "is_long_guided"), [(8, True), (9, False)])
def test_a_json_schema_request_is_scheduled_too(server, cold_server, seed, is_long_guided):
    short_prompt, long_prompt = create_conversations(server, seed)
    if not is_long_guided:
        short_prompt = ScriptedChat(server, system=20, seed=seed).add_user_message()

    def request_guided(prompt):
        return guided.request_json(server, prompt, server.home, stream=False)

    def request_plain(prompt):
        return server.complete_chat(prompt)

    senders = (request_guided, request_plain) if is_long_guided else (request_plain, request_guided)
    with ThreadPoolExecutor(1) as pool:
        with set_flag(server.home, "slow"):
            long_future = pool.submit(senders[0], long_prompt)
            wait_for_first_slice(server)
            short_result, passes = senders[1](short_prompt), read_passes(server)
            assert not long_future.done()
        results = {senders[0]: long_future.result(), senders[1]: short_result}
    assert_decoded_without_slices(passes)
    plain_reply, (guided_reply, logprobs) = results[request_plain], results[request_guided]
    assert plain_reply.measure_drift(cold_server.request_logprobs(plain_reply.body)) < MAX_DRIFT
    prefilled_tokens = sum(count for count in read_passes(server) if count > 1)
    assert prefilled_tokens <= plain_reply.prefilled_tokens + guided_reply.prefilled_tokens
    clear_cache(server)
    alone, expected = request_guided(guided_reply.body["messages"])
    assert (alone.cached_tokens, alone.text) == (0, guided_reply.text)
    assert np.abs(logprobs - expected).max() < MAX_DRIFT


def test_a_suspended_request_disconnects(server, cold_server):
    warm_prompt, long_prompt = create_conversations(server, 2)
    with (
        ThreadPoolExecutor(1) as pool,
        set_flag(server.home, "slow"),
        set_flag(server.home, "slow_decoding"),
    ):
        with closing(server.send_request(server.build_body(long_prompt))):
            wait_for_first_slice(server)
            warm_future = pool.submit(server.complete_chat, warm_prompt, max_tokens=12)
            wait_until(lambda: 1 in read_passes(server))
        assert (
            warm_future.result().measure_drift(
                cold_server.complete_chat(warm_prompt, max_tokens=12)
            )
            < MAX_DRIFT
        )
        wait_until(lambda: not server.get_status()["running"])
    assert (
        SLICE_TOKENS
        <= assert_matches_cold(server, cold_server, long_prompt).cached_tokens
        < LONG_TOKENS
    )


def test_the_preempting_turn_disconnects(server, cold_server):
    warm_prompt, long_prompt = create_conversations(server, 3)
    with ThreadPoolExecutor(1) as pool:
        with set_flag(server.home, "slow"), set_flag(server.home, "slow_decoding"):
            long_future = pool.submit(server.complete_chat, long_prompt)
            wait_for_first_slice(server)
            server.stream_chat(warm_prompt, disconnect_after=1)
        assert (
            long_future.result().measure_drift(cold_server.complete_chat(long_prompt)) < MAX_DRIFT
        )
    assert_matches_cold(server, cold_server, warm_prompt)


def test_an_error_in_the_preempting_turn_keeps_the_others_progress(server, cold_server):
    warm_prompt, long_prompt = create_conversations(server, 4)
    with ThreadPoolExecutor(1) as pool:
        with set_flag(server.home, "slow"), set_flag(server.home, "fail"):
            long_future = pool.submit(server.complete_chat, long_prompt)
            wait_for_first_slice(server)
            with pytest.raises(ServerError):
                server.complete_chat(warm_prompt)
        long_future.exception()  # a batching host fails all of its running requests
    assert assert_matches_cold(server, cold_server, long_prompt).cached_tokens >= SLICE_TOKENS
    assert_matches_cold(server, cold_server, warm_prompt)


@pytest.mark.skipif(not VISION, reason="only the vision lane interleaves prompts with images")
def test_a_suspended_prompt_with_an_image_gives_the_same_answer(server):
    warm_prompt, long_prompt = create_conversations(server, 5)
    long_prompt[-1]["content"] = [
        create_screenshot(5),
        {"type": "text", "text": long_prompt[-1]["content"]},
    ]
    with ThreadPoolExecutor(1) as pool:
        with set_flag(server.home, "slow"):
            long_future = pool.submit(server.complete_chat, long_prompt)
            wait_for_first_slice(server)
            warm_reply = server.complete_chat(warm_prompt)
            assert not long_future.done()
        long_reply = long_future.result()
    for prompt, reply in ((long_prompt, long_reply), (warm_prompt, warm_reply)):
        clear_cache(server)
        alone = server.complete_chat(prompt)
        assert not alone.cached_tokens
        assert reply.measure_drift(alone) < MAX_DRIFT
