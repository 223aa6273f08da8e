"""Conversations of full length on the simulated 96 GB Mac."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import VISION
from tests.support import model_factory
from tests.support.helpers import ScriptedChat, wait_until
from tests.support.servers import ServerError
from tests.support.simulated_mac import OUT_OF_MEMORY, create_122b_environment

pytestmark = pytest.mark.every_lane


@pytest.fixture
def server(start_server, tmp_path):
    heavy_model = model_factory.build_model(tmp_path / "heavy", shape="heavy", vision=VISION)
    server = start_server(model=heavy_model, env=create_122b_environment(tmp_path / "passes"))
    yield server
    assert OUT_OF_MEMORY not in server.log


def test_a_conversation_of_131_072_tokens(server):
    chat = ScriptedChat(server, system=10_000, max_tokens=4)
    assert chat.ask_question(121_072).prefilled_tokens > 131_000
    assert chat.ask_question().prefilled_tokens <= 128


def test_two_conversations_of_100_000_tokens_interleave(server):
    first, second = (
        ScriptedChat(server, system=10_000, max_tokens=4, seed=seed) for seed in range(2)
    )
    first.ask_question(90_000)
    with ThreadPoolExecutor(1) as pool:
        cold_turn = pool.submit(second.ask_question, 90_000)
        for position in (20_000, 60_000):
            wait_until(
                lambda position=position: any(
                    row["read_tokens"] > position for row in server.get_status()["active"]
                )
            )
            assert first.ask_question().prefilled_tokens <= 128
            assert not cold_turn.done()
        assert cold_turn.result().prefilled_tokens > 99_000
    with ThreadPoolExecutor(2) as pool:
        assert all(
            reply.prefilled_tokens <= 128
            for reply in pool.map(ScriptedChat.ask_question, [first, second])
        )


def test_json_schema_prompt_that_exceeds_memory_is_rejected(host, start_server, tmp_path):
    if host != "rapid-mlx":
        pytest.skip("only Rapid-MLX supports json_schema")
    heavy_model = model_factory.build_model(tmp_path / "heavy", shape="heavy", vision=VISION)
    sizes = {"working_set_bytes": 20e9, "weight_bytes": 17.7e9}
    environment = create_122b_environment(tmp_path / "passes", **sizes)
    server = start_server(model=heavy_model, env=environment)
    messages = ScriptedChat(server, system=20).add_user_message(92_000)
    schema = {"name": "answer", "schema": {"type": "boolean"}, "strict": True}
    body = server.build_body(messages, tools=None, stream_options=None)
    body["response_format"] = {"type": "json_schema", "json_schema": schema}
    for stream in (False, True):
        with pytest.raises(ServerError, match="in this machine's") as rejection:
            server.post_json(body | {"stream": stream})
        assert rejection.value.status == 400
    assert OUT_OF_MEMORY not in server.log
