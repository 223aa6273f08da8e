"""The values that hooks receive and return about checkpoints. All positions are in tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from qmlx_plugins.types.request import Message, Request
from qmlx_plugins.types.roles import Role

NEAR = 64  # a checkpoint up to this many tokens before a mark can substitute for it
TAIL_TOKENS = 44  # a checkpoint this far before a message's end survives an edit of its last words
Reason = Literal[
    "turn",  # a request created the checkpoint
    "periodic",  # to survive a crash: during a long prefill, or after an answer
    "idle",  # the checkpoint has been unused for a minute
    "leaving",  # it is about to be evicted from memory
    "shutdown",  # the server is stopping
]


class Mark(NamedTuple):
    """A request for a checkpoint."""

    position: int  # the number of prompt tokens before the checkpoint
    role: Role  # what the checkpoint is for


@dataclass(frozen=True)
class Prompt:
    """The layout of a prompt, in token positions."""

    request: Request  # the request that was rendered
    length: int  # the number of tokens in the prompt
    cached: int  # the position from which the prefill resumes
    stored: int  # the longest prefix shared with any stored prompt, restorable or not
    history_end: int  # where the generation prompt starts
    starts: list[int]  # the starts of the messages after `cached`, ascending
    question: tuple[int, int] | None  # the start and end of the latest user message
    system_end: int  # the end of the system prompt; 0 without one
    varies_at: int  # the first system line with a path, date, time or id; 0 if none or cached
    state_tokens: int  # how many tokens of KV take as many bytes as one state; 0 without a state
    earlier_questions: Sequence[tuple[int, int]] = ()  # the few before `question`, ascending
    tools_end: int = 0  # where the system text starts, if the template puts the tools first
    varying: Sequence[int] = ()  # `varies_at`, and the later lines like it
    chunk_ends: Sequence[int] = ()  # where the host's own cache would keep a state
    prefilled_ahead: bool = False  # `cached` ends a prediction, so this client leaves idle time


@dataclass(frozen=True)
class Write:
    """A checkpoint that could be written to disk now."""

    reason: Reason  # why the write is considered now
    role: Role = "progress"  # the checkpoint's role
    keyed: bool = True  # False for a host's file that no prompt can ever match
    unsaved_tokens: int = 0  # the tokens since the nearest earlier checkpoint on disk
    state_tokens: int = 0  # how many tokens of KV take as many bytes as one state
    position: int = 0  # the number of tokens before the checkpoint
    has_successor: bool = False  # the disk holds a later checkpoint that continues this one


@dataclass(eq=False, slots=True)
class Entry:
    """An eviction candidate: a checkpoint, or an unmatchable file."""

    tier: Literal["memory", "disk"]  # the tier that it would be evicted from
    nbytes: int  # the size of its state or file, without the KV that it shares
    used_at: float  # the Unix time of its last use, or that of a checkpoint that continues it
    role: Role = "boundary"  # the checkpoint's role
    position: int = 0  # the number of tokens before the checkpoint
    reach: int = 0  # on disk, the length of the longest prompt that includes it; else `position`
    reused: bool = False  # its conversation was continued, or another conversation shared it
    stale: bool = False  # its conversation is now rendered differently
    unmatchable: str = ""  # why no prompt can ever match it; empty if one can
    spare: bool = False  # redundant: an old state that is close to the previous one
    rank_class: str = ""  # for the eviction log; only the built-in `eviction` plugin sets it


@dataclass(frozen=True)
class Guess:
    """A prediction: two possible next requests. Their common prefix is prefilled.

    With no messages, it stands for the turn's own prompt.
    """

    first: list[Message] = field(default_factory=list)  # the messages of one possible request
    second: list[Message] = field(default_factory=list)  # the same, differing in the unknown part
    delay: float = 0.0  # the seconds of idle time to wait before prefilling
    # Pairs of old and new text. Each replaces its first occurrence in the rendered prompt.
    edits: list[tuple[str, str]] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None  # to render; None keeps the turn's, [] means none
    # Names a prediction of the history in another form, which is kept on disk, within a budget.
    transform: str = ""
    # With `transform`: texts, in prompt order, just before which the real request may diverge.
    split_before: list[str] = field(default_factory=list)
