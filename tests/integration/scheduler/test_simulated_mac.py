"""A server on a simulated 96 GB Mac: its memory limit, and failed GPU commands."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import VISION
from tests.support import model_factory
from tests.support.helpers import (
    ScriptedChat,
    assert_matches_cold,
    has_idle_prefill_finished,
    wait_until,
)
from tests.support.servers import Host, ServerError
from tests.support.simulated_mac import (
    OUT_OF_MEMORY,
    create_122b_environment,
    create_mac_environment,
)

pytestmark = pytest.mark.every_lane
TOOL_CALL = {  # The template drops its reasoning at the next question, which shifts the result.
    "role": "assistant",
    "content": "",
    "reasoning_content": "Read the file first.",
    "tool_calls": [
        {"id": "1", "type": "function", "function": {"name": "read_file", "arguments": "{}"}}
    ],
}


def test_conversations_that_nearly_fill_the_memory(start_server, tmp_path):
    """2 GB are left beside the weights. tests/long has the same at 131,072 tokens."""
    heavy_model = model_factory.build_model(tmp_path / "heavy", shape="heavy", vision=VISION)
    sizes = {"working_set_bytes": 20e9, "weight_bytes": 17.7e9}
    environment = create_122b_environment(tmp_path / "passes", **sizes)
    server = start_server(model=heavy_model, env=environment)
    chat = ScriptedChat(server, system=2_000, max_tokens=4)
    assert chat.ask_question(30_000).prefilled_tokens > 32_000
    assert chat.ask_question().prefilled_tokens <= 128

    with pytest.raises(ServerError) as rejection:
        server.stream_chat(
            [*chat.messages, {"role": "user", "content": chat.generate_text(60_000)}]
        )
    assert rejection.value.status == 400
    limit = int(re.search(r"maximum context length is (\d+) tokens", str(rejection.value))[1])
    assert 40_000 < limit < 90_000

    chat.add_user_message()
    chat.messages += [
        TOOL_CALL,
        {"role": "tool", "tool_call_id": "1", "content": chat.generate_text(9_000)},
    ]
    chat.request_reply()
    wait_until(lambda: has_idle_prefill_finished(server))
    assert chat.ask_question().prefilled_tokens <= 128

    other = ScriptedChat(server, system=2_000, seed=1, max_tokens=4)
    with ThreadPoolExecutor(1) as pool:
        long_reply = pool.submit(other.ask_question, limit - 4_000)
        wait_until(
            lambda: any(row["read_tokens"] > 20_000 for row in server.get_status()["active"])
        )
        assert chat.ask_question().prefilled_tokens <= 128
        assert long_reply.result().prompt_tokens > limit - 4_000
    assert other.ask_question().prefilled_tokens <= 128
    assert OUT_OF_MEMORY not in server.log


@pytest.mark.logged_error("prefilling ahead")
@pytest.mark.long("text")
def test_no_answer_uses_the_kv_of_a_failed_chunk(start_server, cold_server, host, tmp_path):
    """Each failure zeroes the whole buffer, as one in a chunk that reallocates it does."""
    error_file = tmp_path / "fault"
    server = start_server(env=create_mac_environment(error_file=error_file))
    prompts = []

    def start_conversation():
        chat = ScriptedChat(server, system=100, seed=len(prompts))
        chat.ask_question()
        wait_until(lambda: has_idle_prefill_finished(server))
        return chat

    for options in [{}, {"seed": 1}] if host is Host.MLX_LM else [{}]:
        chat = start_conversation()
        error_file.write_text("reallocation")
        with pytest.raises(ServerError):
            server.complete_chat(chat.add_user_message(400), **options)
        assert_matches_cold(server, cold_server, chat.messages)
        prompts.append(chat.messages)

    chat = start_conversation()
    chat.add_user_message()
    chat.call_tool(400)
    chat.request_reply()
    error_file.write_text("")
    wait_until(lambda: "failed while prefilling ahead" in server.log)
    assert_matches_cold(server, cold_server, chat.add_user_message())
    prompts.append(chat.messages)

    server.restart(signal.SIGTERM)
    for prompt in prompts:
        assert assert_matches_cold(server, cold_server, prompt).cached_tokens > 100
