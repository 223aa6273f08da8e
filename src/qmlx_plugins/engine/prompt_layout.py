"""Finds the messages of a request in its rendered prompt.

A position found here only determines where a checkpoint is saved, never the model's input.
"""

import re
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

from qmlx_plugins.chat.messages import SYSTEM_ROLES, extract_text
from qmlx_plugins.engine.tokenization import EncodedText, IncrementalEncoder
from qmlx_plugins.support.errors import log
from qmlx_plugins.support.tokens import Tokens, count_common_prefix
from qmlx_plugins.types import Guess, Message, Prompt, Request

HEADER_TOKENS = 8  # the maximum that a template puts between an added token and a message's text
MAX_QUESTIONS = 4  # how many of the latest user messages are located
LINE_CHARACTERS = 80  # a checkpoint goes at the start of a line, or this far before the value
VARYING_PATTERN = re.compile(
    r"""today's\ date | current\ (?:date|time) | today\ is | working\ dir | \bcwd\b | \bdate:
    | (?<![\w.])/(?:Users|home|root|Volumes|private|var|tmp|mnt|work\w*)/\w | \b[a-z]:\\\w
    | \b\d{4}[-/]\d\d?[-/]\d\d? | \b\d\d?[/.]\d\d?[/.]\d{4}\b | \b\d\d?:\d\d\b
    | \b(?:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]{0,6}\ (?:\d\d?,?\ )?\d{4}\b
    | \b(?=[a-f]{0,7}\d)[\da-f]{8,64}\b | (?<![a-z])id["']?[:=]""",
    re.IGNORECASE | re.VERBOSE,
)
# Used only if VARYING_PATTERN has no match: the examples in real system prompts have many paths.
ANY_PATH = re.compile(r"(?<![\w./:<])~?/[\w.-]{1,64}/\w")


Tools = list[dict[str, Any]]


class Renderer(Protocol):
    def __call__(self, messages: list[Message], tools: Tools | None, /) -> str:
        """Render as the host would. With `tools` None, use the turn's. For any thread."""


@dataclass
class Rendering:
    """A rendered chat prompt, with the encoder and renderer for variants of it."""

    encoder: IncrementalEncoder
    encoded: EncodedText
    history_end: int  # in characters: where the generation prompt begins
    render: Renderer | None  # None where the text is not the whole prompt


def encode_prediction(
    rendering: Rendering | None, prediction: Guess
) -> tuple[Rendering, Tokens] | None:
    """Return the rendering of `prediction.first`, and the tokens that `second` shares with it."""
    if not (rendering and rendering.render):
        return None
    try:
        texts = [
            rendering.render(messages, prediction.tools)
            for messages in (prediction.first, prediction.second)
        ]
    except Exception as error:  # a template may raise anything
        log.debug("the template rejects a predicted prompt: %s", type(error).__name__)
        return None
    for old, new in prediction.edits:
        texts = [text.replace(old, new, 1) for text in texts]
    first, second = map(rendering.encoder.encode, texts)
    end = find_message_boundary(first.anchors, count_common_prefix(first.tokens, second.tokens))
    return Rendering(rendering.encoder, first, len(first.text), None), first.tokens[:end]


def find_message_boundary(anchors: Tokens, position: int) -> int:
    """Return a boundary near `position` whose prefix does not depend on the message's text."""
    opening = anchors[: anchors.searchsorted(position)][-1:] + 1
    return int(opening[0]) if any(position - opening <= HEADER_TOKENS) else max(0, position - 1)


def compute_layout(
    request: Request,
    tokens: Tokens,
    rendering: Rendering | None,
    cached: int,
    stored: int,
    state_tokens: int,
) -> Prompt:
    """Locate the parts of a prompt in token positions, for `qmlx_plan_checkpoints`.

    `cached` is the restored length, and `stored` the longest common prefix with a stored prompt.
    Without `rendering`, no message is located.
    """
    history_end, tools_end, system_end = len(tokens) - 1, 0, 0
    varying: list[int] = []
    starts: list[int] = []
    questions: list[tuple[int, int]] = []
    if rendering:
        locator = _MessageLocator(rendering)
        history_end = min(history_end, locator.get_token_position(rendering.history_end))
        tools_end, system_end, varying = locator.locate_system(request.messages, cached)
        starts, questions = locator.locate_messages(request.messages, cached)
    return Prompt(
        request,
        len(tokens),
        cached,
        stored,
        history_end,
        starts,
        questions[-1] if questions else None,
        system_end,
        varying[0] if varying else 0,
        state_tokens,
        questions[:-1],
        tools_end,
        varying,
    )


class _MessageLocator:
    def __init__(self, rendering: Rendering) -> None:
        self._rendering = rendering
        self._text, self._anchors = rendering.encoded.text, rendering.encoded.anchors
        # Without offsets each position costs an encoding, so fewer positions are located.
        self._has_offsets = rendering.encoded.offsets is not None

    def get_token_position(self, character: int) -> int:
        return self._rendering.encoder.get_token_position(self._rendering.encoded, character)

    def locate_system(self, messages: list[Message], cached: int) -> tuple[int, int, list[int]]:
        """Return the starts of the system text, of the conversation and of each varying line."""
        begin = end = 0
        for message in messages:
            text = extract_text(message.get("content"), "").strip()
            text_start = self._text.find(text, end)
            if message.get("role") not in SYSTEM_ROLES:
                end = max(text_start, end)
                if cached >= (system_end := self._find_message_start(end)):
                    return 0, system_end, []
                return (
                    max(0, self.get_token_position(begin) - 1),
                    system_end,
                    self._find_varying_lines(begin, end),
                )
            if text_start >= 0:
                begin, end = begin or text_start, text_start + len(text)
        return 0, 0, []

    def locate_messages(
        self, messages: list[Message], cached: int
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the message starts after `cached`, and the latest user messages' ranges."""
        starts: list[int] = []
        questions: list[tuple[int, int]] = []
        search_end = self._rendering.history_end
        collects_starts = self._has_offsets
        max_questions = MAX_QUESTIONS if self._has_offsets else 1
        for message in reversed(messages):
            role, text = message.get("role"), extract_text(message.get("content"), "").strip()
            text_start = (
                self._text.rfind(text, 0, search_end) if text and role in ("user", "tool") else -1
            )
            if text_start < 0:
                continue
            search_end = text_start
            if collects_starts:
                start = self._find_message_start(text_start)
                collects_starts = start > cached
                if collects_starts:
                    starts.append(start)
            if role == "user" and len(questions) < max_questions:
                questions.append(
                    (
                        self._find_message_start(text_start),
                        self._find_message_end(text_start + len(text)),
                    )
                )
            if len(questions) == max_questions and not collects_starts:
                break
        return starts[::-1], questions[::-1]

    def _find_varying_lines(self, begin: int, end: int) -> list[int]:
        pattern = VARYING_PATTERN if VARYING_PATTERN.search(self._text, begin, end) else ANY_PATH
        line_starts = dict.fromkeys(
            self._find_line_start(match.start())
            for match in pattern.finditer(self._text, begin, end)
        )
        return [
            self.get_token_position(line)
            for line in islice(line_starts, None if self._has_offsets else 1)
        ]

    def _find_line_start(self, character: int) -> int:
        """Return the start of the line, at most `LINE_CHARACTERS` before `character`."""
        earliest = max(0, character - LINE_CHARACTERS)
        return max(earliest, self._text.rfind("\n", earliest, character) + 1)

    def _find_message_start(self, character: int) -> int:
        return find_message_boundary(self._anchors, self.get_token_position(character))

    def _find_message_end(self, character: int) -> int:
        """Return the position just before the added token that opens the next message."""
        position = self.get_token_position(character)
        following = self._anchors[self._anchors.searchsorted(position) :][1:2]
        return int(following[0]) if any(following - position <= HEADER_TOKENS) else position
