"""Writes one response to its client, keeps a silent stream alive, and detects a disconnect."""

import selectors
import socket
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from qmlx_plugins.chat import stream_events


class Stream(NamedTuple):
    """What a streaming response can send before the host has anything to send."""

    format_headers: Callable[[], bytes]
    keepalive_event: bytes


class ClientConnection:
    """Replaces the handler's `wfile`. Shared by the HTTP thread and a monitor thread of its own.

    End of input does not mean that the client has gone: it may have closed only its sending side.
    The monitor then writes a probe, to which a closed socket answers with a reset. Before the
    headers the probe is the next byte of `protocol_version`, with which every response starts.
    """

    def __init__(self, sock: socket.socket, protocol_version: str, stream: Stream | None) -> None:
        self.has_sent_headers = False
        self._socket, self._stream = sock, stream
        self._status_prefix = f"{protocol_version} ".encode()
        self._probe_length = 0  # the bytes of `_status_prefix` that were sent as probes
        self._keepalive_at = time.monotonic() + stream_events.KEEPALIVE_SECONDS
        self._is_reset = False
        self._lock = threading.RLock()  # serializes writes
        self._stopped = threading.Event()
        threading.Thread(target=self._run_monitor, name="qmlx-client-monitor", daemon=True).start()

    def write(self, data: bytes) -> None:
        """`data` is the whole header block, a whole event, or the body."""
        with self._lock:
            if data.startswith(self._status_prefix):
                data = b"" if self.has_sent_headers else data[self._probe_length :]
                self.has_sent_headers = True
            elif data.startswith(b"data:"):
                self._keepalive_at = time.monotonic() + stream_events.KEEPALIVE_SECONDS
            self._socket.sendall(data)

    def flush(self) -> None:
        """Do nothing: `write` does not buffer."""

    def stop_monitor(self) -> None:
        """After this returns, only the caller writes to the socket."""
        with self._lock:
            self._stopped.set()

    def is_disconnected(self) -> bool:
        """Any thread may call this. It never blocks."""
        try:
            if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self._is_reset = True  # reading the error clears it
        except OSError:
            return True
        return self._is_reset

    def _run_monitor(self) -> None:
        try:
            self._wait_for_end_of_input()
            while not self._stopped.is_set():
                self._write_probe()
                self._stopped.wait(self._keepalive_at - time.monotonic())
                self._write_keepalive_if_due()
        except (OSError, ValueError):  # `ValueError`: the server has closed the socket
            self._is_reset = True

    def _wait_for_end_of_input(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            while not self._stopped.is_set():
                is_readable = selector.select(self._keepalive_at - time.monotonic())
                with self._lock:
                    if self._stopped.is_set() or (is_readable and not self._socket.recv(4096)):
                        return
                self._write_keepalive_if_due()

    def _write_probe(self) -> None:
        with self._lock:
            if self._stopped.is_set():
                return
            if not self.has_sent_headers:
                next_byte = self._status_prefix[self._probe_length :][:1]
                self._socket.sendall(next_byte)
                self._probe_length += len(next_byte)
            elif self._stream:
                self.write(stream_events.COMMENT.encode())

    def _write_keepalive_if_due(self) -> None:
        with self._lock:
            if self._stopped.is_set() or time.monotonic() < self._keepalive_at:
                return
            self._keepalive_at = time.monotonic() + stream_events.KEEPALIVE_SECONDS
            if self._stream:
                if not self.has_sent_headers:
                    self.write(self._stream.format_headers())
                self.write(self._stream.keepalive_event)
