"""Checks a chat template by rendering synthetic conversations with it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

from qmlx_plugins.chat.messages import REASONING_FIELDS
from qmlx_plugins.chat.rules import TEMPLATE_REWRITE, Cadence
from qmlx_plugins.lint import rules
from qmlx_plugins.lint.findings import Finding
from qmlx_plugins.lint.source_text import PromptSegment, Source, SpanLocator
from qmlx_plugins.lint.template import FIXED_TIME, ChatTemplate, TemplateRenderError

_PROBE_REASONING = "A thought that only this probe has."
_STEPS = [
    (timedelta(seconds=1), Cadence.SECOND),
    (timedelta(minutes=1), Cadence.MINUTE),
    (timedelta(hours=1), Cadence.HOUR),
    (timedelta(days=1), Cadence.DAY),
]
_QUESTION = {"role": "user", "content": "What is in the file?"}


def check_template(source: Source, segment: PromptSegment) -> list[Finding]:
    template = ChatTemplate(segment.text)

    def locate_pattern(pattern: str) -> tuple[int, int]:
        match = re.search(pattern, segment.text)
        return SpanLocator(source, segment).find_span(*(match.span() if match else (0, 1)))

    findings = []
    if cadence := detect_clock_cadence(template):
        message = "The chat template prints the current date or time"
        span = locate_pattern(r"strftime_now(?=\()")
        findings.append(source.create_finding(rules.TEMPLATE_DATE, span, message, cadence))
    if drops_reasoning(template):
        message = "The chat template drops a tool loop's reasoning at the next user message"
        span = locate_pattern(r"last_(query|user)_\w+|reasoning_content|thinking")
        fix = suggest_rewrite_fix(template)
        findings.append(source.create_finding(TEMPLATE_REWRITE, span, message, Cadence.TURN, fix))
    return findings


def detect_clock_cadence(template: ChatTemplate) -> Cadence | None:
    """Return the shortest interval after which the rendered output changes, if any."""
    for messages in ([_QUESTION], [{"role": "system", "content": "Be brief."}, _QUESTION]):
        with suppress(TemplateRenderError):
            first = template.render({"messages": messages})
            for step, cadence in _STEPS:
                if template.render({"messages": messages}, FIXED_TIME + step) != first:
                    return cadence
    return None


def find_reasoning_fields(template: ChatTemplate) -> Iterator[str]:
    """Yield the reasoning fields that `template` renders inside a tool loop."""
    return (
        field for field in REASONING_FIELDS if _renders_reasoning(template, _build_tool_loop(field))
    )


def drops_reasoning(template: ChatTemplate, **options: Any) -> bool:
    field = next(find_reasoning_fields(template), None)
    follow_up = [{"role": "assistant", "content": "It is empty."}, _QUESTION]
    return field is not None and not _renders_reasoning(
        template, _build_tool_loop(field) + follow_up, **options
    )


def suggest_rewrite_fix(template: ChatTemplate) -> str:
    for option, value in ("preserve_thinking", True), ("clear_thinking", False):
        if option in template.text and not drops_reasoning(template, **{option: value}):
            return f"Set the template argument `{option}` to {str(value).lower()}."
    return (
        "The client is not at fault. The `prefill_ahead` hook computes the new rendering while "
        "the server is idle."
    )


def _build_tool_loop(field: str) -> list[dict[str, Any]]:
    function = {"name": "read", "arguments": {"path": "a.txt"}}
    calls = [{"id": "call00001", "type": "function", "function": function}]
    return [
        _QUESTION,
        {"role": "assistant", "content": "", field: _PROBE_REASONING, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call00001", "name": "read", "content": "Nothing."},
    ]


def _renders_reasoning(
    template: ChatTemplate, messages: list[dict[str, Any]], **options: Any
) -> bool:
    with suppress(TemplateRenderError):
        return _PROBE_REASONING in template.render({"messages": messages}, **options)
    return False
