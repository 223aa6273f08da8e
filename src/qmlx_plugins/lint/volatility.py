"""Classifies names, labels, calls and date formats by how often their value changes."""

import re
from functools import lru_cache
from typing import NamedTuple

from qmlx_plugins.chat.rules import Cadence, Rule, Severity
from qmlx_plugins.lint import rules
from qmlx_plugins.support.text import split_words


class Volatility(NamedTuple):
    """A kind of changing value. `is_certain` is false if the evidence is ambiguous."""

    rule: Rule
    cadence: Cadence
    is_certain: bool = True
    noun: str = ""
    """The value's description in messages. The default depends on `rule`."""


RANDOM = Volatility(rules.RANDOM, Cadence.REQUEST)
UNORDERED = Volatility(rules.UNORDERED, Cadence.START)
RETRIEVED = Volatility(rules.RETRIEVED, Cadence.SOMETIMES)
LISTING = Volatility(rules.RETRIEVED, Cadence.SOMETIMES, noun="a directory listing")
MAP_ORDER = Volatility(rules.UNORDERED, Cadence.START, noun="the iteration order of a hash map")
_SERVER_ORDER = Volatility(rules.UNORDERED, Cadence.START, False, "an MCP server's order of tools")
DISK_ORDER = Volatility(rules.UNORDERED, Cadence.START, False, "an unsorted directory listing")
PRESENT_HINT = re.compile("cur|now|today|当前|现在", re.IGNORECASE)
"""Matches a name or label that may refer to the present, unlike most dates and times."""

_PER_MESSAGE = re.compile(
    r"((current|inbound|incoming|last|latest|user) )?"
    r"((message|msg|request|req|trace|span|turn|correlation) (id|uuid)"
    r"|(message|msg|turn) (count|counter|number|num|index))"
)
_MAYBE_PER_MESSAGE = re.compile(
    r"nonce|uuid|random (id|uuid|seed|number)|current (step|turn|iteration)|step count"
    r"|(tokens|steps|turns|iterations) (used|left|remaining)|elapsed( time| seconds)?"
    r"|(used|remaining) (tokens|steps|turns|iterations)"
)
_RETRIEVED = re.compile(
    r"(\w+ ){0,2}(memories|memory (context|block|section|text|snippets?)"
    r"|(retrieved|recalled|rag) (context|content|text|results?|documents|docs|chunks|facts)"
    r"|relevant (documents|docs|chunks|context)|search results|git status"
    r"|(file|folder|dir|directory|workspace) (tree|listing|structure|ls))"
)
_LABEL = re.compile(r"""([\w -]+)["'*]* ?[:=]["'* ]*\Z""")
_CURRENT_TIME_LABEL = re.compile(
    r"(\b(current|today'?s) (local |utc )?(date|time|day)( ?(and|&|/)? ?time)?(stamp)?( \(.*\))?"
    r"|\b(date|time) (right )?now|\btoday|当前时间|现在(的时间)?)"
    r"""(\*\*)?( is|是)?[ :\uff1a=>*`"']*\Z""",
    re.IGNORECASE,
)
# A name that contains one of these words is a flag, a limit or a count.
_SETTINGS = {
    *("is", "has", "use", "show", "include", "add", "enable", "no", "max", "min", "num", "total"),
    *("from", "for", "by", "until", "since", "buy", "pay", "run", "delete", "clear", "save"),
}
_PRESENT = {"current", "curr", "cur", "now", "today", "todays"}
_TIME = {"time", "datetime", "timestamp", "now"}
_DAY = {"date", "today", "weekday", "day"}
_IGNORED_WORDS = {
    "local",
    "utc",
    "iso",
    "str",
    "string",
    "formatted",
    "and",
    "of",
    "week",
    "get",
    "s",
}
_FORMATS = [
    (re.compile(r"%[-_]?[SfsTXcr]|\bss\b|^seconds$"), Cadence.SECOND),
    (re.compile(r"%[-_]?[MR]|:mm\b|^minutes$"), Cadence.MINUTE),
    (re.compile(r"%[-_]?[HIklp]|\bHH\b|^hours$"), Cadence.HOUR),
    (re.compile(r"%[-_]?[deaAjDFxuw]|(?<!%)\b(DD?|Do|d{1,4})\b"), Cadence.DAY),
]
_CALLS = [
    (
        re.compile(r"(.*\.)?(date|pendulum|PlainDate)\.today|(.*\.)?(localdate|plainDateISO)"),
        Volatility(rules.DATE, Cadence.DAY),
    ),
    (
        re.compile(
            r".*\.(now|utcnow)|(.*\.)?(datetime|Timestamp)\.today|strftime_now|Temporal\.Now\.(instant|\w+TimeISO)"
            r"|time\.(time|time_ns|monotonic|perf_counter|Now|Since)|.*\.now_(utc|local)"
        ),
        Volatility(rules.CLOCK, Cadence.SECOND),
    ),
    (
        re.compile(
            r"(.*\.)?(uuid[1467]|uuidv[147]|randomUUID|randomBytes|nanoid|ulid|cuid|urandom)"
            r"|uuid(\.v[147])?|Math\.random|secrets\.(token_\w+|choice|randbelow)"
            r"|(.*\.)?random\.(random|shuffle|randint|randrange|choices?|sample|uniform|getrandbits)"
            r"|(.*\.)?(uuid\.New\w*|Uuid\.(new_v4|now_v7)|ulid\.Make|Ulid\.new|xid\.New)"
            r"|((math|crypto)\.)?rand\.(Int\w*|Float\d+|Uint\d+|Text|random\w*)"
        ),
        RANDOM,
    ),
    (re.compile(r"(.*\.)?(listdir|readdirSync|readdir|ReadDir)"), LISTING),
    (re.compile(r"(?i).*(memory|mem0|retriever)\w*\.(search|recall|retrieve|query)\w*"), RETRIEVED),
    (re.compile(r"(.*\.)?(r?glob|iterdir|scandir)|os\.walk|.*fs\.read_dir"), DISK_ORDER),
    (
        re.compile(
            r"(?i).*(session|client|mcp|server)\w*\.list_?tools|(.*\.)?load_mcp_tools"
            r"|.*mcp\w*\.(get_?tools?|tools|(?-i:tool))"
        ),
        _SERVER_ORDER,
    ),
]
_NOUNS = {
    rules.CLOCK: "the time of day",
    rules.DATE: "today's date",
    rules.RANDOM: "a random value",
    rules.MESSAGE_VALUE: "a per-message value",
    rules.UNORDERED: "the order of a set",
    rules.RETRIEVED: "retrieved text or a listing",
}


def create_clock(cadence: Cadence, is_certain: bool = True) -> Volatility:
    return Volatility(rules.DATE if cadence is Cadence.DAY else rules.CLOCK, cadence, is_certain)


def get_format_cadence(pattern: str) -> Cadence | None:
    """Return how often a strftime or Moment `pattern` changes, or None if less than daily."""
    return next((cadence for fields, cadence in _FORMATS if fields.search(pattern)), None)


@lru_cache(maxsize=4096)
def classify_name(name: str) -> Volatility | None:
    """Classify a variable or placeholder name such as `current_time` or `message.id`."""
    parts = name.split(".")
    last = split_words(parts[-1])
    if not _SETTINGS.isdisjoint(last):
        return None
    for phrase in (" ".join(last), " ".join(split_words(" ".join(parts[-2:])))):
        if _PER_MESSAGE.fullmatch(phrase):
            return Volatility(rules.MESSAGE_VALUE, Cadence.REQUEST)
        if _RETRIEVED.fullmatch(phrase):
            return RETRIEVED
    if len(parts) == 1 and _MAYBE_PER_MESSAGE.fullmatch(" ".join(last)):
        return Volatility(rules.MESSAGE_VALUE, Cadence.REQUEST, is_certain=False)
    # Skip an application prefix, as in APP_NOW.
    prefixed = len(last) > 1 and last[1] in _PRESENT
    return _classify_clock_name(set(last[prefixed:]), is_field=len(parts) > 1)


def classify_label(text: str) -> Volatility | None:
    """Classify the value after `text`, which may end in a label such as `message_id: `."""
    if now := _CURRENT_TIME_LABEL.search(text[-60:]):
        has_time = re.search("time|时间|现在", now[0], re.IGNORECASE)
        return create_clock(Cadence.SECOND if has_time else Cadence.DAY, is_certain=False)
    label = _LABEL.search(text[-60:])
    kind = classify_name("_".join(split_words(label[1])[-2:])) if label else None
    if kind is None or not kind.is_certain or kind.rule is not rules.MESSAGE_VALUE:
        return None
    # A label in the middle of a sentence may refer to a message other than the current one.
    phrase = re.split(r"[\n.,{]", text[-60:])[-1]
    return kind._replace(is_certain=len(split_words(phrase)) <= 2)


def _classify_clock_name(name_words: set[str], is_field: bool) -> Volatility | None:
    """Require every word to refer to the present, so that `start_time` does not match."""
    is_present = bool(name_words & _PRESENT)
    if not name_words <= _PRESENT | _TIME | _DAY | _IGNORED_WORDS or (is_field and not is_present):
        return None
    if name_words & _TIME and not (name_words & _DAY and name_words & _TIME == {"now"}):
        return create_clock(Cadence.SECOND, is_certain=is_present or "timestamp" in name_words)
    if name_words & _DAY and name_words != {"day"}:
        return create_clock(Cadence.DAY, is_certain=is_present)
    return None


@lru_cache(maxsize=4096)
def classify_call(name: str) -> Volatility | None:
    """Classify the result of a function such as `datetime.now` or `crypto.randomUUID`."""
    return next((kind for pattern, kind in _CALLS if pattern.fullmatch(name)), None)


def round_clock(kind: Volatility, cadence: Cadence | None) -> Volatility | None:
    """Round a clock to `cadence`. Any other `kind` is returned unchanged."""
    if kind.rule not in (rules.CLOCK, rules.DATE):
        return kind
    if cadence is None:
        return None
    return create_clock(max(cadence, kind.cadence, key=list(Cadence).index), kind.is_certain)


def select_rule(kind: Volatility, certain: bool) -> Rule:
    """Return the rule for `kind`. An uncertain error is downgraded to a warning."""
    if kind.rule.severity is Severity.ERROR and not (certain and kind.is_certain):
        return rules.MAYBE_VOLATILE
    return kind.rule


def describe_effect(kind: Volatility) -> str:
    """Return the verb phrase of a finding's message, such as `may put a random value`."""
    return f"{'puts' if kind.is_certain else 'may put'} {kind.noun or _NOUNS[kind.rule]}"
