"""Estimates what `append_only` would have saved if it had been on."""

from collections.abc import Iterator
from itertools import product

from qmlx_plugins.chat import change_notices
from qmlx_plugins.chat.divergence.cost import count_retained_history
from qmlx_plugins.chat.divergence.history import find_first_difference
from qmlx_plugins.chat.divergence.result import Divergence
from qmlx_plugins.chat.messages import Chat, ParsedMessage, parse_arguments
from qmlx_plugins.chat.preamble import MAX_CONTEXT_MESSAGES, Preamble, iterate_preamble_splits

History = tuple[ParsedMessage, ...]


def estimate_avoidable_fraction(old: Chat, new: Chat, divergence: Divergence) -> float:
    """Return the fraction of `divergence.lost_characters` that `append_only` would have saved.

    The change notice is still prefilled, and so is everything after an edit to the history.
    """
    total_size = new.count_characters_from(0)
    if (
        divergence.role == "template"
        or not divergence.lost_characters
        or total_size < change_notices.MIN_SHARED_CHARACTERS
    ):
        return 0.0
    splits = (_iterate_splits(chat, with_tools=old.tools != new.tools) for chat in (old, new))
    for (old_preamble, before), (new_preamble, after) in product(*splits):
        if before[0] == after[0] and (old_preamble != new_preamble or old.tools != new.tools):
            break
    else:
        return 0.0
    shared_count = find_first_difference(before, after)
    shared_size = sum(message.size for message in before[:shared_count])
    if shared_size < change_notices.MIN_SHARED_CHARACTERS or not change_notices.is_similar_preamble(
        old_preamble, new_preamble
    ):
        return 0.0
    notice_size = sum(
        map(len, change_notices.describe_changes(old_preamble, old_preamble, new_preamble))
    )
    max_notice_size = change_notices.MAX_NOTICE_FRACTION * (
        total_size + sum(len(tool.definition) for tool in old.tools)
    )
    if notice_size > min(change_notices.MAX_NOTICE_CHARACTERS, max_notice_size):
        return 0.0
    retained_size = count_retained_history(before[shared_count:], after[shared_count:])
    return max(0.0, 1 - (notice_size + retained_size) / divergence.lost_characters)


def get_opening_context(chat: Chat) -> History:
    """Return the leading history messages that hold context added by the client."""
    for preamble, _ in _iterate_splits(chat, with_tools=False):
        return chat.history[: len(preamble.context) + bool(preamble.leading_blocks)]
    return ()


def _iterate_splits(chat: Chat, *, with_tools: bool) -> Iterator[tuple[Preamble, History]]:
    opening = chat.system + chat.history[: MAX_CONTEXT_MESSAGES + 3]
    messages = [{"role": message.role, "content": message.text} for message in opening]
    tools = [parse_arguments(tool.definition) for tool in chat.tools if with_tools]
    for preamble, (question, *_) in iterate_preamble_splits(messages, tools):
        first, *remainder = chat.history[len(preamble.context) :]
        yield preamble, (first._replace(text=question["content"]), *remainder)
