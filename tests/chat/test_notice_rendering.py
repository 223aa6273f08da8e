"""The position of change notices in prompts from real chat templates."""

import importlib.metadata
import re
from contextlib import suppress
from functools import partial

import pytest
from transformers import AutoTokenizer

from qmlx_plugins.chat import notice_rendering

CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
TOOL_LOOP = [
    {"role": "system", "content": "RULES"},
    {"role": "user", "content": "QUESTION"},
    {"role": "assistant", "content": "", "reasoning_content": "THOUGHT", "tool_calls": [CALL]},
    {"role": "system", "content": "FIRST NOTE"},
    {"role": "tool", "tool_call_id": "call00001", "name": "f", "content": "RESULT"},
]
NEXT_TURN = [
    {"role": "assistant", "content": "ANSWER"},
    {"role": "system", "content": "SECOND NOTE"},
    {"role": "user", "content": [{"type": "text", "text": "NEXT"}]},
]
TEMPLATE_DIRECTORY = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")


@pytest.fixture(scope="module")
def create_renderer(model):
    tokenizer = AutoTokenizer.from_pretrained(model)

    def create_renderer(template_path):
        template = template_path.read_text()
        return partial(tokenizer.apply_chat_template, chat_template=template, tokenize=False)

    return create_renderer


def remove_notices(messages):
    return [m for m in messages if "NOTE" not in m["content"]]


def iterate_templates(create_renderer, messages, required_words):
    """Yield the name, prompt and notice-free prompt for each template that renders the words."""
    for path in sorted(TEMPLATE_DIRECTORY.glob("*.jinja")):
        render = create_renderer(path)
        baseline = ""
        with suppress(Exception):  # some templates reject tool calls
            baseline = "" if "training" in path.name else render(remove_notices(messages))
        if all(word in baseline for word in required_words):
            yield path.name, notice_rendering.render_in_place(render, messages), baseline


def test_in_qwens_tool_loop_a_notice_gets_a_system_frame_and_changes_nothing_else(create_renderer):
    render = create_renderer(TEMPLATE_DIRECTORY / "qwen3_5_think.jinja")
    for messages, following in ((TOOL_LOOP, "<tool_response>"), (TOOL_LOOP + NEXT_TURN, "NEXT")):
        text = notice_rendering.render_in_place(render, messages)
        assert f" NOTE<|im_end|>\n<|im_start|>user\n{following}" in text
        frame = r"<\|im_start\|>system\n\w+ NOTE<\|im_end\|>\n"
        assert re.sub(frame, "", text) == render(remove_notices(messages))


def test_a_user_notice_never_gets_a_system_frame_or_enters_a_result(create_renderer):
    notice = notice_rendering.create_notice_message(
        f"{notice_rendering.USER_NOTICE_PREFIX}USER NOTE"
    )
    results = list(
        iterate_templates(
            create_renderer, [*TOOL_LOOP[:4], notice, TOOL_LOOP[4]], ["QUESTION", "RESULT"]
        )
    )
    assert len(results) >= 20
    for name, text, baseline in results:
        assert text.count("USER NOTE") == 1, name
        assert notice_rendering.USER_NOTICE_PREFIX not in text
        has_own_frame = "<|im_start|>user\nUSER NOTE<|im_end|>" in text
        assert has_own_frame or re.search(r"QUESTION\s+(FIRST NOTE\s+)?USER NOTE", text), name
        assert baseline[baseline.index("RESULT") - 8 :][:20] in text, name


def test_every_template_renders_each_notice_once_and_never_inside_a_result(create_renderer):
    messages = [*TOOL_LOOP, *NEXT_TURN[:2], {"role": "user", "content": "NEXT"}]
    results = list(iterate_templates(create_renderer, messages, ["QUESTION", "RESULT", "NEXT"]))
    assert len(results) >= 20
    for name, text, baseline in results:
        assert (text.count("FIRST NOTE"), text.count("SECOND NOTE")) == (1, 1), name
        assert notice_rendering.NOTICE_MARKER not in text
        assert text.index("ANSWER") < text.index("SECOND NOTE") < text.index("NEXT"), name
        assert baseline[baseline.index("RESULT") - 8 :][:20] in text, name
