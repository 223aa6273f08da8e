"""Groups a store's files by conversation, and implements the `cache` commands that change them."""

import copy
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from qmlx_plugins.store import file_format
from qmlx_plugins.store.disk import DiskTier
from qmlx_plugins.store.file_format import NO_LABEL, CheckpointFile, CorruptFileError, Label
from qmlx_plugins.store.index import DiskIndex, select_evictions
from qmlx_plugins.store.record_files import RecordFile
from qmlx_plugins.types import Role
from qmlx_plugins.types.roles import get_role_properties

Kind = Literal["pinned", "system prompt", "conversation", "unmatchable"]
SHARED_KINDS: dict[str, Kind] = {"pinned": "pinned", "system": "system prompt"}
ID_LENGTH = 8


@dataclass(eq=False)
class Group:
    """A shared prompt, a conversation with its branches, or files unmatchable for one reason."""

    kind: Kind
    members: list[CheckpointFile] = field(default_factory=list)  # states, unless it is unmatchable
    nbytes: int = 0  # a KV file is counted in the first group that needs it
    parent: "Group | None" = None
    unmatchable_reason: str = ""
    label: Label = NO_LABEL  # of the last member that has one

    def add_state(self, state: CheckpointFile, counted: set[CheckpointFile]) -> None:
        """Add `state`, and the size of each file that it needs and `counted` does not yet hold."""
        self.members.append(state)
        file = state
        while file.parent_file and file not in counted:
            counted.add(file)
            self.nbytes += file.nbytes
            file = file.parent_file

    @property
    def id(self) -> str:
        return self.members[0].name[:ID_LENGTH]

    @property
    def used_at(self) -> float:
        return max(max(file.used_at, file.created_at) for file in self.members)


def list_groups(index: DiskIndex) -> list[Group]:
    """Assign each file to one group. The most recently used come first, the unmatchable last."""
    unmatchable = _group_unmatchable(index)
    counted = {file for group in unmatchable for file in group.members}
    usable: list[Group] = []
    group_by_state: dict[CheckpointFile | None, Group | None] = {}
    lineage = {
        state: previous for state, previous in index.build_lineage().items() if state not in counted
    }
    enclosing_prompts = _find_shared_prompt_states(lineage)
    for state, previous in lineage.items():
        kind, group = SHARED_KINDS.get(state.role, "conversation"), group_by_state.get(previous)
        if state not in enclosing_prompts:
            if not (
                group and kind == group.kind == "conversation" and _has_same_opening(group, state)
            ):
                usable.append(group := Group(kind, parent=group))
            group.add_state(state, counted)
            group.label = state.label if any(state.label) else group.label
        group_by_state[state] = group
    for state, prompt in enclosing_prompts.items():
        if group := group_by_state[prompt]:
            group.add_state(state, counted)
    return sorted(usable, key=lambda group: -group.used_at) + unmatchable


def group_records(disk: DiskTier) -> dict[str, list[RecordFile]]:
    """Return the plugins' records, by kind."""
    kinds: dict[str, list[RecordFile]] = {}
    for file in sorted(disk.records.list_files()):
        kinds.setdefault(file.kind, []).append(file)
    return kinds


def _find_shared_prompt_states(
    lineage: dict[CheckpointFile, CheckpointFile | None],
) -> dict[CheckpointFile, CheckpointFile]:
    """Map each unshared state inside a shared prompt to the state at that prompt's end."""
    enclosing_prompts: dict[CheckpointFile, CheckpointFile] = {}
    for state, previous in reversed(lineage.items()):
        end = state if get_role_properties(state.role).is_shared else enclosing_prompts.get(state)
        if end and previous and not get_role_properties(previous.role).is_shared:
            enclosing_prompts[previous] = end
    return enclosing_prompts


def _has_same_opening(group: Group, state: CheckpointFile) -> bool:
    return len({group.label.first_question, state.label.first_question} - {""}) < 2


def _group_unmatchable(index: DiskIndex) -> list[Group]:
    reasons = {
        file: entry.unmatchable for entry, file in index.list_entries().items() if entry.unmatchable
    }
    groups: dict[str, Group] = {}
    reason = ""
    for file in include_exclusive_kv(reasons):
        reason = reasons.get(file, reason)  # a KV file follows its last dependent file
        group = groups.setdefault(reason, Group("unmatchable", unmatchable_reason=reason))
        group.members.append(file)
        group.nbytes += file.nbytes
    return list(groups.values())


def include_exclusive_kv(files: Iterable[CheckpointFile]) -> list[CheckpointFile]:
    """Return `files`, and the KV files that no other file needs."""
    return select_evictions(dict.fromkeys(files), math.inf, set())


def find_prunable_files(index: DiskIndex, unused_since: float) -> list[CheckpointFile]:
    """Return the unmatchable files, and the unpinned files last used before `unused_since`."""
    return include_exclusive_kv(
        file
        for entry, file in index.list_entries().items()
        if entry.unmatchable or (entry.role != "pinned" and entry.used_at < unused_since)
    )


def unpin_state(disk: DiskTier, state: CheckpointFile) -> None:
    """Rewrite a pinned state with the role `system`. Call within `lock_for_write`."""
    rewrite_state(disk, state, "system", state.label)


def rewrite_state(disk: DiskTier, state: CheckpointFile, role: Role, label: Label) -> None:
    """Rewrite a state's file with this `role` and `label`. Call within `lock_for_write`."""
    replacement = copy.copy(state)
    replacement.role, replacement.label = role, label
    with suppress(CorruptFileError):  # then it is only deleted
        key, payload = file_format.read_payload(disk.directory, state)
        file_format.write_file(disk.directory, replacement, key, [payload])
    disk.delete_files([state])
