"""The finding types that readers, plugin rules and output formats share."""

from dataclasses import dataclass

from qmlx_plugins.chat.rules import Cadence, Rule


@dataclass(frozen=True)
class PromptText:
    """A prompt that is passed to a plugin rule. `role` is None if the file does not state it."""

    path: str
    text: str
    role: str | None


@dataclass(frozen=True)
class Match:
    """A plugin rule's result: a span of `PromptText.text` and a message."""

    start: int
    end: int
    message: str
    cadence: Cadence = Cadence.SOMETIMES


@dataclass(frozen=True)
class Evidence:
    """The differing text of two recorded turns, and the total cost of that cause."""

    old_text: str
    new_text: str
    turns: int
    read_again: int
    unit: str
    append_only_saves: int = 0  # of `read_again`


@dataclass(frozen=True)
class Finding:
    """A rule violation. `line` and `column` start at 1, and `span` indexes `excerpt`."""

    rule: Rule
    path: str
    line: int
    column: int
    message: str
    cadence: Cadence
    excerpt: str
    span: tuple[int, int]
    fix: str
    setting: str | None = None
    evidence: Evidence | None = None
