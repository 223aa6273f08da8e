"""Rapid-MLX's vision lane, on a small mixture of experts with a vision tower."""

import copy
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.helpers import MAX_DRIFT, ScriptedChat, assert_matches_cold, set_flag, wait_until
from tests.support.model_factory import build_model
from tests.support.servers import Server, ServerError
from tests.support.vision import SERVE_COMMAND, VisionServer, add_image_message, create_screenshot

pytestmark = pytest.mark.rapid_mlx
CHUNK_TOKENS = 192
BUDGET_FLAG = "--vision-prefill-token-budget"
FLAGS = ("--prefill-step-size", str(CHUNK_TOKENS), BUDGET_FLAG, "1000")


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("vision"), vision=True, experts=True)


@pytest.fixture(scope="module")
def cold_text(vision_model):
    """The text reference. The stock vision lane starts each text chunk at position 0."""
    with Server([*SERVE_COMMAND, "--text-only", "--disable-prefix-cache"], vision_model) as server:
        yield server


@pytest.fixture(scope="module")
def cold_images(vision_model):
    """The image reference. The stock lane prefills such a prompt correctly, in one pass."""
    with Server([*SERVE_COMMAND, *FLAGS, "--disable-prefix-cache"], vision_model) as server:
        yield server


@pytest.fixture(scope="module")
def vision_server(vision_model, tmp_path_factory):
    with VisionServer(vision_model, tmp_path_factory.mktemp("lane"), *FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def dual_lane_server(vision_model, tmp_path_factory):
    """The vision lane, and the text scheduler that shares its weights."""
    directory = tmp_path_factory.mktemp("both")
    (directory / "shared").touch()
    with VisionServer(
        vision_model, directory, "--prefill-step-size", str(CHUNK_TOKENS), BUDGET_FLAG, "8192"
    ) as server:
        assert "will use native caches" in server.log
        yield server


def reply_and_wait_for_idle_prefill(chat):
    log_offset = len(chat.server.log)
    chat.request_reply()
    pattern = re.compile(r"uid=(\d+) HIT .*after uid=\1 prefilled ahead", re.DOTALL)
    wait_until(lambda: pattern.search(chat.server.log, log_offset), 20)


def assert_concurrent_replies_match_cold(server, cold, prompts):
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(server.complete_chat, prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.measure_drift(cold.complete_chat(prompt)) < MAX_DRIFT
    return replies


@pytest.mark.long
def test_text_is_restored_correctly(vision_server, cold_text):
    chat = ScriptedChat(vision_server, system=100, seed=1)
    assert (
        assert_matches_cold(vision_server, cold_text, chat.add_user_message()).prefilled_tokens
        > CHUNK_TOKENS
    )
    chat.call_tool()
    assert assert_matches_cold(vision_server, cold_text, chat.messages).prefilled_tokens <= 64
    reply_and_wait_for_idle_prefill(chat)
    assert (
        assert_matches_cold(vision_server, cold_text, chat.add_user_message()).prefilled_tokens
        <= 40
    )


@pytest.mark.long
def test_image_is_encoded_once_and_keyed_by_its_content(vision_server, cold_images):
    chat, before = (
        ScriptedChat(vision_server, system=100, seed=2),
        vision_server.read_counter("encoded"),
    )
    first = assert_matches_cold(
        vision_server, cold_images, add_image_message(chat, create_screenshot(1))
    )
    reply_and_wait_for_idle_prefill(chat)
    assert (
        assert_matches_cold(vision_server, cold_images, chat.add_user_message()).prefilled_tokens
        <= 40
    )
    chat.request_reply()
    tall = create_screenshot(2, 96, 320)
    wide = create_screenshot(3, 480, 448)  # a chunk ends inside this image
    assert (
        assert_matches_cold(
            vision_server, cold_images, add_image_message(chat, tall, wide)
        ).cached_tokens
        > first.prompt_tokens
    )
    assert vision_server.read_counter("encoded") - before == 3

    chat.request_reply()
    vision_server.restart()
    assert (
        assert_matches_cold(vision_server, cold_images, chat.add_user_message()).prefilled_tokens
        <= 64
    )
    assert vision_server.read_counter("encoded") - before == 3

    other = copy.deepcopy(chat.messages[:2])
    other[1]["content"][1] = create_screenshot(4)
    reply = assert_matches_cold(vision_server, cold_images, other)
    assert reply.prompt_tokens == first.prompt_tokens
    assert reply.prefilled_tokens > 7 * 3  # the image's tokens
    assert reply.measure_drift(first) > 20 * MAX_DRIFT


def test_invalid_images_are_rejected_as_by_the_host(vision_server):
    broken = {
        "type": "image_url",
        "image_url": {"url": create_screenshot(7)["image_url"]["url"][:202]},
    }
    for system, image in (0, broken), (0, create_screenshot(8, 2, 2)), (1000, create_screenshot(9)):
        with pytest.raises(ServerError) as rejection:
            vision_server.complete_chat(
                add_image_message(ScriptedChat(vision_server, system), image)
            )
        assert rejection.value.status == 400
    assert "A request was left to" not in vision_server.log
    assert "This model is left to" not in vision_server.log


def test_disconnect_stops_a_prefill_and_retains_its_progress(vision_server, cold_text):
    prompt, before = (
        ScriptedChat(vision_server, system=20, seed=4).add_user_message(4 * CHUNK_TOKENS),
        vision_server.read_counter("read"),
    )
    with (
        set_flag(vision_server.directory, "slow"),
        closing(vision_server.send_request(vision_server.build_body(prompt))),
    ):
        wait_until(lambda: vision_server.read_counter("read") - before > 2 * CHUNK_TOKENS)
    reply = assert_matches_cold(vision_server, cold_text, prompt)
    assert reply.cached_tokens >= CHUNK_TOKENS
    assert vision_server.read_counter("read") - before < reply.prompt_tokens + CHUNK_TOKENS


def test_a_stop_string_ends_the_decoding(vision_server):
    prompt = ScriptedChat(vision_server, system=20, seed=5).add_user_message()
    vision_server.stream_chat(prompt, stop=[" which"])
    before = vision_server.read_counter("read")
    reply = vision_server.stream_chat(prompt, max_tokens=1)
    assert vision_server.read_counter("read") - before == reply.prefilled_tokens + 1


def test_failed_step_saves_no_invalid_state(vision_server, cold_text):
    chat = ScriptedChat(vision_server, system=100, seed=6)
    chat.ask_question()
    with set_flag(vision_server.directory, "fail"), pytest.raises(ServerError):
        vision_server.complete_chat(chat.add_user_message(100))
    assert_matches_cold(vision_server, cold_text, chat.messages)


@pytest.mark.parametrize(
    "name", ["vision_server", pytest.param("dual_lane_server", marks=pytest.mark.long)]
)
def test_concurrent_requests_prefill_their_common_prefix_once(name, request, cold_text):
    server = request.getfixturevalue(name)
    chat = ScriptedChat(server, system=20, seed=7)
    task = chat.generate_text(400)
    questions = [
        {"role": "user", "content": f"{task}\n{n} {chat.generate_text(10 * n)}"} for n in (1, 2, 3)
    ]
    with set_flag(server.directory, "dense"), set_flag(server.directory, "slow"):
        replies = assert_concurrent_replies_match_cold(
            server, cold_text, [[*chat.messages, question] for question in questions]
        )
    assert sum(reply.prefilled_tokens for reply in replies) < replies[0].prompt_tokens + 3 * 64


@pytest.mark.long
def test_both_schedulers_share_their_checkpoints(dual_lane_server, cold_text, cold_images):
    chat = ScriptedChat(dual_lane_server, system=200, seed=8)
    chat.ask_question()
    with set_flag(dual_lane_server.directory, "dense"):
        assert (
            assert_matches_cold(
                dual_lane_server, cold_text, chat.add_user_message()
            ).prefilled_tokens
            <= 64
        )
        chat.request_reply()
    text = copy.deepcopy(chat.add_user_message())
    assert assert_matches_cold(dual_lane_server, cold_text, text).prefilled_tokens <= 64
    chat.request_reply()
    assert (
        assert_matches_cold(
            dual_lane_server, cold_images, add_image_message(chat, create_screenshot(10))
        ).prefilled_tokens
        <= 100
    )

    others = [
        ScriptedChat(dual_lane_server, system=size, seed=size).add_user_message()
        for size in (60, 300)
    ]
    with ThreadPoolExecutor(1) as pool:
        image_reply = pool.submit(
            assert_matches_cold, dual_lane_server, cold_images, chat.add_user_message()
        )
        assert_concurrent_replies_match_cold(dual_lane_server, cold_text, [text, *others])
        image_reply.result()

    dual_lane_server.stop(signal.SIGTERM)
    dual_lane_server.start()
    for prompt in text, *others:
        assert assert_matches_cold(dual_lane_server, cold_text, prompt).prefilled_tokens <= 16
    assert "Traceback" not in dual_lane_server.log
