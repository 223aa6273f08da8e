"""Plans and performs `cache clear`: deletes files, and removes cleared text from shared ones."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from qmlx_plugins.store import file_format, inventory
from qmlx_plugins.store.clear_log import ClearEvent, compute_conversation_tag
from qmlx_plugins.store.conversations import get_ancestors
from qmlx_plugins.store.disk import DiskTier
from qmlx_plugins.store.file_format import CheckpointFile, CorruptFileError
from qmlx_plugins.store.index import DiskIndex
from qmlx_plugins.store.inventory import Group
from qmlx_plugins.store.record_files import RecordFile
from qmlx_plugins.support.tokens import Tokens

MASKED_TOKEN = np.iinfo(np.int64).min  # matches no prompt


@dataclass
class ClearPlan:
    """The changes that one `cache clear` makes to a store."""

    event: ClearEvent
    checkpoint_files: list[CheckpointFile]
    records: list[RecordFile]
    # KV files that other prompts need only up to a position, with that position.
    truncations: dict[CheckpointFile, int] = field(default_factory=dict)
    relabeled_states: list[CheckpointFile] = field(default_factory=list)


def plan_total_clear(disk: DiskTier) -> ClearPlan:
    event = ClearEvent.create(is_total=True)
    return ClearPlan(event, list(disk.index.files.values()), disk.records.list_files())


def plan_partial_clear(disk: DiskTier, groups: Sequence[Group], kinds: Sequence[str]) -> ClearPlan:
    """Plan to delete `groups` and the records of `kinds`."""
    index = disk.index
    states = _select_states(index, groups)
    tags = {_get_tag(state) for state in states} - {""}
    unmatchable = [file for group in groups if group.unmatchable_reason for file in group.members]
    if states:  # a file that belongs to no checkpoint may be a remnant of these conversations
        unmatchable += [
            file
            for entry, file in index.list_entries().items()
            if entry.unmatchable
            and (not (file.parent_file and file.is_state) or _get_tag(file) in tags)
        ]
    deleted = inventory.include_exclusive_kv([*states, *unmatchable])
    deleted_set = set(deleted)
    remaining = [state for state in index.build_lineage() if state not in deleted_set]
    needed_ends = _find_needed_ends(remaining)
    prefixes = [_get_exclusive_prefix(index, state, needed_ends) for state in states]
    remaining_tags = {_get_tag(state) for state in remaining} - tags - {""}
    records = [
        record
        for record in disk.records.list_files()
        if record.kind in kinds
        or (states and not disk.records.belongs_to(record, remaining_tags, excluded_tags=tags))
    ]
    cleared_kv = _find_needed_ends(states)
    return ClearPlan(
        ClearEvent.create(is_total=False, prefixes=filter(len, prefixes), tags=tags),
        deleted,
        records,
        {
            file: end
            for file, end in needed_ends.items()
            if file in cleared_kv and (file.tokens[end - file.start :] != MASKED_TOKEN).any()
        },
        [
            state
            for state in _find_ancestors(index, states) - deleted_set
            if _get_tag(state) in tags
        ],
    )


def execute_plan(disk: DiskTier, plan: ClearPlan) -> None:
    """Call with the checkpoint lock and the record lock held since before the plan was made."""
    disk.delete_files(plan.checkpoint_files)  # first, which frees space on a full disk
    disk.records.delete_files(plan.records)
    disk.records.clear_log.append_event(plan.event)
    for state in plan.relabeled_states:
        inventory.rewrite_state(disk, state, state.role, state.label.strip_questions())
    for file, end in plan.truncations.items():
        with suppress(CorruptFileError):  # then it is only deleted
            _write_truncated_kv(disk, file, end)
        disk.delete_files([file])


def _select_states(index: DiskIndex, groups: Sequence[Group]) -> list[CheckpointFile]:
    """Return the states that hold the text of `groups`, except those that another group shares."""
    lineage = index.build_lineage()
    groups = [group for group in groups if not group.unmatchable_reason]
    # Whatever continues a shared prompt contains it.
    selected = {group.members[0] for group in groups if group.kind != "conversation"}
    for state, previous in lineage.items():
        if previous in selected:
            selected.add(state)
    selected.update(state for group in groups for state in group.members)

    # Also deleted, unless a remaining state continues them: the conversation's system prompts,
    # and predictions, which render a conversation in another form and have no label.
    ancestors = [
        ancestor
        for group in groups
        if group.kind == "conversation"
        for ancestor in get_ancestors(group)
    ]
    optional = {
        state
        for ancestor in ancestors
        if ancestor.kind == "system prompt"
        for state in ancestor.members
    }
    if any(any(state.label) for state in selected):
        optional.update(
            state for state in lineage if not any(state.label) and state.role != "pinned"
        )
    selected |= optional - _find_ancestors(index, lineage.keys() - selected - optional)
    return [state for state in lineage if state in selected]


def _get_tag(state: CheckpointFile) -> str:
    return compute_conversation_tag(state.label)


def _find_ancestors(index: DiskIndex, states: Iterable[CheckpointFile]) -> set[CheckpointFile]:
    lineage, ancestors = index.build_lineage(), set[CheckpointFile]()
    for state in states:
        previous = lineage[state]
        while previous and previous not in ancestors:
            ancestors.add(previous)
            previous = lineage[previous]
    return ancestors


def _find_needed_ends(states: Iterable[CheckpointFile]) -> dict[CheckpointFile, int]:
    """Map each KV file under `states` to the position up to which they need it."""
    ends: dict[CheckpointFile, int] = {}
    for state in states:
        file, end = state.parent_file, state.end
        while file and file.parent_file and ends.get(file, -1) < end:
            ends[file] = end
            file, end = file.parent_file, file.start
    return ends


def _get_exclusive_prefix(
    index: DiskIndex, state: CheckpointFile, needed_ends: dict[CheckpointFile, int]
) -> Tokens:
    """Return the shortest prefix of the state's prompt that no remaining prompt has, if any."""
    tokens = np.concatenate(index.get_token_segments(state))
    match = index.match_prefix(state.model_id, tokens)
    shared_length = max(min(needed_ends.get(file, 0), end) for file, end in match.kv)
    return tokens[: shared_length + 1 if shared_length < len(tokens) else 0]


def _write_truncated_kv(disk: DiskTier, file: CheckpointFile, end: int) -> None:
    """Write a replacement for `file` without the tokens from position `end` on."""
    payload, token_count = file_format.read_payload(disk.directory, file)[1], end - file.start
    replacement = copy.copy(file)
    replacement.replaces, tokens = file.link_name, file.tokens.astype("<i8")
    if file.row_bytes:
        replacement.end, tokens, segments = end, tokens[:token_count], []
        for row_bytes in file.row_bytes:
            segments.append(payload[: row_bytes * token_count])
            payload = payload[row_bytes * len(file.tokens) :]
    else:  # an older file does not say where its heads start, so only its tokens can be removed
        tokens[token_count:], segments = MASKED_TOKEN, [payload]
    file_format.write_file(disk.directory, replacement, tokens.tobytes(), segments)
