"""A second loaded model uses the store too, in either lane."""

from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

from tests.support import model_factory
from tests.support.helpers import MAX_DRIFT, ScriptedChat, assert_matches_cold, wait_until
from tests.support.servers import Server, build_patched_command
from tests.support.vision import SERVE_COMMAND

pytestmark = pytest.mark.rapid_mlx


def test_concurrently_loaded_models_have_separate_warm_caches(
    model, cold_server, tmp_path, config_file
):
    model_paths = {
        "copy": model_factory.build_quick_model(tmp_path / "copy"),
        "other": model_factory.build_quick_model(tmp_path / "other", seed=1, vision=True),
    }
    config_file.write_text('[store]\ndir = "store"\n')
    with Server(
        build_patched_command(SERVE_COMMAND, config_file), model, home=tmp_path / "home"
    ) as server:

        def load_model(name):
            server.post_json(
                {"model": name, "model_path": str(model_paths[name])}, "/v1/models/load"
            )

        load_model("copy")
        load_model("other")
        chats = [
            ScriptedChat(server, 100, seed, model=name)
            for seed, name in enumerate([server.model_name, *model_paths])
        ]
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(ScriptedChat.ask_question, chats))
        for chat in chats[:2]:
            warm = server.complete_chat(chat.add_user_message(), **chat.extra)
            assert warm.prefilled_tokens <= 64
            assert warm.measure_drift(cold_server.complete_chat(chat.messages)) < MAX_DRIFT
        before = server.complete_chat(chats[2].add_user_message(), model="other")
        assert before.prefilled_tokens <= 64

        connection = HTTPConnection("127.0.0.1", server.port)
        connection.request("DELETE", "/v1/models/other")
        assert connection.getresponse().status == 204
        load_model("other")
        after = server.complete_chat(chats[2].messages, model="other")
        assert after.prefilled_tokens <= 16
        assert after.measure_drift(before) < MAX_DRIFT
        assert server.log.count("tier=host") == 0
        assert_matches_cold(server, cold_server, chats[0].messages)


def test_two_models_share_the_memory_limit(model, tmp_path, config_file):
    other_model = model_factory.build_quick_model(tmp_path / "other", seed=1)
    config_file.write_text('[store]\ndir = "store"\nmemory_limit = "2MB"\n')
    with Server(
        build_patched_command(SERVE_COMMAND, config_file), model, home=tmp_path / "home"
    ) as server:
        server.post_json({"model": "other", "model_path": str(other_model)}, "/v1/models/load")
        for seed, name in enumerate([server.model_name, "other"] * 3):
            ScriptedChat(server, 500, seed, model=name).ask_question()
        wait_until(lambda: server.get_status()["memory"]["limit"] == 2_000_000)
        wait_until(lambda: 0 < server.get_status()["memory"]["bytes"] <= 2_000_000)
