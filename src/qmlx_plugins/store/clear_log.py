"""The log of `cache clear` events, which stops running servers from rewriting cleared prompts."""

import threading
import uuid
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import orjson
import xxhash

from qmlx_plugins.store import directories
from qmlx_plugins.store.file_format import Label
from qmlx_plugins.support.text import encode_utf8
from qmlx_plugins.support.tokens import Tokens
from qmlx_plugins.support.worker_pool import WorkerPool, WorkerTimeoutError

FILENAME = "cleared"
MAX_EVENTS = 64
POLL_TIMEOUT_SECONDS = 0.25
_workers = WorkerPool("qmlx-clear-log")


class ClearEvent(NamedTuple):
    """What one `cache clear` deleted. It holds digests only, never prompt text."""

    id: str
    is_total: bool
    prefixes: list[tuple[int, str]]  # the length and digest of a prefix of each deleted prompt
    conversation_tags: list[str]

    @classmethod
    def create(
        cls, *, is_total: bool, prefixes: Iterable[Tokens] = (), tags: Iterable[str] = ()
    ) -> "ClearEvent":
        digests = {(len(prefix), _hash_tokens(prefix)) for prefix in prefixes}
        return cls(uuid.uuid4().hex, is_total, sorted(digests), sorted(tags))

    def matches_prompt(self, tokens: Tokens | None, tag: str) -> bool:
        """Return whether this event deleted the prompt `tokens`, or the conversation with `tag`."""
        if self.is_total or tag in self.conversation_tags:
            return True
        return tokens is not None and any(
            _hash_tokens(tokens[:length]) == digest for length, digest in self.prefixes
        )


def compute_conversation_tag(label: Label) -> str:
    """Return a digest of the first user message, or "" if `label` quotes none."""
    return (
        xxhash.xxh3_64_hexdigest(encode_utf8(label.first_question)) if label.first_question else ""
    )


class ClearLog:
    """Thread-safe. `read_events` and `append_event` access the disk without a timeout."""

    def __init__(self, store_directory: Path) -> None:
        self.events: list[ClearEvent] = []  # all that this process has read; append-only
        self._path = store_directory / directories.STORE_DIRECTORY_NAME / FILENAME
        self._content = b""
        self._lock = threading.Lock()
        self._stalled_poll: Future[None] | None = None

    @property
    def event_count(self) -> int:
        return len(self.events)

    def read_events(self) -> None:
        """Read new events. A missing or damaged file holds none."""
        with self._lock, suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            if (content := self._path.read_bytes()) != self._content:
                known_ids = {event.id for event in self.events}
                stored = [ClearEvent(*fields) for fields in orjson.loads(content)]
                self.events += [event for event in stored if event.id not in known_ids]
                self._content = content

    def poll_events(self) -> None:
        """Call `read_events` with a timeout. Disk errors are left for the writers to report."""
        if self._stalled_poll is None or self._stalled_poll.done():
            try:
                _workers.call_with_timeout(self.read_events, POLL_TIMEOUT_SECONDS)
            except WorkerTimeoutError as timeout_error:
                self._stalled_poll = timeout_error.future
            except OSError:
                pass

    def append_event(self, event: ClearEvent) -> None:
        """Call with the checkpoint lock and the record lock held."""
        self.read_events()
        events = [event] if event.is_total else [*self.events, event][-MAX_EVENTS:]
        directories.replace_file(self._path, orjson.dumps([*map(tuple, events)]))


def _hash_tokens(tokens: Tokens) -> str:
    return xxhash.xxh3_64_hexdigest(tokens.astype("<i8").tobytes())
