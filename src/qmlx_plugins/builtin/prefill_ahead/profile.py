"""What is known about each client, and the records in which it outlives a restart."""

import re
import threading
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from qmlx_plugins.builtin.prefill_ahead.conversation import Conversation
from qmlx_plugins.builtin.prefill_ahead.transforms.compacted_history import (
    CompactedHistory,
    Summary,
)
from qmlx_plugins.builtin.prefill_ahead.transforms.record import TransformRecord
from qmlx_plugins.builtin.records import RecordStore
from qmlx_plugins.chat.reminders import Reminder
from qmlx_plugins.store.record_files import get_record_files
from qmlx_plugins.support.text import encode_utf8

RECORD_KIND = "clients"
MAX_CLIENTS = 64
MAX_CLIENTS_WITH_CONVERSATIONS = 4  # older clients' conversations are dropped from memory
_VERSION = re.compile(r"\d+(?:\.\d+)+")


@dataclass(frozen=True)
class ClientBehavior:
    """How a client builds its next turn. The field names are stored."""

    # The fields that carry reasoning back, by whether the reply called a tool.
    reasoning_fields: dict[bool, list[str]] = field(default_factory=dict)
    keeps_interrupted: bool = False
    reminders: tuple[Reminder, ...] = ()  # what older user messages lose
    refreshes_date: bool = True  # in a conversation that continues past midnight


@dataclass(frozen=True)
class StoredProfile:
    behavior: ClientBehavior = field(default_factory=ClientBehavior)
    transforms: tuple[TransformRecord, ...] = ()


@dataclass
class ClientProfile:
    """Each field holds an immutable value, so any thread can read it.

    `qmlx_turn_ended`, whose calls never overlap, assigns the fields from `transforms` on.
    The generation thread assigns the others.
    """

    client: str  # the User-Agent without version numbers
    behavior: ClientBehavior
    transforms: tuple[TransformRecord, ...]
    conversations: tuple[Conversation, ...] = ()  # the latest turn of each, newest first
    summaries: tuple[Summary, ...] = ()  # that no request has contained yet, oldest first
    preamble_change_count: int = 0  # consecutive turns that changed the preamble

    def __post_init__(self) -> None:
        self.miss_count = 0  # consecutive wrong predictions of the next turn
        self.skipped_turn_count = 0

    def find_conversation(self, turn_uid: int) -> Conversation | None:
        return next((each for each in self.conversations if each.turn_uid == turn_uid), None)

    def find_compaction(self, summary: Summary) -> TransformRecord | None:
        """Return the transform that has followed such a `summary` before."""
        for record in self.transforms:
            rule = record.rule
            if rule.kind == "compaction" and rule.summary_transform_id == summary.transform_id:
                return record
        return None

    def find_summary_end(self, conversation: Conversation) -> int | None:
        """Return the index after the summary with which `conversation` opens, if it does."""
        rules = (each.rule for each in self.transforms if isinstance(each.rule, CompactedHistory))
        return next(filter(None, (rule.find_summary_end(conversation) for rule in rules)), None)


class ProfileStore:
    """For any thread. With no `directory`, profiles are kept in memory only."""

    def __init__(self, directory: Path | None) -> None:
        self._records = RecordStore(StoredProfile, directory, RECORD_KIND, MAX_CLIENTS)
        self._files = get_record_files(directory) if directory else None
        self._generation = 0  # of the files, when `_profiles` was last valid
        # Each profile with its last saved state. The most recently used is last.
        self._profiles: dict[str, tuple[ClientProfile, StoredProfile]] = {}
        self._lock = threading.Lock()  # never held during I/O

    def load_profile(self, user_agent: str) -> None:
        """Read the client's record if it is not in memory. This can wait for the disk."""
        client = _remove_versions(user_agent)
        with self._lock:
            self._drop_cleared_profiles()
            generation, entry = self._generation, self._profiles.get(client)
        if entry is None:
            stored = self._records.get(_get_record_key(client)) or StoredProfile()
            entry = ClientProfile(client, stored.behavior, stored.transforms), stored
        with self._lock:
            if generation == self._generation:
                self._profiles[client] = self._profiles.pop(client, entry)
            for profile, _ in list(self._profiles.values())[:-MAX_CLIENTS_WITH_CONVERSATIONS]:
                profile.conversations, profile.summaries = (), ()
            if len(self._profiles) > MAX_CLIENTS:
                del self._profiles[next(iter(self._profiles))]

    def get_profile(self, user_agent: str) -> ClientProfile:
        """Return the loaded profile, or else an empty one that is never saved."""
        client = _remove_versions(user_agent)
        with self._lock:
            self._drop_cleared_profiles()
            entry = self._profiles.get(client)
        return entry[0] if entry else ClientProfile(client, ClientBehavior(), ())

    def list_profiles(self) -> list[ClientProfile]:
        with self._lock:
            self._drop_cleared_profiles()
            return [profile for profile, _ in self._profiles.values()]

    def save_profile(self, profile: ClientProfile) -> None:
        stored = StoredProfile(profile.behavior, profile.transforms)
        with self._lock:
            self._drop_cleared_profiles()
            current, saved = self._profiles.get(profile.client, (None, None))
            if current is not profile or stored == saved:
                return
            self._profiles[profile.client] = profile, stored
        self._records.put(_get_record_key(profile.client), stored)

    def _drop_cleared_profiles(self) -> None:
        """Empty the memory after `cache clear`."""
        if self._files and self._generation != (generation := self._files.generation):
            self._profiles, self._generation = {}, generation


def _remove_versions(user_agent: str) -> str:
    return _VERSION.sub("", user_agent[:512])


def _get_record_key(client: str) -> str:
    return xxhash.xxh3_128_hexdigest(encode_utf8(client))
