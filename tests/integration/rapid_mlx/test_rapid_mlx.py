"""Behavior specific to Rapid-MLX: its other APIs, cache routes, modes and lifecycle."""

import json
import signal

import pytest

from qmlx_plugins.check import script
from tests.support import model_factory
from tests.support.commands import http_get, run_command
from tests.support.helpers import (
    MAX_DRIFT,
    ScriptedChat,
    assert_matches_cold,
    has_idle_prefill_finished,
    wait_until,
)
from tests.support.rapid_server import API_KEY, ProbedServer, create_probed_server
from tests.support.servers import RAPID_MLX, Server, ServerError

pytestmark = pytest.mark.rapid_mlx

PERIODIC = ["--kv-disk-checkpoint-interval", "256"]
FULL_MAC = {"cap": 75_000_000_000, "weights": 69_600_000_000}  # 70 GB of weights on 96 GB
FUNCTION = script.TOOLS[0]["function"]
ANTHROPIC_TOOLS = [{"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}]


@pytest.fixture(scope="module")
def qwen_model(tmp_path_factory):
    """On this template's exact text, the host keeps a tool loop's think blocks in the history."""
    template = model_factory.load_real_templates()["qwen3_5_think"]
    return model_factory.build_quick_model(
        tmp_path_factory.mktemp("models") / "Qwen3.5", template=template
    )


@pytest.fixture(scope="module")
def cold_server(qwen_model):
    with Server([*RAPID_MLX, "--disable-prefix-cache"], qwen_model) as server:
        yield server


@pytest.fixture(scope="module")
def server(qwen_model, tmp_path_factory):
    compression = ["--pflash", "auto", "--pflash-threshold", "600"]
    compression += ["--pflash-min-keep-tokens", "128", "--pflash-tail-tokens", "64"]
    compression += ["--pflash-sink-tokens", "32", "--pflash-block-size", "32"]
    with create_probed_server(
        qwen_model, tmp_path_factory.mktemp("rapid"), *PERIODIC, *compression
    ) as server:
        yield server
        assert server.log.count("Traceback") == server.log.count("Error in batch generation step")


@pytest.fixture(scope="module")
def diskless_server(qwen_model, tmp_path_factory):
    with create_probed_server(
        qwen_model, tmp_path_factory.mktemp("diskless"), "--disable-disk-caches"
    ) as server:
        yield server
        assert "Traceback" not in server.log
        assert not (server.directory / "store").exists()


@pytest.fixture(params=["server", "diskless_server"])
def any_server(request):
    return request.getfixturevalue(request.param)


def build_anthropic_body(server, system, messages, **extra):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    body = {
        "model": server.model_name,
        "max_tokens": 64,
        "temperature": 0,
        "tools": ANTHROPIC_TOOLS,
    }
    return body | thinking | {"system": system, "messages": messages} | extra


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_turn_records_the_reply_in_each_api(server, path, stream):
    messages = [{"role": "user", "content": "index"}]
    body = {
        "/v1/chat/completions": server.build_body(messages, stream_options=None),
        "/v1/messages": build_anthropic_body(server, "value", messages),
        "/v1/responses": {"model": server.model_name, "input": messages, "max_output_tokens": 64}
        | {"temperature": 0, "tools": [{"type": "function", **FUNCTION}], "enable_thinking": True},
    }[path]
    server.post_and_read(body | {"stream": stream}, path)
    turn = server.get_last_turn()
    assert turn["outcome"] == "finished"
    assert script.ANSWER in turn["reply_text"]
    assert script.REASONING in turn["reply_reasoning"]
    calls = [(call["name"], json.loads(call["arguments"])) for call in turn["calls"]]
    assert calls == [("read_file", {"path": "src/app.py"})]


def test_a_text_completion_is_a_turn(server):
    body = {
        "model": server.model_name,
        "prompt": ScriptedChat(server).generate_text(100),
        "max_tokens": 4,
    }
    server.post_json(body, "/v1/completions")
    text = server.post_json(body | {"temperature": 0}, "/v1/completions")["choices"][0]["text"]
    turn = server.get_last_turn()
    assert (turn["reply_text"], turn["cached_tokens"]) == (text, turn["prompt_tokens"] - 1)


def test_a_hook_edits_requests_in_both_apis(server, monkeypatch):
    messages = [{"role": "user", "content": "index"}]
    bodies = {
        "/v1/chat/completions": server.build_body(messages),
        "/v1/messages": build_anthropic_body(server, "", messages),
    }
    for path, body in bodies.items():
        turns = []
        for client in ("test", "halt"):
            monkeypatch.setattr(server, "client", client)
            server.post_and_read(body, path)
            turns.append(server.get_last_turn())
        assert turns[1]["prompt_tokens"] == turns[0]["prompt_tokens"] + 100
        assert turns[1]["reply_text"].strip() == "Sure the parser"


def test_anthropic_reply_is_prefilled_while_idle(server):
    chat = ScriptedChat(server, system=60, seed=1)
    system, messages = chat.messages.pop()["content"], chat.add_user_message()
    for is_final in (False, True):
        body = build_anthropic_body(
            server, system, messages, stop_sequences=[script.STOP] * is_final
        )
        content = server.post_json(body, "/v1/messages")["content"]
        result = {"type": "tool_result", "tool_use_id": content[-1].get("id"), "content": "index"}
        messages.append({"role": "assistant", "content": content})
        messages.append({"role": "user", "content": "value" if is_final else [result]})
    log_line = f"after uid={server.get_last_turn()['uid']} prefilled ahead"
    wait_until(lambda: log_line in server.log)
    usage = server.post_json(build_anthropic_body(server, system, messages), "/v1/messages")[
        "usage"
    ]
    turn = server.get_last_turn()
    assert turn["guessed"]
    assert turn["prompt_tokens"] - turn["cached_tokens"] == usage["input_tokens"] <= 16


def test_host_edits_to_the_qwen_template_are_restored_correctly(server, cold_server):
    chat = ScriptedChat(server, system=60)
    chat.add_user_message()
    chat.call_tool(200)
    chat.request_reply()
    wait_until(lambda: has_idle_prefill_finished(server))
    assert assert_matches_cold(server, cold_server, chat.add_user_message()).prefilled_tokens <= 40


def test_rejection_and_disconnect_each_end_their_turn(server):
    with pytest.raises(ServerError):
        server.stream_chat([{"role": "tool", "content": "no call asked for this"}])
    assert server.get_last_turn()["outcome"] == "error"

    body = server.build_body(
        ScriptedChat(server, system=24).add_user_message(), stream=False, stream_options=None
    )
    with server.pause_during_reply(body) as connection:
        connection.close()
        turn = server.get_last_turn()
    assert turn["outcome"] == "interrupted"
    assert script.REASONING in turn["reply_reasoning"]
    assert script.ANSWER in turn["reply_text"]


def test_host_cache_routes_report_export_import_and_clear_the_store(server):
    messages = ScriptedChat(server, system=60, seed=2).add_user_message()
    first = server.complete_chat(messages)
    before = server.get_json("/v1/status")["cache"]
    cached_tokens = server.complete_chat(messages).cached_tokens
    stats = server.get_json("/v1/status")["cache"]
    assert stats["hits"] == before["hits"] + 1
    assert stats["tokens_saved"] == before["tokens_saved"] + cached_tokens
    assert stats["entry_count"] and stats["current_memory_bytes"]

    assert server.post_json({"destination": "copy"}, "/v1/cache/export")["entries_exported"]
    server.post_json({}, "/v1/cache/clear")
    assert not list((server.directory / "store").rglob("*.state"))
    assert server.post_json({"source": "copy"}, "/v1/cache/import")["entries_loaded"]
    imported = server.complete_chat(messages)
    assert (imported.prefilled_tokens <= 8, server.get_last_turn()["tier"]) == (True, "host")
    assert imported.measure_drift(first) < MAX_DRIFT

    server.post_json({}, "/v1/cache/clear")
    assert server.complete_chat(messages).cached_tokens == 0


def test_the_hosts_prefill_route_warms_a_system_prompt(server):
    chat = ScriptedChat(server, system=200, seed=3, tools=None)
    body = {"kind": "prefix", "messages": chat.messages, "enable_thinking": True}
    warmed = server.post_json(
        body | {"allow_disk_cache": True, "persist": True}, "/v1/cache/prefill"
    )
    assert warmed["cache_saved"]
    for _ in range(2):
        del chat.messages[1:]
        assert chat.ask_question().cached_tokens >= warmed["prompt_tokens"] - 16


def test_memory_at_the_cap_moves_the_cache_to_disk(server):
    messages = ScriptedChat(server, system=60, seed=4).add_user_message()
    first = server.complete_chat(messages)
    with server.override_settings(cap=99):
        assert server.read_measurement("freed") > 0.9
        wait_until(lambda: not server.get_json("/v1/status")["cache"]["entry_count"])
    restored = server.complete_chat(messages)
    assert (restored.prefilled_tokens <= 8, server.get_last_turn()["tier"]) == (True, "disk")
    assert restored.measure_drift(first) < MAX_DRIFT


def test_a_nearly_full_mac_keeps_its_conversation_in_memory(any_server, cold_server):
    """The conversation is over four times the side request's length, and under PFlash's 600."""
    chat = ScriptedChat(any_server, system=320, seed=6, tools=None)
    with any_server.override_settings(**FULL_MAC):
        chat.ask_question()
        for has_side_request in (False, True, False):
            if has_side_request:
                ScriptedChat(any_server, system=12, seed=7, tools=None).ask_question()
            prompt_tokens = chat.ask_question().prompt_tokens
            assert any_server.get_last_turn()["tier"] == "memory"
        assert (
            assert_matches_cold(
                any_server, cold_server, chat.add_user_message(), tools=None
            ).cached_tokens
            >= prompt_tokens - 8
        )


def test_admission_check_does_not_evict_the_requests_cached_prefix(any_server, cold_server):
    """Memory suffices for the new tokens, but not for a second copy of the prompt's KV."""
    chat, other = (
        ScriptedChat(any_server, system=200, seed=8),
        ScriptedChat(any_server, system=60, seed=9, tools=None),
    )
    prompt_tokens = chat.ask_question().prompt_tokens
    with any_server.override_settings(**FULL_MAC):
        other.ask_question()
        active = any_server.read_measurement("active")
    with any_server.override_settings(
        cap=FULL_MAC["weights"] + int(active) + 250_000, weights=FULL_MAC["weights"]
    ):
        assert (
            assert_matches_cold(any_server, cold_server, chat.add_user_message()).cached_tokens
            >= prompt_tokens - 8
        )
    assert any_server.get_last_turn()["tier"] == "memory"


@pytest.mark.parametrize(
    ("error", "is_kv_retained"),
    [
        ("[metal::malloc] Resource limit exceeded.", True),
        ("[METAL] Command buffer execution failed: Insufficient Memory.", False),
    ],
)
def test_failed_step_discards_invalid_state_and_saves_the_rest(
    server, cold_server, error, is_kv_retained
):
    server.post_json({}, "/v1/cache/clear")
    other_chat, failed_chat = (
        ScriptedChat(server, system=60, seed=seed, tools=None) for seed in (10, 11)
    )
    server.complete_chat(other_chat.add_user_message(), tools=None)
    with server.override_settings(fail=error), pytest.raises(ServerError):
        server.complete_chat(failed_chat.add_user_message(), tools=None)
    problems = server.get_json("/qmlx/status")["problems"]
    assert any("Generation failed" in problem for problem in problems)
    assert list((server.directory / "store").rglob("*.state"))
    assert (
        assert_matches_cold(server, cold_server, other_chat.messages, tools=None).prefilled_tokens
        <= 8
    )
    assert (
        assert_matches_cold(server, cold_server, failed_chat.messages, tools=None).prefilled_tokens
        <= 8
    ) == is_kv_retained


def test_compressed_prompt_bypasses_the_store(server):
    chat = ScriptedChat(server, system=24, seed=5)
    chat.add_user_message(700)
    for _ in range(2):
        assert server.complete_chat(chat.messages, tools=None).cached_tokens == 0
        assert server.get_last_turn()["tier"] == "host"
    assert server.log.count("leaves prompts that PFlash compresses") == 1
    assert "--pflash off" in str(server.get_json("/qmlx/status")["problems"])


def test_the_periodic_writer_is_skipped(server):
    assert ScriptedChat(server, system=150).ask_question().prompt_tokens > 256
    assert not server.list_periodic_files()
    assert server.log.count("skips the host's periodic checkpoints") == 1


def test_plugin_routes_require_the_api_key(server):
    assert http_get(server, "/qmlx/status").status == 401
    assert http_get(server, "/qmlx/status", Authorization="Bearer wrong").status == 401
    assert http_get(server, "/qmlx/").status == 200
    status = run_command(server.home, "status", "--json", RAPID_MLX_API_KEY=API_KEY)
    assert json.loads(status.stdout)["host"]["name"] == "rapid-mlx"


@pytest.mark.long
def test_quantized_kv_bypasses_the_store_and_restore_off_keeps_the_periodic_writer(model, tmp_path):
    env = {"QMLX_PLUGINS_CONFIG": str(tmp_path / "qmlx.toml")}  # this alone activates the adapter
    argv = [*RAPID_MLX, *PERIODIC, "--kv-cache-dtype", "int8"]
    with ProbedServer(argv, model, tmp_path, "restore = false", env=env) as server:
        chat = ScriptedChat(server, system=60)
        chat.ask_question()
        assert chat.ask_question().cached_tokens == server.get_last_turn()["cached_tokens"] > 0
        assert {turn["tier"] for turn in server.read_turns()} == {"host"}
        assert server.log.count("leaves quantised KV to the host") == 1
        assert "--kv-cache-dtype" in str(server.get_json("/qmlx/status")["problems"])
        assert server.list_periodic_files()
        assert "periodic checkpoints" not in server.log
    assert not (tmp_path / "store").exists()


@pytest.mark.long
def test_reloaded_model_is_warm_and_shutdown_ends_turns(model, tmp_path):
    with create_probed_server(
        model, tmp_path, "--lazy-load", "--idle-unload-seconds", "1"
    ) as server:
        messages = ScriptedChat(server, system=60).add_user_message()
        first = server.complete_chat(messages)
        wait_until(lambda: "BatchedEngine stopped" in server.log)
        restored = server.complete_chat(messages)
        assert (restored.prefilled_tokens <= 8, server.get_last_turn()["tier"]) == (True, "disk")
        assert restored.measure_drift(first) < MAX_DRIFT

        with server.pause_during_reply(server.build_body(messages)):
            server.stop(signal.SIGINT)
        assert server.read_turns()[-1]["outcome"] == "shutdown"
        assert script.ANSWER in server.read_turns()[-1]["reply_text"]


@pytest.mark.parametrize("post_processor_template", ["$A", "<|im_start|> $A", "$A <|im_start|>"])
def test_encoder_matches_the_host_tokenizer(model, post_processor_template):
    from mlx_lm.utils import load_tokenizer
    from tokenizers.processors import TemplateProcessing

    from qmlx_plugins.hosts.rapid_mlx.rendering import HostEncoder

    tokenizer = load_tokenizer(model)
    marker = ("<|im_start|>", tokenizer.convert_tokens_to_ids("<|im_start|>"))
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        post_processor_template, None, [marker]
    )
    encoder, chat = HostEncoder(tokenizer), ScriptedChat(None)
    for _ in range(3):
        text = tokenizer.apply_chat_template(chat.add_user_message(), tokenize=False)
        assert encoder.encode(text).tokens.tolist() == tokenizer.encode(text)
        assert encoder.count_tokens(text) == len(tokenizer.encode(text, add_special_tokens=False))
