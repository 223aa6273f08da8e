"""Calls a function soon after a watched file or directory changes."""

import os
import stat
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer

from qmlx_plugins.support.errors import log_exceptions

DEBOUNCE_SECONDS = 0.3  # without changes, so that an editor can finish a multi-step save
POLL_SECONDS = 1.0
MAX_SUBDIRECTORIES = 4
CHANGE_EVENTS = {"created", "deleted", "modified", "moved"}  # reading a file fires events too

Snapshot = dict[Path, tuple[int, ...]]


class FileWatcher(events.FileSystemEventHandler):
    """Calls `on_change` on its own thread when a file of `list_paths()` changes.

    File system events wake it at once. Polling every second detects the changes that send no event:
    a directory that is created or replaced, a retargeted symlink in the path, a network drive, or a
    directory too large to watch.
    """

    def __init__(
        self, list_paths: Callable[[], Iterable[Path]], on_change: Callable[[], None]
    ) -> None:
        self._list_paths, self._on_change = list_paths, on_change
        self._wake_event, self._closed = threading.Event(), threading.Event()
        self._files: set[Path] = set()
        self._last_snapshot = self._take_snapshot()
        self._observer = Observer()
        self._observer.start()
        self._update_watches()
        self._thread = threading.Thread(target=self._run_loop, name="qmlx-config", daemon=True)
        self._thread.start()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        if event.event_type in CHANGE_EVENTS:
            changed_path = Path(os.fsdecode(event.dest_path or event.src_path))
            if changed_path in self._files or changed_path.suffix.lower() == ".py":
                self._wake_event.set()

    def close(self) -> None:
        self._closed.set()
        self._wake_event.set()
        self._thread.join()
        self._observer.stop()

    def _take_snapshot(self) -> Snapshot:
        return {path: _get_file_version(path) for path in self._list_paths()}

    def _update_watches(self) -> None:
        # A symlink changes in its own directory, its target in another.
        links = {Path(os.path.realpath(path.parent), path.name) for path in self._last_snapshot}
        self._files = links | {Path(os.path.realpath(path)) for path in links}
        self._observer.unschedule_all()
        for directory in {path if os.path.isdir(path) else path.parent for path in self._files}:  # noqa: PTH112
            with suppress(OSError):  # it is missing, or the system has no watches left
                if _is_shallow(directory):
                    self._observer.schedule(self, str(directory))

    def _run_loop(self) -> None:
        while not self._closed.is_set():
            self._wake_event.wait(POLL_SECONDS)
            self._wake_event.clear()
            with log_exceptions("reloading the config"):
                self._process_changes()

    def _process_changes(self) -> None:
        if (snapshot := self._take_snapshot()) == self._last_snapshot:
            return
        while snapshot != self._last_snapshot:
            self._last_snapshot = snapshot
            if self._closed.wait(DEBOUNCE_SECONDS):
                return
            snapshot = self._take_snapshot()
        self._update_watches()
        self._on_change()


def _is_shallow(directory: Path) -> bool:
    """Return whether `directory` is cheap to watch.

    macOS reports every change below a watched directory, and a config may be in the home directory.
    """
    counts = accumulate(len(subdirectories) for _, subdirectories, _ in os.walk(directory))
    return all(count <= MAX_SUBDIRECTORIES for count in counts)


def _get_file_version(path: Path) -> tuple[int, ...]:
    """Return values that change when the file does. A directory's timestamps are ignored."""
    try:
        status = path.stat()
    except OSError:
        return ()
    if stat.S_ISDIR(status.st_mode):
        return status.st_ino, status.st_mode
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
