"""Splits prompt files by role, and checks the system segments for volatile placeholders."""

import re
from collections.abc import Iterator
from pathlib import PurePath

from qmlx_plugins.chat.rules import BILLING_HEADER, Cadence
from qmlx_plugins.lint import rules, volatility
from qmlx_plugins.lint.findings import Finding
from qmlx_plugins.lint.placeholders import find_volatile_placeholders
from qmlx_plugins.lint.source_text import PromptSegment, ScanResult, Source, SpanLocator
from qmlx_plugins.support.text import split_words

JINJA_SUFFIXES = (".j2", ".jinja", ".jinja2")

_SYSTEM_WORDS = {"system", "systemprompt", "sys", "developer", "persona", "preamble"}
_OTHER_WORDS = {
    *("user", "human", "assistant", "query", "question", "reminder", "instance"),
    *("observation", "result", "response", "output", "error", "example", "examples"),
}
_ROLE = r"(system|developer|user|human|assistant|model)"
_ROLE_MARKER = re.compile(
    rf"^[ \t]*(?:#{{1,3}} *{_ROLE}(?: prompt| message)?:?[ \t]*$|{_ROLE}:[ \t]*$|role: *{_ROLE}\b"
    rf"|<\|im_start\|>{_ROLE}|<\|?{_ROLE}\|?>[ \t]*$|\[{_ROLE}\][ \t]*$"
    rf"""|\{{[{{%]-? *(?:role|chat|message) +(?:role=)?["']{_ROLE})""",
    re.IGNORECASE | re.MULTILINE,
)
_PERSONA_OPENING = re.compile(r"^\W{0,8}(You are|You're|Your name is|你是)", re.MULTILINE)
# Documentation, and instruction files that coding agents read without substituting placeholders.
_DOCUMENTATION = re.compile(
    r"(^|/)((docs?|plans|specs|blog|skills?|\.(github|claude|agents|cursor|changeset))/"
    r"|(readme|changelog|changes|history|contributing|license)\b[^/]*$|(agents|claude)\.md$)",
    re.IGNORECASE,
)
_CHAT_TEMPLATE = re.compile(r"\badd_generation_prompt\b|\b[be]os_token\b")
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:", re.MULTILINE)


def infer_role_from_name(name: str) -> str | None:
    """Return the role that a file name or key implies, such as `system_prompt` or `user.md`."""
    name_words = set(split_words(name))
    if name_words & _SYSTEM_WORDS:
        return "system"
    if name_words == {"assistant"}:
        return "assistant"
    return "user" if name_words & _OTHER_WORDS else None


def infer_role_from_path(path: str) -> str | None:
    file = PurePath(path)
    directory = file.parent.name.lower()
    if (
        file.suffix.lower() == ".md"
        and len(split_words(file.stem)) > 3
        and "prompt" not in path.lower()
    ):
        return None  # the title of a page, such as notes-on-the-build-system.md
    return infer_role_from_name(file.name) or (
        directory if directory in ("system", "user") else None
    )


def _is_documentation(path: str) -> bool:
    return _DOCUMENTATION.search(path.rpartition("prompts/")[2]) is not None


def is_chat_template(text: str) -> bool:
    """Distinguish a chat template from a Jinja prompt or a document that quotes a template."""
    if "{%" not in text[:200] and not text.lstrip().startswith("{"):
        return False
    return "{%" in text and "messages" in text and _CHAT_TEMPLATE.search(text) is not None


def read_text(source: Source) -> ScanResult:
    """Scan a Markdown, plain-text or Jinja file."""
    file_segment = PromptSegment(
        source.text, infer_role_from_path(source.path), (0, len(source.text))
    )
    if file_segment.role is None and _is_documentation(source.path):
        return ScanResult()
    if is_chat_template(source.text):
        return ScanResult(check_segment(source, file_segment))
    segments = list(_split_by_role(file_segment))
    return ScanResult([f for segment in segments for f in check_segment(source, segment)], segments)


def check_segment(source: Source, segment: PromptSegment) -> list[Finding]:
    if is_chat_template(segment.text):
        from qmlx_plugins.lint.template_checks import check_template  # Jinja is slow to import

        return check_template(source, segment)
    if segment.role not in ("system", None):
        return []
    return [*_check_placeholders(source, segment), *_check_billing_header(source, segment)]


def _split_by_role(file_segment: PromptSegment) -> Iterator[PromptSegment]:
    """Split at role markers such as `## User`, `system:` and `{{role "user"}}`."""
    text, role, start = file_segment.text, file_segment.role, 0
    for marker in _ROLE_MARKER.finditer(text):
        name = marker[marker.lastindex or 0].lower()
        # In a system prompt, a "User" heading describes the user or opens an example.
        if file_segment.role == "system" and marker[0].lstrip()[0] not in "<{":
            continue
        yield PromptSegment(text[start : marker.start()], role, (start, marker.start()))
        role, start = infer_role_from_name(name) or "assistant", marker.start()
    yield PromptSegment(text[start:], role, (start, len(text)))


def _check_placeholders(source: Source, segment: PromptSegment) -> Iterator[Finding]:
    is_system = segment.role == "system"
    has_persona = _PERSONA_OPENING.search(segment.text[:500]) is not None
    locator = SpanLocator(source, segment)
    jinja_only = source.path.lower().endswith(JINJA_SUFFIXES)
    for start, end, name, kind, is_in_code in find_volatile_placeholders(segment.text, jinja_only):
        if not (is_system or has_persona) and (
            is_in_code or not kind.is_certain or kind.rule is rules.RETRIEVED
        ):
            continue
        is_clock = kind.rule in (rules.CLOCK, rules.DATE)
        context = segment.text[max(0, start - 30) : end]
        if is_clock and not is_system and not volatility.PRESENT_HINT.search(context):
            continue  # a field of an output format, such as `Completed: {timestamp}`
        if is_in_code and not is_system and not segment.text.startswith("{{", start):
            continue  # a code example
        if is_in_code and not has_persona and _is_documentation(source.path):
            continue
        destination = "a system prompt" if is_system else "what may be a system prompt"
        message = f"`{name}` {volatility.describe_effect(kind)} into {destination}"
        rule = volatility.select_rule(kind, is_system)
        yield source.create_finding(rule, locator.find_span(start, end), message, kind.cadence)


def _check_billing_header(source: Source, segment: PromptSegment) -> Iterator[Finding]:
    if segment.role == "system" and (match := _BILLING_HEADER.search(segment.text)):
        span = SpanLocator(source, segment).find_span(*match.span())
        message = "The system prompt has a billing header with a per-request hash"
        yield source.create_finding(BILLING_HEADER, span, message, Cadence.REQUEST)
