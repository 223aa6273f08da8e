"""Extracts the fields of a request that identify its user, session or credentials."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import xxhash

from qmlx_plugins.chat.messages import dump_json
from qmlx_plugins.support.text import encode_utf8

BODY_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "session_id", "chat_id")
IDENTITY_HEADER = re.compile(
    r"authorization|api.?key|user(?!.agent)|session|conversation|thread|chat.?id"
    r"|tenant|account|organi[sz]ation|project"
)
# `metadata` is free-form, so every key is an identity unless its name says that it varies.
PER_REQUEST_METADATA = re.compile(
    r"(?:^|[_.-])(?:(?:request|message|turn|run|step|trace|span|generation|correlation)[_-]?id"
    r"|traceparent|timestamp|time|turn|step|attempt)$"
)


def extract_identity(headers: Iterable[tuple[str, str]], body: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of each identifying value by its name, so that hooks never see an API key."""
    values = {name: body.get(name) for name in BODY_FIELDS}
    if isinstance(metadata := body.get("metadata"), dict):
        values |= {
            f"metadata.{name}": value
            for name, value in metadata.items()
            if not PER_REQUEST_METADATA.search(name.lower())
        }
    values |= {
        f"header.{name.lower()}": value
        for name, value in headers
        if IDENTITY_HEADER.search(name.lower())
    }
    return {
        name: xxhash.xxh3_128_hexdigest(encode_utf8(dump_json(value)))
        for name, value in sorted(values.items())
        if value is not None
    }


def has_end_user(identity: Mapping[str, str]) -> bool:
    """Return whether `identity` names an end user, as the requests of a multi-user client do."""
    return any("user" in name.lower() or name == "safety_identifier" for name in identity)
