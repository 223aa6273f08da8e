"""Parses the body of an HTTP response, streamed or not, in any API dialect."""

import orjson

from qmlx_plugins.chat import dialects
from qmlx_plugins.client import PartialReply


class ResponseReader(PartialReply):
    """The reply and token usage that a client has received. Set `is_streamed` before feeding."""

    is_streamed = False
    is_complete = False
    has_failed = False
    prompt_tokens = 0
    cached_tokens = 0
    _buffer = b""

    def feed_bytes(self, data: bytes, *, last: bool) -> None:
        """Parse `data`, the next chunk of the body. `last` marks the final chunk."""
        self._buffer += data
        self.is_complete |= last
        if self.is_streamed:
            *lines, self._buffer = self._buffer.split(b"\n")
            for payload in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                if payload == b"[DONE]":
                    self.is_complete = True
                else:
                    self._process_event(orjson.loads(payload))
        elif last and self._buffer.startswith(b"{"):
            self._process_event(orjson.loads(self._buffer))

    def _process_event(self, event: dialects.Json) -> None:
        self.has_failed |= bool(event.get("error")) or event.get("type") == dialects.FAILED_EVENT
        self.is_complete |= event.get("type") in dialects.LAST_EVENTS
        prompt_tokens, cached_tokens = dialects.extract_usage(event)
        if prompt_tokens:
            self.prompt_tokens, self.cached_tokens = prompt_tokens, cached_tokens
        self.add(
            event if "choices" in event else {"choices": [{"delta": dialects.extract_reply(event)}]}
        )
        self.content += (event.get("choices") or [{}])[0].get("text") or ""
