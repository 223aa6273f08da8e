"""`append_only` through a real server: a client changes its preamble, and stays warm."""

import json
from contextlib import closing

import pytest
from transformers import AutoTokenizer

from qmlx_plugins.check import script
from tests.support import model_factory
from tests.support.commands import fetch_report
from tests.support.helpers import MAX_DRIFT, ScriptedChat, wait_until

APPEND_ONLY_CONFIG = "[stability]\nappend_only = true"
# A drop-in that records the prompt tokens of each turn.
RECORDER_PLUGIN = """
import json, pathlib
from qmlx_plugins import hookimpl

@hookimpl
def qmlx_turn_started(turn):
    pathlib.Path(__file__).with_suffix(".json").write_text(json.dumps(turn.tokens.tolist()))
"""
SEARCH_TOOL = {
    "type": "function",
    "function": {"name": "search", "description": "Search the project."},
}
PLAN_INSTRUCTION = "Plan mode is on. Read and propose, but change no file."
MAX_NOTICE_TOKENS = 240  # this tokenizer has about one token per character of a notice


class PromptRecorder:
    """A server with `append_only` enabled by a config reload, and its latest prompt."""

    def __init__(self, start_server, model, directory):
        (directory / "recorder.py").write_text(RECORDER_PLUGIN)
        self.server = start_server(model=model, config='[hooks]\npaths = ["recorder.py"]')
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._tokens_path = directory / "recorder.json"
        config = directory / "qmlx.toml"
        config.write_text(f"{config.read_text()}\n{APPEND_ONLY_CONFIG}")
        wait_until(lambda: "reloaded" in self.server.log)

    @property
    def prompt(self):
        return self._tokenizer.decode(json.loads(self._tokens_path.read_text()))


def assert_conversations_are_isolated(recorder):
    """Each conversation asks the same questions, and the model gives each the same replies."""
    old, new = (ScriptedChat(recorder.server, system=200, seed=1) for _ in range(2))
    old.messages[0]["content"] += "\nThe API key is ALDER."
    for chat in (old, new):
        for tokens in (240, 12, 12):
            chat.ask_question(tokens)
            chat.messages[0] = new.messages[0]
            assert ("ALDER" in recorder.prompt) == (chat is old)

    chat = ScriptedChat(recorder.server, system=200, seed=2, user="alice")
    rules = chat.messages[0]["content"]
    chat.messages[0]["content"] = f"{rules}\nThe account is BIRCH."
    chat.ask_question(240)
    chat.messages[0]["content"] = f"{rules}\nThe account is CEDAR."
    for user in ("bob", "alice"):
        recorder.server.complete_chat(chat.add_user_message(12), user=user)
        assert ("BIRCH" in recorder.prompt) == (user == "alice")


@pytest.mark.every_lane
@pytest.mark.long("text")
def test_a_changing_preamble_hits_the_cache_and_matches_a_cold_run(
    start_server, host, model, tmp_path
):
    recorder = PromptRecorder(start_server, model, tmp_path)
    server = recorder.server
    chat = ScriptedChat(server, system=900, tools=[*script.TOOLS, SEARCH_TOOL])
    listing = {"role": "user", "content": "The folder holds:\nsrc/a.py"}
    chat.messages += [listing, {"role": "assistant", "content": "Noted."}]
    system = chat.messages[0]
    chat.ask_question(600)
    frozen = recorder.prompt.partition("Noted.")[0]

    def assert_warm_with_notices(reply, *expected_texts):
        assert recorder.prompt.startswith(frozen)
        assert all(text in recorder.prompt[len(frozen) :] for text in expected_texts)
        assert reply.prefilled_tokens <= MAX_NOTICE_TOKENS

    system["content"] += f"\n\n{PLAN_INSTRUCTION}"
    assert_warm_with_notices(chat.ask_question(), f"{PLAN_INSTRUCTION}<|im_end|>\n<|im_start|>user")
    chat.extra["tools"].reverse()
    assert chat.ask_question().prefilled_tokens <= 64
    listing["content"] += "\nsrc/new.py"
    assert_warm_with_notices(
        chat.call_tool(), "<|im_start|>user\nAdded to your opening", "src/new.py"
    )
    system["content"] = f"message_id: 7\n{system['content']}"
    assert_warm_with_notices(
        chat.request_reply(), "id: 7<|im_end|>\n<|im_start|>user\n<tool_response>"
    )
    chat.ask_question()

    summary = server.stream_chat(
        [*chat.messages, {"role": "user", "content": "Sum up."}], tools=None
    )
    assert_warm_with_notices(summary, "No tool can be called")
    assert (summary.calls, summary.finish_reason) == ([], "stop")  # though the model writes one
    non_streamed = server.complete_chat(summary.body["messages"], tools=None, max_tokens=64)
    assert (non_streamed.calls, non_streamed.finish_reason) == ([], "stop")
    for reply in (summary, non_streamed):
        assert script.ANSWER in reply.content
        assert "tool_call" not in reply.text and "read_file" not in reply.text

    assert_conversations_are_isolated(recorder)

    server.restart()
    system["content"] = system["content"].replace(PLAN_INSTRUCTION, "Edit freely.")
    warm = server.complete_chat(chat.add_user_message(), **chat.extra)
    assert_warm_with_notices(warm, "Edit freely.", "src/new.py", "message_id: 7")
    assert "No tool can be called" not in recorder.prompt
    assert "admission=armed" not in server.log  # Rapid-MLX would force another call format
    server.stop()

    uncached = start_server(
        *host.no_cache_flags, config=f'[hooks]\nenabled = ["stability"]\n{APPEND_ONLY_CONFIG}'
    )
    cold = uncached.complete_chat(chat.messages, **chat.extra)
    assert (cold.cached_tokens, cold.prompt_tokens) == (0, warm.prompt_tokens)
    assert warm.measure_drift(cold) < MAX_DRIFT


@pytest.mark.mlx_lm
@pytest.mark.every_version
def test_qwens_template_keeps_a_tool_loop_at_the_next_question(start_server, tmp_path):
    template = model_factory.load_real_templates()["qwen3_5_think"]
    model = model_factory.build_quick_model(tmp_path / "model", template=template)
    recorder = PromptRecorder(start_server, model, tmp_path)
    chat = ScriptedChat(recorder.server, system=100)
    chat.add_user_message()
    chat.call_tool()
    chat.request_reply()
    loop = recorder.prompt.partition("</tool_response>")[0]
    assert script.REASONING in loop

    chat.ask_question()
    assert recorder.prompt.startswith(loop)
    recorder.server.complete_chat(
        chat.add_user_message(), chat_template_kwargs={"preserve_thinking": False}
    )
    assert script.REASONING not in recorder.prompt


def read_stream(server, body, path):
    with closing(server.send_request(body | {"stream": True}, path)) as connection:
        return connection.getresponse().read().decode()


def build_history_items(answer):
    """Return a reply and the results of its calls, as history items of either dialect."""
    if items := answer.get("output"):
        call_ids = [item["call_id"] for item in items if "call_id" in item]
        results = [{"type": "function_call_output", "call_id": i, "output": "ok"} for i in call_ids]
        return items + results
    call_ids = [block["id"] for block in answer["content"] if block["type"] == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": i, "content": "ok"} for i in call_ids]
    reply = {"role": "assistant", "content": answer["content"]}
    return [reply, {"role": "user", "content": results}] if results else [reply]


@pytest.mark.rapid_mlx
@pytest.mark.every_lane
def test_notices_work_in_the_anthropic_and_responses_dialects(start_server, model, tmp_path):
    recorder = PromptRecorder(start_server, model, tmp_path)
    server = recorder.server
    schema = {"type": "object", "properties": {}}
    dialects = {
        "/v1/messages": lambda system, history, tools: {
            "system": system,
            "messages": history,
            "max_tokens": 64,
            "tools": [{"name": name, "input_schema": schema} for name in tools],
        },
        "/v1/responses": lambda system, history, tools: {
            "instructions": system,
            "input": history,
            "max_output_tokens": 64,
            "tools": [{"type": "function", "name": name, "parameters": schema} for name in tools],
        },
    }
    for seed, (path, build_body) in enumerate(dialects.items()):
        chat = ScriptedChat(server, system=900, seed=seed)
        rules = chat.messages.pop()["content"]
        history = chat.add_user_message(600)
        for system, tools, expected_notice in (
            (rules, ["read_file"], ""),
            (f"{rules}\n{PLAN_INSTRUCTION}", ["read_file"], PLAN_INSTRUCTION),
            (f"{rules}\n{PLAN_INSTRUCTION}", [], "No tool can be called"),
        ):
            request_body = {"model": server.model_name, "temperature": 0} | build_body(
                system, history, tools
            )
            answer = server.post_json(request_body, path)
            streamed = "" if tools else read_stream(server, request_body, path)
            markup = ("tool_use", "function_call", "<tool_call>", "<function=")
            assert tools or not any(word in json.dumps(answer) + streamed for word in markup)
            turn = fetch_report(server)["turns"][0]
            assert not expected_notice or turn["prefilled_tokens"] <= MAX_NOTICE_TOKENS
            assert expected_notice in recorder.prompt.partition(history[0]["content"])[2]
            assert '"read_file"' in recorder.prompt.partition(history[0]["content"])[0]
            history += build_history_items(answer)
            chat.add_user_message()
