"""The index of a store's files: a tree in which a KV file branches at its first new token."""

import re
import time
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import TypeVar

from qmlx_plugins.store import pruning
from qmlx_plugins.store.file_format import CheckpointFile, ModelId
from qmlx_plugins.support.tokens import Tokens, count_common_prefix
from qmlx_plugins.types import Entry

STALE_TIMESTAMP = 1.0  # the `used_at` that marks a state as stale
CLOCK_TOLERANCE_SECONDS = 5
SECONDS_PER_HOUR = 3600
LEGACY_SOURCE = re.compile(r"[0-9a-f]{32}")  # release 0.2 wrote a bare digest
T = TypeVar("T")


@dataclass
class DiskMatch:
    """The part of a prompt that the disk holds."""

    length: int  # the number of tokens whose KV is on disk
    kv: list[tuple[CheckpointFile, int]]  # each file, and the position up to which it matches
    states: list[CheckpointFile]  # shortest first

    def get_last_state_end(self) -> int:
        return self.states[-1].end if self.states else 0


class DiskIndex:
    """The tree of files, built from their headers alone. It never accesses the disk."""

    def __init__(self, files: Iterable[CheckpointFile] = ()) -> None:
        self.files: dict[str, CheckpointFile] = {}
        self.unmatchable_files: dict[CheckpointFile, str] = {}  # with the reason for each
        self.nbytes = 0
        self._roots: dict[str, CheckpointFile] = {}
        self._by_link_name: dict[str, CheckpointFile] = {}  # KV files in the tree
        for file in sorted(files, key=attrgetter("start")):
            self.add_file(file)

    def add_file(self, file: CheckpointFile, unmatchable_reason: str = "") -> None:
        """Link `file` into the tree, or list it as unmatchable if it has a reason or no parent."""
        if existing := self.files.get(file.name):
            self.remove_file(existing)
        self.files[file.name] = file
        self.nbytes += file.nbytes
        file.parent_file, file.children, file.states = None, {}, {}
        if not unmatchable_reason and file.parent:
            parent_file = self._by_link_name.get(file.parent)
            unmatchable_reason = (
                "its KV is gone"
                if parent_file is None or parent_file in self.unmatchable_files
                else ""
            )
        elif not unmatchable_reason:
            if file.model_id.key not in self._roots:
                self._roots[file.model_id.key] = CheckpointFile(file.model_id)
            parent_file = self._roots[file.model_id.key]
        if unmatchable_reason or parent_file is None:
            self.unmatchable_files[file] = unmatchable_reason
            return
        if file.is_state:
            linked_file = parent_file.states.setdefault(file.end, file)
        else:
            linked_file = parent_file.children.setdefault((file.start, int(file.tokens[0])), file)
        if linked_file is file:
            file.parent_file = parent_file
            if not file.is_state:
                self._by_link_name[file.link_name] = file
        else:
            self.unmatchable_files[file] = "it is a duplicate"

    def remove_file(self, file: CheckpointFile) -> None:
        """Remove `file` from the index. Its descendants become unmatchable."""
        if self.files.get(file.name) is not file:
            return
        del self.files[file.name]
        self.nbytes -= file.nbytes
        self.unmatchable_files.pop(file, None)
        if self._by_link_name.get(file.link_name) is file:
            del self._by_link_name[file.link_name]
        if file.parent_file and file.is_state:
            del file.parent_file.states[file.end]
        elif file.parent_file:
            del file.parent_file.children[file.start, int(file.tokens[0])]
        orphans = [*file.children.values(), *file.states.values()]
        for orphan in orphans:
            orphans += [*orphan.children.values(), *orphan.states.values()]
            orphan.parent_file, orphan.children, orphan.states = None, {}, {}
            self.unmatchable_files[orphan] = "its KV is gone"

    def has_model(self, key: str) -> bool:
        return key in self._roots

    def match_prefix(self, model_id: ModelId, tokens: Tokens) -> DiskMatch:
        match, file = DiskMatch(0, [], []), self._roots.get(model_id.key)
        while file and match.length < len(tokens):
            if file := file.children.get((match.length, int(tokens[match.length]))):
                match.length += count_common_prefix(file.tokens, tokens[match.length :])
                match.kv.append((file, match.length))
                match.states += [
                    file.states[end] for end in sorted(file.states) if end <= match.length
                ]
        return match

    def get_token_segments(self, state: CheckpointFile) -> list[Tokens]:
        """Return the tokens of the prompt that ends at `state`, one segment per KV file."""
        segments, file, end = [], state.parent_file, state.end
        while file and file.parent_file:
            segments.append(file.tokens[: end - file.start])
            file, end = file.parent_file, file.start
        return segments[::-1]

    def build_lineage(self) -> dict[CheckpointFile, CheckpointFile | None]:
        """Map each state to the previous state of its prompt. Ancestors come first."""
        lineage: dict[CheckpointFile, CheckpointFile | None] = {}
        stack: list[tuple[CheckpointFile, CheckpointFile | None]] = [
            (root, None) for root in self._roots.values()
        ]
        while stack:
            file, inherited = stack.pop()
            positions = sorted(file.states)
            chain = [inherited, *(file.states[position] for position in positions)]
            lineage.update((state, previous) for previous, state in pairwise(chain) if state)
            for (start, _), child in file.children.items():
                stack.append((child, chain[bisect_right(positions, start)]))
        return lineage

    def list_entries(self, loaded_models: Iterable[ModelId] = ()) -> dict[Entry, CheckpointFile]:
        """Return every eviction candidate. `loaded_models` are known to have current weights."""
        replaced_keys = self._find_replaced_models(loaded_models)
        state_entries: dict[CheckpointFile, Entry] = {}
        lineage = self.build_lineage()
        redundant = pruning.find_redundant_states(lineage)
        for state in lineage:
            state_entries[state] = Entry(
                "disk",
                state.nbytes,
                state.used_at,
                state.role,
                state.end,
                state.end,
                state.reused,
                unmatchable="its weights were replaced"
                if state.model_id.key in replaced_keys
                else "",
            )
        for state, previous in reversed(lineage.items()):
            entry = state_entries[state]
            entry.stale, entry.spare = entry.used_at <= STALE_TIMESTAMP, state in redundant
            if previous:
                state_entries[previous].used_at = max(
                    state_entries[previous].used_at, entry.used_at
                )
                state_entries[previous].reach = max(state_entries[previous].reach, entry.reach)
                state_entries[previous].reused |= entry.reused
        unmatchable = dict(self.unmatchable_files)
        for file in self.files.values():
            if file.parent_file and not (file.is_state or file.children or file.states):
                unmatchable[file] = "no state follows it"
        entries = {
            Entry("disk", file.nbytes, file.used_at, position=file.end, unmatchable=reason): file
            for file, reason in unmatchable.items()
        }
        return entries | {entry: state for state, entry in state_entries.items()}

    def _find_replaced_models(self, loaded_models: Iterable[ModelId]) -> set[str]:
        """Return the model keys whose source now holds other weights.

        The current weights are those loaded, or else those used last. Both the arrays and their
        files must differ: settings change the arrays that a host builds from the same files, and a
        new download changes the files of the same arrays. A legacy id cannot distinguish weights
        from settings, so it never counts as replaced.
        """
        linked = sorted(
            (file for file in self.files.values() if file.parent_file), key=attrgetter("used_at")
        )
        model_ids = [file.model_id for file in linked]
        digests_by_source = {
            model.source: model.weights.split(":") for model in (*model_ids, *loaded_models)
        }
        current_arrays = {digests[0] for digests in digests_by_source.values()}

        def is_matchable(model_id: ModelId) -> bool:
            digests = model_id.weights.split(":")
            has_same_files = digests[-1] == digests_by_source[model_id.source][-1]
            is_legacy = LEGACY_SOURCE.fullmatch(model_id.source) is not None
            return digests[0] in current_arrays or has_same_files or is_legacy

        matchable_keys = {model_id.key for model_id in set(model_ids) if is_matchable(model_id)}
        return {model_id.key for model_id in model_ids} - matchable_keys


def fix_future_timestamps(timestamps: dict[T, float]) -> dict[T, float]:
    """Return a replacement for each future timestamp: an hour ago, in the same order.

    After the clock is set back, those items would otherwise outrank every new checkpoint.
    """
    now = time.time()
    future = sorted(
        {
            timestamp
            for timestamp in timestamps.values()
            if timestamp > now + CLOCK_TOLERANCE_SECONDS
        }
    )
    replacements = {
        timestamp: now - SECONDS_PER_HOUR + index / len(future)
        for index, timestamp in enumerate(future)
    }
    return {
        item: replacements[timestamp]
        for item, timestamp in timestamps.items()
        if timestamp in replacements
    }


def select_evictions(
    candidates: Iterable[CheckpointFile], nbytes: float, protected: set[CheckpointFile]
) -> list[CheckpointFile]:
    """Return the first `candidates` that free `nbytes`, skipping the `protected` files.

    A KV file is included right after the last file that depends on it.
    """
    files_to_delete: list[CheckpointFile] = []
    dependent_counts: dict[CheckpointFile, int] = {}
    for file in candidates:
        if nbytes <= 0:
            break
        while file not in protected:
            files_to_delete.append(file)
            nbytes -= file.nbytes
            parent_file = file.parent_file
            if parent_file is None or parent_file.parent_file is None:
                break
            initial_count = len(parent_file.children) + len(parent_file.states)
            dependent_counts[parent_file] = dependent_counts.get(parent_file, initial_count) - 1
            if dependent_counts[parent_file]:
                break
            file = parent_file
    return files_to_delete
