"""Joins the renderings of one conversation, which share no checkpoint, into one group."""

import functools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from qmlx_plugins.store import inventory
from qmlx_plugins.store.index import DiskIndex
from qmlx_plugins.store.inventory import Group

NGRAM_LENGTH = 8  # tokens
MIN_OVERLAP = 0.5  # of the shorter rendering's n-grams
MAX_COMPARISONS = 16  # for each rendering, with the most recently used conversations
HASH_MULTIPLIER = 0x100000001B3


def list_conversations(index: DiskIndex) -> list[Group]:
    """Return `inventory.list_groups`, merged to one group per conversation, in the same order.

    A changed preamble, another lane and a prediction each give another rendering. A system prompt
    that only a conversation's earlier renderings use counts as part of that conversation.
    """
    groups = inventory.list_groups(index)
    owners = _find_owners(index, [group for group in groups if group.kind == "conversation"])
    dependents: dict[Group, set[Group]] = defaultdict(set)
    for rendering, conversation in owners.items():
        for ancestor in get_ancestors(rendering):
            dependents[ancestor].add(conversation)
    for group, (conversation, *others) in dependents.items():
        is_current = group in get_ancestors(conversation)
        if group.kind == "system prompt" and not others and not is_current:
            owners[group] = conversation
    for group, conversation in owners.items():
        if group is not conversation:
            conversation.members += group.members
            conversation.nbytes += group.nbytes
    for group in groups:
        parents = (owners.get(ancestor, ancestor) for ancestor in get_ancestors(group))
        group.parent = next((parent for parent in parents if parent is not owners.get(group)), None)
    return [group for group in groups if owners.get(group, group) is group]


def get_ancestors(group: Group) -> Iterator[Group]:
    visited = {group}
    while group.parent and group.parent not in visited:
        visited.add(group := group.parent)
        yield group


def _find_owners(index: DiskIndex, renderings: list[Group]) -> dict[Group, Group]:
    """Map each of `renderings` to the most recently used one of its conversation."""

    @functools.lru_cache(2 * MAX_COMPARISONS)
    def hash_ngrams(group: Group) -> NDArray[np.uint64]:
        last_state = max(group.members, key=lambda state: state.end)
        start = max(state.end for state in group.parent.members) if group.parent else 0
        tokens = np.concatenate(index.get_token_segments(last_state))[start:].astype(np.uint64)
        hashes = np.zeros(max(0, len(tokens) - NGRAM_LENGTH + 1), np.uint64)
        for offset in range(NGRAM_LENGTH):
            hashes = hashes * HASH_MULTIPLIER + tokens[offset : offset + len(hashes)]
        return np.unique(hashes)

    def is_overlapping(first: Group, second: Group) -> bool:
        shorter, longer = sorted([hash_ngrams(first), hash_ngrams(second)], key=len)
        common = np.intersect1d(shorter, longer, assume_unique=True)
        return len(common) > MIN_OVERLAP * len(shorter)

    owners: dict[Group, Group] = {}
    by_opening: dict[str, list[Group]] = defaultdict(list)
    for group in sorted(renderings, key=lambda group: not group.label.first_question):
        candidates = by_opening[group.label.first_question][:MAX_COMPARISONS]
        owners[group] = next(
            (candidate for candidate in candidates if is_overlapping(candidate, group)), group
        )
        if owners[group] is group and group.label.first_question:
            by_opening[group.label.first_question].append(group)
            by_opening[""].append(group)  # a prediction has no label, so it may belong to any
    return owners
