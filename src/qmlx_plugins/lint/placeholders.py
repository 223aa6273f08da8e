"""Finds volatile placeholders in prompt text: `{x}`, `{{ x }}`, `${X}`, `$X` and `%(x)s`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from qmlx_plugins.chat.rules import Cadence
from qmlx_plugins.lint import volatility
from qmlx_plugins.lint.volatility import Volatility

_PLACEHOLDER = re.compile(
    r"(?P<skip>\{#(?:(?!\{#).)*?#\}|\{%-?\s*raw\s*-?%\}.*?(?:endraw|\Z))"
    r"|\{%-?\s*set\s+(?P<target>\w+)\s*=(?P<bound>[^{}]{1,300}?)-?%\}"
    r"|\{%-?\s*(?:for\s+\w+\s+in\s|(?=now\b))(?P<tag>[^{}]{1,300}?)-?%\}"
    r"|\{\{\{?-?(?P<jinja>[^{}]{1,300}?)-?\}\}\}?"
    r"|\$?\{(?P<braces>[A-Za-z_][\w.]{0,80}(?:[:!(\[](?! )[^{}\n]{0,100})?)\}"
    r"|%\((?P<percent>\w{1,80})\)[sdr]"
    r"|(?<!\w=)\$(?P<dollar>[A-Za-z_]\w{0,80})"
    r"|(?P<fence>^[ \t]*```)",
    re.DOTALL | re.MULTILINE,
)
_NAME = re.compile(r"\s*\$?(?:new\s+)?([A-Za-z_][\w.]*)(\()?")
_SUBSCRIPT = re.compile(r"""\[['"]?(\w+)['"]?\]""")
_DATE_FORMAT = re.compile(r"%[-_]?[A-Za-z]|YYYY|HH:mm")
_FILE_NAME = re.compile(r"[/\\_]\0|\0(\.[a-z]{2}|[/\\_])")


class Placeholder(NamedTuple):
    start: int
    end: int
    name: str
    kind: Volatility
    is_in_code: bool
    """Whether the placeholder is in a Markdown code span or block, which suggests an example."""


def find_volatile_placeholders(text: str, jinja_only: bool = False) -> Iterator[Placeholder]:
    variables: dict[str, Volatility | None] = {}
    is_in_fence = False
    for match in _PLACEHOLDER.finditer(text):
        style = match.lastgroup or "skip"
        if style == "fence":
            is_in_fence = not is_in_fence
        elif style == "bound":
            variables[match["target"]] = _classify_expression(match["bound"], variables)[1]
        elif style in ("jinja", "tag") or not (jinja_only or style == "skip"):
            name, kind = _classify_expression(match[style], variables)
            if kind is None and name and name not in variables and "(" not in match[style]:
                kind = volatility.classify_label(text[max(0, match.start() - 60) : match.start()])
            if kind is None or (style == "dollar" and (is_in_fence or not kind.is_certain)):
                continue
            if style not in ("jinja", "tag"):  # other styles also appear in examples
                if _is_in_file_name(text, *match.span()):
                    continue
                kind = kind._replace(is_certain=kind.is_certain and not is_in_fence)
            line = text[max(0, match.start() - 200) : match.start()].rpartition("\n")[2]
            yield Placeholder(*match.span(), name, kind, is_in_fence or line.count("`") % 2 == 1)


def _is_in_file_name(text: str, start: int, end: int) -> bool:
    return (
        _FILE_NAME.search(f"{text[max(0, start - 1) : start]}\0{text[end : end + 3]}") is not None
    )


def _classify_expression(
    expression: str, variables: dict[str, Volatility | None]
) -> tuple[str, Volatility | None]:
    if re.search(r"\|\s*(random|shuffle)\b", expression):
        return "random", volatility.RANDOM
    head = _NAME.match(_SUBSCRIPT.sub(r".\1", expression))
    if head is None:
        return "", None
    name = re.sub(r"\.(strftime|isoformat|format|hex)$", "", head[1])
    if name in variables:
        kind = variables[name]
    else:
        kind = (volatility.classify_call(name) if head[2] else None) or volatility.classify_name(
            name
        )
    if kind and _DATE_FORMAT.search(expression):
        kind = volatility.round_clock(kind, volatility.get_format_cadence(expression))
    elif kind and re.search(r"\)\.(year|month)\b", expression):
        kind = volatility.round_clock(kind, None)
    elif kind and re.search(r"\.date\(\)|\|\s*date\b", expression):
        kind = volatility.round_clock(kind, Cadence.DAY)
    return name, kind
