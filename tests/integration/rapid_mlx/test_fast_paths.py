"""The fast paths give the same results as the Rapid-MLX code that they replace."""

import functools
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from transformers import AutoTokenizer

from qmlx_plugins.check import script
from qmlx_plugins.hosts.common.template_overrides import TemplateOverrides
from qmlx_plugins.hosts.patching.patch_points import HostCall
from tests.support import model_factory

pytestmark = pytest.mark.rapid_mlx
TEMPLATES = model_factory.load_real_templates()
CALL = {"id": "call00001", "type": "function", "function": {"name": "read_file", "arguments": {}}}
MESSAGES = [
    {"role": "system", "content": "index"},
    {"role": "user", "content": "value"},
    {"role": "assistant", "content": "buffer"},
    {"role": "user", "content": "stream /no_think"},
    {"role": "assistant", "content": "", "reasoning_content": "parser", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "name": "read_file", "content": "token"},
    {"role": "assistant", "content": "", "reasoning_content": "result", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "name": "read_file", "content": "error"},
    {"role": "assistant", "content": "cache"},
    {"role": "user", "content": "window"},
]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.text('[]{}"\\\na', max_size=24), st.integers(1, 3))
@example('["\\\\"[[', 2)
@example('["[[[\\', 1)
def test_json_depth_check_matches_the_host(text, max_depth):
    from rapid_mlx.middleware.body_depth import _quick_depth_might_exceed as count

    from qmlx_plugins.hosts.rapid_mlx.workarounds.json_depth_scan import JsonDepthScanFix

    body = text.encode()
    call = HostCall(count, ["body", "max_depth"], [body, max_depth], {})
    assert JsonDepthScanFix()._count_brackets(call, None, body) == count(body, max_depth)


def test_cached_generation_prompt_gives_the_same_history_as_each_template(model):
    from rapid_mlx.utils.chat_template import apply_chat_template

    from qmlx_plugins.hosts.rapid_mlx.rendering import GenerationPromptCache, TemplateCall

    host = SimpleNamespace(tokenizer=AutoTokenizer.from_pretrained(model))
    prompt_cache = GenerationPromptCache()
    render, calls, rendered_once = functools.partial(apply_chat_template, host.tokenizer), [], set()

    def apply(messages, **options):
        calls.append(options)
        return render(messages, **options)

    for name, host.tokenizer.chat_template in TEMPLATES.items():
        for thinking in (True, False):
            options = {"tools": script.TOOLS, "enable_thinking": thinking}
            for messages in (MESSAGES[:count] for count in (2, 4, 6, 8, 10)):
                try:
                    expected = render(messages, add_generation_prompt=False, **options)
                except (TemplateError, TypeError, ValueError):
                    continue
                calls.clear()
                template = TemplateCall(host, apply, messages, options, TemplateOverrides())
                assert prompt_cache.render_history(template) == expected, name
                if len(calls) == 1:
                    rendered_once.add(name)
    assert "qwen3_5_think" in rendered_once
    assert len(rendered_once) > len(TEMPLATES) // 2
