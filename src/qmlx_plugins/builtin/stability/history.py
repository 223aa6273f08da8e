"""The stored description of an append-only rendering, and the history that it refers to."""

from itertools import accumulate
from typing import NamedTuple

import xxhash

from qmlx_plugins.chat.messages import parse_message
from qmlx_plugins.support.text import encode_utf8
from qmlx_plugins.types import Message


class Prefix(NamedTuple):
    """The first `length` messages of a history. The fields are stored in this order."""

    length: int
    digest: str


class ChangeNotice(NamedTuple):
    """A message that describes a preamble change. The fields are stored in this order."""

    after: Prefix  # the messages that precede it
    text: str
    preamble_digest: str  # the digest of the preamble after the change


class RenderingRecord(NamedTuple):
    """How one request was rendered. The fields are stored in this order."""

    frozen_digest: str  # the digest of the preamble in its prompt
    sent_digest: str  # the digest of the preamble that the client sent
    notices: list[ChangeNotice]
    prefixes: list[Prefix]  # its whole history, then prefixes at doubling distances from its end
    created_at: float


class HashedHistory:
    """A history with a digest of each prefix. The digests are stored, so they must not change."""

    def __init__(self, messages: list[Message]) -> None:
        self.messages = messages
        parsed = list(map(parse_message, messages))
        hasher = xxhash.xxh3_64()
        self.sizes = [0, *accumulate(message.size for message in parsed)]  # by prefix length
        self._digests = [""]
        for message in parsed:  # without reasoning, which clients drop from older messages
            hasher.update(
                encode_utf8(
                    f"\0{message.role}\0{message.text}\0{message.calls}{message.attachments}"
                )
            )
            self._digests.append(hasher.hexdigest())

    def get_prefix(self, length: int) -> Prefix:
        return Prefix(length, self._digests[length])

    def list_prefixes(self) -> list[Prefix]:
        count = len(self.messages)
        return [self.get_prefix(count + 1 - 2**power) for power in range(count.bit_length())]

    def has_prefix(self, prefix: Prefix) -> bool:
        return prefix.length < len(self._digests) and self.get_prefix(prefix.length) == prefix

    def count_shared_messages(self, previous: RenderingRecord) -> int:
        """Return a lower bound on the number of leading messages shared with `previous`."""
        return next((prefix.length for prefix in previous.prefixes if self.has_prefix(prefix)), 0)

    def find_newest_index(self, shared_count: int) -> int:
        """Return the index of the first new message, if `shared_count` were sent before."""
        roles = [message.get("role") for message in self.messages]
        reply_ends = (index + 1 for index, role in enumerate(roles[:-1]) if role == "assistant")
        reply_end = max(reply_ends, default=1)
        is_user_next = roles[shared_count : shared_count + 1] == ["user"]
        return shared_count if shared_count > reply_end and is_user_next else reply_end
