"""Formats findings. Text from a checked file is escaped for each output format."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

from qmlx_plugins.chat.rules import APPEND_ONLY, Rule, Severity
from qmlx_plugins.lint.findings import Evidence, Finding
from qmlx_plugins.support.text import escape_unprintable, format_count

_COLOURS = {Severity.ERROR: "1;31", Severity.WARNING: "1;33", Severity.NOTE: "1;36"}
_GITHUB_LEVELS = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.NOTE: "notice"}


def describe_rule(rule: Rule) -> str:
    return f"{rule.code} {rule.name} ({rule.severity})\n  {rule.explanation}\n  Fix: {rule.fix}\n"


def _apply_style(text: str, style: str, colour: bool) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if colour else text


def _measure_width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in escape_unprintable(text))


def _format_cost(evidence: Evidence) -> str:
    turn_count = format_count(evidence.turns, "turn")
    return f"{evidence.read_again:,} {evidence.unit} read again in {turn_count}"


def _format_message(finding: Finding) -> str:
    cost = f"; {_format_cost(finding.evidence)}" if finding.evidence else ""
    return f"{finding.message} (changes {finding.cadence}{cost})"


def _list_fixes(finding: Finding) -> list[str]:
    """List the server settings that fix `finding`, followed by the client change."""
    evidence = finding.evidence
    settings = [] if finding.setting in (None, APPEND_ONLY) else [finding.setting]
    if evidence and evidence.append_only_saves:
        saved = f"{evidence.append_only_saves:,} {evidence.unit}"
        settings.append(f"{APPEND_ONLY}  # would have saved about {saved}")
    lines = [
        f"{'Or in' if index else 'In'} qmlx.toml, under [stability]: {setting}"
        for index, setting in enumerate(settings)
    ]
    return [*lines, f"Or in the client: {finding.fix}" if lines else finding.fix]


def _format_headline(finding: Finding, colour: bool) -> str:
    rule = finding.rule
    location = _apply_style(
        escape_unprintable(f"{finding.path}:{finding.line}:{finding.column}:"), "1", colour
    )
    label = _apply_style(f"{rule.code} {rule.severity}:", _COLOURS[rule.severity], colour)
    return f"{location} {label} {escape_unprintable(_format_message(finding))}"


def _format_details(finding: Finding, colour: bool) -> Iterator[str]:
    if evidence := finding.evidence:
        yield _apply_style(f"  - {escape_unprintable(evidence.old_text)}".rstrip(), "31", colour)
        yield _apply_style(f"  + {escape_unprintable(evidence.new_text)}".rstrip(), "32", colour)
    else:
        (start, end), text = finding.span, finding.excerpt
        marks = "^" * max(1, _measure_width(text[start:end]))
        yield f"  | {escape_unprintable(text)}"
        yield f"  | {' ' * _measure_width(text[:start])}{_apply_style(marks, '1', colour)}"
    yield from (f"  = {escape_unprintable(advice)}" for advice in _list_fixes(finding))


def format_concise(findings: Sequence[Finding], colour: bool) -> str:
    return "".join(f"{_format_headline(finding, colour)}\n" for finding in findings)


def format_full(findings: Sequence[Finding], colour: bool) -> str:
    blocks = (
        "\n".join([_format_headline(f, colour), *_format_details(f, colour)]) for f in findings
    )
    return "".join(f"{block}\n\n" for block in blocks)


def format_json(findings: Sequence[Finding], _colour: bool) -> str:
    return _dump_json([_build_json_finding(finding) for finding in findings])


def _dump_json(value: Any) -> str:
    return json.dumps(value, indent=2).replace("##[", "#\\u0023[") + "\n"


def _build_json_finding(finding: Finding) -> dict[str, Any]:
    evidence = asdict(finding.evidence) if finding.evidence else {}
    return {
        "code": finding.rule.code,
        "name": finding.rule.name,
        "severity": finding.rule.severity,
        "filename": finding.path,
        "location": {"row": finding.line, "column": finding.column},
        "message": finding.message,
        "excerpt": finding.excerpt,
        "changes": finding.cadence,
        "fix": finding.fix,
        "setting": finding.setting,
        "append_only_saves": evidence.pop("append_only_saves", 0),
        "evidence": evidence or None,
    }


def format_github(findings: Sequence[Finding], _colour: bool) -> str:
    return "".join(map(_format_annotation, findings))


def _format_annotation(finding: Finding) -> str:
    def escape_value(text: str) -> str:
        return escape_unprintable(text).replace("%", "%25")

    path = escape_value(finding.path).replace(":", "%3A").replace(",", "%2C")
    location = f"file={path},line={finding.line},col={finding.column}"
    body = "%0A".join(map(escape_value, [_format_message(finding), *_list_fixes(finding)]))
    level = _GITHUB_LEVELS[finding.rule.severity]
    return f"::{level} title=qmlx-lint ({finding.rule.code}),{location}::{body}\n"


def format_sarif(findings: Sequence[Finding], _colour: bool) -> str:
    rules = [
        {
            "id": rule.code,
            "name": rule.name,
            "shortDescription": {"text": rule.explanation},
            "help": {"text": rule.fix},
            "defaultConfiguration": {"level": rule.severity},
        }
        for rule in dict.fromkeys(finding.rule for finding in findings)
    ]
    run = {
        "tool": {"driver": {"name": "qmlx-lint", "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "results": [_build_sarif_result(finding) for finding in findings],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return _dump_json({"$schema": schema, "version": "2.1.0", "runs": [run]})


def _build_sarif_result(finding: Finding) -> dict[str, Any]:
    path = Path(finding.path)
    uri = path.as_uri() if path.is_absolute() else quote(path.as_posix(), errors="surrogateescape")
    region = {"startLine": finding.line, "startColumn": finding.column}
    text = escape_unprintable(" ".join([f"{_format_message(finding)}.", *_list_fixes(finding)]))
    # SARIF reads brackets as a link and braces as an argument.
    text = re.sub(r"[{}]", r"\g<0>\g<0>", re.sub(r"[\\\[\]]", r"\\\g<0>", text))
    return {
        "ruleId": finding.rule.code,
        "level": finding.rule.severity,
        "message": {"text": text},
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}],
    }


FORMATS: dict[str, Callable[[Sequence[Finding], bool], str]] = {
    "full": format_full,
    "concise": format_concise,
    "json": format_json,
    "github": format_github,
    "sarif": format_sarif,
}
