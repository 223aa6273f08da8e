"""mlx-lm's flags, routes and ways of starting, with the cache attached."""

import base64
import io
import json
import sys
import urllib.request
from importlib.metadata import version

import mlx.core as mx
import pytest
from huggingface_hub import snapshot_download
from PIL import Image

from qmlx_plugins.check.tokenizer import TEMPLATE
from tests.support import model_factory
from tests.support.helpers import (
    ScriptedChat,
    assert_matches_cold,
    has_idle_prefill_finished,
    wait_until,
)
from tests.support.recording_server import get_status
from tests.support.servers import MLX_LM, Server, ServerError, build_patched_command

pytestmark = pytest.mark.mlx_lm
needs_0_32 = pytest.mark.skipif(version("mlx-lm").startswith("0.31"), reason="new in mlx-lm 0.32")


@pytest.fixture(scope="module")
def shared_server(model, tmp_path_factory):
    """The server loads whichever model a request names, so most tests need no start."""
    home = tmp_path_factory.mktemp("home")
    with Server(
        build_patched_command(MLX_LM), model, home=home, env={"HF_HUB_OFFLINE": "1"}
    ) as server:
        yield server


def test_text_completions_other_routes_and_errors(shared_server, cold_server):
    server = shared_server
    text = ScriptedChat(server).generate_text(300)

    def complete_text(target, prompt, **extra):
        body = {"prompt": prompt, "max_tokens": 4, "logprobs": True, "top_logprobs": 3, **extra}
        answer = target.post_json(body, "/v1/completions")
        steps = answer["choices"][0]["logprobs"]["content"]
        usage = answer["usage"]
        prefilled_tokens = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        return [step["logprob"] for step in steps], prefilled_tokens

    complete_text(server, text)
    for prompt, extra in [(text, {}), (text, {"seed": 1}), (text + " and the index", {})]:
        logprobs, prefilled_tokens = complete_text(server, prompt, **extra)
        assert 1 <= prefilled_tokens <= 4
        assert logprobs == pytest.approx(complete_text(cold_server, prompt, **extra)[0], abs=1e-3)

    with urllib.request.urlopen(f"{server.url}/health") as response:
        assert json.load(response) == {"status": "ok"}
    for messages in ([{"role": "wizard", "content": "x"}], "text", [1]):
        with pytest.raises(ServerError, match="HTTP 4"):
            server.post_json({"messages": messages})
    assert_matches_cold(server, cold_server, ScriptedChat(server).add_user_message())


@pytest.mark.parametrize("command", [["mlx_lm.server"], [sys.executable, "-m", "mlx_lm.server"]])
def test_the_config_variable_attaches_the_plugins(command, model, config_file):
    config_file.write_text("")
    environment = {"QMLX_PLUGINS_CONFIG": str(config_file)}
    with Server([*command, *MLX_LM[1:]], model, env=environment) as server:
        chat = ScriptedChat(server, seed=7, tools=None)
        chat.ask_question()
        assert chat.ask_question().prefilled_tokens <= 64
        assert server.log.count("qmlx-plugins attached") == 1


def test_the_package_is_inactive_unless_it_is_enabled(cold_server):
    assert "qmlx" not in cold_server.log.replace(cold_server.model, "").replace(
        str(cold_server.home), ""
    )


def test_the_hosts_byte_limit_is_honored(start_server):
    server = start_server("--prompt-cache-bytes", "600000", store="restore = false")
    small = ScriptedChat(server, system=100, tools=None)
    large = ScriptedChat(server, system=2000, tools=None)
    small.ask_question(max_tokens=1)
    assert small.ask_question(max_tokens=1).cached_tokens > 100
    large.ask_question(max_tokens=1)
    assert large.ask_question(max_tokens=1).cached_tokens == 0


def test_without_hybrid_cache_the_host_keeps_its_own(start_server, cold_server, tmp_path):
    server = start_server(config="[hooks]\nenabled = []")
    chat = ScriptedChat(server)
    chat.ask_question()
    assert assert_matches_cold(server, cold_server, chat.add_user_message()).prefilled_tokens <= 64
    wait_until(lambda: "tier=host" in server.log)
    assert not list(tmp_path.rglob("*.state"))


@pytest.mark.long
def test_a_draft_model_gets_the_store(start_server, start_stock_server, tmp_path):
    """Drafts are both accepted and rejected here, and answers depend on neither."""
    model = model_factory.build_family_model("llama", tmp_path / "model")
    other = {
        "draft_model": str(model_factory.build_family_model("llama", tmp_path / "draft", seed=1))
    }
    server, cold = (
        start("--draft-model", model, model=model) for start in (start_server, start_stock_server)
    )
    chats = [
        ScriptedChat(server, seed=seed, tools=None, **extra)
        for seed, extra in enumerate([{}, other])
    ]
    for restart in (False, True):
        for chat in chats:
            chat.ask_question(max_tokens=12)
        if restart:
            server.restart()
        for chat in chats:
            for penalty in (0.0, 1.5):
                extra = chat.extra | {"presence_penalty": penalty}
                reply = assert_matches_cold(server, cold, chat.add_user_message(), **extra)
                assert reply.prefilled_tokens <= 80
    assert get_status(server)["problems"] == []


def test_a_fallback_to_the_hosts_cache_is_reported_as_a_problem(shared_server, model):
    with pytest.raises(ServerError, match="trimmable"):  # the host cannot draft for a hybrid
        shared_server.complete_chat(
            ScriptedChat(shared_server).add_user_message(), draft_model=str(model)
        )
    (problem,) = get_status(shared_server)["problems"]
    assert "host's own cache" in problem and "--draft-model" in problem
    shared_server.complete_chat(ScriptedChat(shared_server).add_user_message())
    assert get_status(shared_server)["problems"] == []


def test_a_wrong_model_name_does_not_unload_the_model(shared_server, tmp_path):
    chat = ScriptedChat(shared_server)
    chat.ask_question()
    for field in ("model", "draft_model", "adapters"):
        with pytest.raises(ServerError, match=f"HTTP 404.*{field}: "):
            shared_server.complete_chat(
                chat.messages, **{"model": shared_server.model, field: str(tmp_path)}
            )
        assert get_status(shared_server)["problems"] == []
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ServerError, match="HTTP 404"):
        shared_server.complete_chat(chat.messages, model=str(tmp_path))
    assert f"{tmp_path} did not load" in get_status(shared_server)["problems"][0]
    assert chat.ask_question().prefilled_tokens <= 64


@pytest.mark.every_version
def test_no_client_waits_for_a_model_that_failed_to_load(tmp_path):
    server = Server(build_patched_command(MLX_LM), tmp_path, home=tmp_path / "home")
    with pytest.raises(ServerError, match=r"HTTP 500.*generation failed.*config\.json"):
        server.start()
    assert "did not load" in server.log


def test_models_and_adapters_keep_their_own_checkpoints(shared_server, cold_server, tmp_path):
    model = model_factory.build_family_model("llama", tmp_path / "model")
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    lora = {"rank": 2, "scale": 5.0, "dropout": 0.0, "keys": ["self_attn.k_proj"]}
    (adapter / "adapter_config.json").write_text(
        json.dumps({"num_layers": 2, "lora_parameters": lora})
    )

    def write_adapter(seed):
        mx.random.seed(seed)
        shapes = {"lora_a": (128, 2), "lora_b": (2, 64)}
        weights = {
            f"model.layers.{layer}.self_attn.k_proj.{name}": 0.1 * mx.random.normal(shape)
            for layer in range(2)
            for name, shape in shapes.items()
        }
        mx.save_safetensors(str(adapter / "adapters.safetensors"), weights)

    server = shared_server
    prompt = ScriptedChat(server, seed=9).add_user_message()
    base = {"model": str(model)}
    tuned, other = base | {"adapters": str(adapter)}, {}

    def check_cache_hits(*requests):
        return [
            assert_matches_cold(server, cold_server, prompt, **extra).prefilled_tokens <= 8
            for extra in requests
        ]

    write_adapter(0)
    assert check_cache_hits(base, tuned, other, tuned, base) == [False, False, False, True, True]
    write_adapter(1)
    assert check_cache_hits(tuned) == [False]


@needs_0_32
@pytest.mark.parametrize("start", [0, 400])
@pytest.mark.long
def test_quantized_kv_gives_the_stock_servers_cold_answers(
    start_server, start_stock_server, tmp_path, start
):
    """The stock server quantizes after the first chunk to pass `start`, or after the prompt."""
    flags = "--kv-bits", "4", "--quantized-kv-start", start, "--prefill-step-size", "768"
    model = model_factory.build_quick_model(
        tmp_path / "model", model_factory.create_alternating_config(4)
    )  # attention feeds later layers
    server, cold = start_server(*flags, model=model), start_stock_server(*flags, model=model)
    chat = ScriptedChat(server, system=200)
    for turn in range(3):  # the second passes 400, and the third the chunk's end
        reply = assert_matches_cold(server, cold, chat.add_user_message(220))
        assert reply.prefilled_tokens < 300 or not turn
        assert assert_matches_cold(server, cold, chat.messages).prefilled_tokens <= 8
        chat.request_reply()
    server.restart()
    assert assert_matches_cold(server, cold, chat.messages[:-1]).prefilled_tokens <= 8
    assert assert_matches_cold(server, cold, chat.messages[:-3]).cached_tokens > 200

    chat.add_user_message()
    chat.call_tool(200)
    chat.request_reply()
    wait_until(lambda: has_idle_prefill_finished(server))
    assert assert_matches_cold(server, cold, chat.add_user_message()).prefilled_tokens <= 48
    assert "ERROR" not in server.log
    assert "not keeping a checkpoint" not in server.log


VISION_MODEL = """
import mlx.core as mx
from mlx_lm.models import qwen3_5

ModelArgs = qwen3_5.ModelArgs

class Model(qwen3_5.Model):
    def embed_inputs(self, inputs, *, pixel_values):
        rows = self.language_model.model.embed_tokens(inputs)
        colors = [p.mean() for p in pixel_values for _ in range(p[0].size // 28**2)]
        indices = [index for index, token in enumerate(inputs.tolist()) if token == PATCH]
        for index, color in zip(indices, colors, strict=True):
            rows[index] = mx.sin(mx.arange(rows.shape[1]) * color)
        return rows
"""


@needs_0_32
def test_images_are_part_of_the_key(start_server, start_stock_server, tmp_path):
    """The server's own image path, with a stub encoder: its one vision model needs Metal."""
    image = '{{ "<|patch|>" if part.image_url else part.text }}{# <|image_start|><|image_end|> #}'
    model = model_factory.build_quick_model(
        tmp_path / "model", template=TEMPLATE.replace("{{ part.text }}", image)
    )
    added = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    (patch,) = (token["id"] for token in added if token["content"] == "<|patch|>")
    (model / "vision_model.py").write_text(f"{VISION_MODEL}\nPATCH = {patch}\n")
    config = json.loads((model / "config.json").read_text())
    config |= {"model_file": "vision_model.py", "processor_type": "muse_spark"}
    (model / "config.json").write_text(json.dumps(config | {"vision_config": {"patch_size": 14}}))
    flags = "--trust-remote-code", "--prefill-step-size", "64"
    server, cold = start_server(*flags, model=model), start_stock_server(*flags, model=model)

    def build_image_message(color):
        Image.new("RGB", (280, 280), color).save(data := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "the"}]
        return {"role": "user", "content": parts}

    system, reply = ScriptedChat(server).messages[0], {"role": "assistant", "content": "Sure"}
    white = assert_matches_cold(server, cold, [system, build_image_message("white")])
    black = assert_matches_cold(server, cold, [system, build_image_message("black")])
    assert black.prefilled_tokens > 100
    assert black.measure_drift(white) > 1e-3
    server.restart()
    second = assert_matches_cold(
        server, cold, [system, build_image_message("white"), reply, build_image_message("grey")]
    )
    assert second.cached_tokens > white.prompt_tokens - 8


@pytest.mark.long
def test_a_trained_model_gives_the_same_text_warm_restored_and_cold(start_server, cold_server):
    patterns = ["*.json", "*.txt", "model.safetensors"]
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
    server = start_server(config='[hooks]\nenabled = ["hybrid_cache"]')
    messages = [
        {"role": "system", "content": "Answer briefly."},
        {"role": "user", "content": "Name the capital of France."},
    ]
    options = {"model": model, "tools": None, "max_tokens": 10}
    messages += [
        server.stream_chat(messages, **options).message(),
        {"role": "user", "content": "And Italy?"},
    ]
    warm = server.stream_chat(messages, **options)
    server.restart()
    restored = server.stream_chat(messages, **options)
    fresh = cold_server.stream_chat(messages, **options)
    assert fresh.cached_tokens == 0 < warm.cached_tokens < restored.cached_tokens
    assert warm.text == restored.text == fresh.text
    assert "Italy" in fresh.text


@pytest.mark.parametrize("name", ["qwen3_5_think", "llama3_1", "gptoss", "glm4moe"])
def test_real_templates_give_cached_turns_that_match_cold_ones(
    shared_server, cold_server, tmp_path, name
):
    model = str(
        model_factory.build_quick_model(
            tmp_path / "model", template=model_factory.load_real_templates()[name]
        )
    )
    chat = ScriptedChat(shared_server)
    for limit in (None, 96, 96):
        reply = assert_matches_cold(
            shared_server, cold_server, chat.add_user_message(), model=model
        )
        assert limit is None or reply.prefilled_tokens <= limit
        chat.messages.append({"role": "assistant", "content": chat.generate_text(12)})
    del chat.messages[1:]
    reply = assert_matches_cold(shared_server, cold_server, chat.add_user_message(), model=model)
    assert reply.prefilled_tokens <= 64
