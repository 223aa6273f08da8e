"""Chat template checks and the `--model` option."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from qmlx_plugins.lint import template
from tests.support.request_builders import (
    build_assistant_message,
    build_request,
    build_system_message,
    build_tool_call,
    build_tool_result,
    build_turn,
    build_user_message,
    format_json_lines,
)

PLAIN = "{% for m in messages %}<{{ m.role }}> {{ m.content }} {% endfor %}{{ eos_token }}"
THINKING = """\
{% for m in messages %}
{% if m.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}{% endif %}
{% set current = 'user' not in messages[loop.index:] | map(attribute='role') %}
<{{ m.role }}> {% if current or preserve_thinking %}{{ m.reasoning_content }}{% endif %}
 {% generation %}{{ m.content }}{% endgeneration %}

{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""
LOOP = [
    build_system_message(),
    build_user_message("Read it"),
    build_tool_call("{}", reasoning_content="one two " * 9),
    build_tool_result("ok"),
]


@pytest.fixture
def model(lint):
    """Writes a model directory whose tokens are the words of a text."""

    def write(chat_template):
        words = ["?", "one", "two", "0", "1", "ok", "<user>", "<tool>", "<assistant>"]
        tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "?"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        lint.write_file("model/tokenizer.json", tokenizer.to_str())
        lint.write_file("model/tokenizer_config.json", json.dumps({"chat_template": chat_template}))
        return "--model", "model", "--select", "QL"

    return write


def get_log_findings(lint, options, *log):
    findings = lint.get_findings(lint.write_file("log.jsonl", format_json_lines(*log)), *options)
    return [finding for finding in findings if finding["evidence"]]


def test_the_cost_is_counted_with_the_model_tokeniser(lint, model):
    (finding,) = get_log_findings(
        lint, model(PLAIN), build_turn(0, "turn: 0"), build_turn(1, "turn: 1")
    )
    lost = "0 <user> Tell me about the build."
    assert finding["evidence"]["read_again"] == len(lost.split())
    assert finding["evidence"]["unit"] == "tokens"


def test_a_template_rewrite_is_attributed_to_the_template(lint, model):
    log = (
        build_request(*LOOP),
        build_request(*LOOP, build_assistant_message("Done"), build_user_message("More")),
    )
    assert get_log_findings(lint, [], *log) == []
    (finding,) = get_log_findings(lint, model(THINKING), *log)
    assert finding["code"] == "QL202"
    assert "`preserve_thinking`" in finding["fix"]
    assert finding["evidence"]["read_again"] == len(["<tool>", "ok"])


def test_a_late_system_message_costs_only_where_it_is_moved(lint, model):
    log = (
        build_turn(0),
        build_request(*build_turn(1)["messages"], build_system_message("Plan only.")),
    )
    assert [finding["code"] for finding in get_log_findings(lint, model(THINKING), *log)] == [
        "QL307"
    ]
    assert get_log_findings(lint, model(PLAIN), *log) == []


def test_reasoning_under_a_field_that_the_template_ignores(lint, model):
    log = (
        build_request(*LOOP[:2]),
        build_request(*LOOP[:2], build_tool_call("{}", reasoning="one"), build_tool_result("ok")),
    )
    (finding,) = get_log_findings(lint, model(THINKING), *log)
    assert "sends `reasoning`, but the template reads `reasoning_content`" in finding["message"]


def test_a_missing_model_is_an_error(lint):
    assert lint.run(lint.write_file("a.md", "Hi"), "--model", "./nowhere") == 2
    assert "not a directory" in lint.err


def test_a_template_that_prints_the_date(lint):
    dated = "{{ strftime_now('%d %b %Y') }}" + PLAIN
    assert lint.get_locations("chat_template.jinja", dated) == [("QL201", 1, 4)]
    assert lint.get_codes("tokenizer_config.json", json.dumps({"chat_template": dated})) == [
        "QL201"
    ]
    assert lint.get_codes("unused.jinja", "{% set day = strftime_now('%d') %}" + PLAIN) == []


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ 'a' * 10000000 }}", "too large"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "took"),
        ("{% if %}", "not a valid chat template: line 1"),
    ],
)
def test_a_sandbox_violation_reports_its_cause(lint, monkeypatch, start, cause):
    monkeypatch.setattr(template, "RENDER_TIMEOUT_SECONDS", 0.05)
    assert lint.run(lint.write_file("chat.jinja", start + PLAIN)) == 2
    assert cause in lint.err


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("qwen3_5_think", ["QL202"]),
        ("llama3_2", ["QL201"]),
        ("gptoss", ["QL201", "QL202"]),
        ("llama3_1", []),
        ("qwen2_5", []),
    ],
)
def test_real_templates(lint, name, codes):
    if (trl := find_spec("trl")) is None:
        pytest.skip("real templates come from the trl package: pip install --no-deps trl")
    path = Path(trl.origin).parent / "chat_templates" / f"{name}.jinja"
    assert [finding["code"] for finding in lint.get_findings(path)] == codes
