"""Tokenizes only the part of a prompt that is new.

A `tokenizers` tokenizer first splits its input at added tokens, then encodes each segment alone.
So the tokens before an added token cannot depend on the text after it, and encoding can resume
there. Added tokens for which that argument fails are not used as anchors; a tokenizer with
none, or with custom code, encodes the whole text.
"""

import copy
from collections import deque
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qmlx_plugins.support.text import measure_common_prefix
from qmlx_plugins.support.tokens import Tokens, to_token_array

MAX_CACHED_PROMPTS = 24
ENCODING_METHODS = ("__call__", "_encode_plus", "encode", "apply_chat_template")


@dataclass(eq=False)
class EncodedText:
    text: str
    tokens: Tokens
    anchors: Tokens  # the index of each anchor token
    offsets: Tokens | None  # where each token begins in the text, if the tokenizer reports it


class IncrementalEncoder:
    """Wraps a Hugging Face tokenizer. Like a chat template, it adds no special tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._anchors = _find_anchor_tokens(tokenizer)
        self._anchor_ids = to_token_array(list(self._anchors))
        self._recent: deque[EncodedText] = deque(maxlen=MAX_CACHED_PROMPTS)

    @property
    def is_incremental(self) -> bool:
        return bool(self._anchors)

    def clone(self) -> Self:
        """Return an encoder that another thread can use while this one is in use."""
        cloned = copy.copy(self)
        cloned._recent = self._recent.copy()
        return cloned

    def encode(self, text: str) -> EncodedText:
        if not self._anchors:
            return self._encode_full(text)
        common = {previous: measure_common_prefix(previous.text, text) for previous in self._recent}
        base = max(common, key=common.__getitem__, default=None)
        encoded = self._encode_suffix(base, common[base], text) if base else self._encode_full(text)
        if base and len(base.text) - common[base] < min(256, common[base]):
            self._recent.remove(base)
        self._recent.append(encoded)
        return encoded

    def decode(self, tokens: Tokens) -> str:
        return str(self._tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False))

    def get_token_position(self, encoded: EncodedText, character: int) -> int:
        """Return the number of tokens that lie entirely before `character`."""
        text, count = encoded.text, len(encoded.tokens)
        if character >= len(text):
            return count
        if encoded.offsets is not None:
            return max(0, int(encoded.offsets.searchsorted(character, "right")) - 1)
        if character < len(text) // 2:
            return max(0, len(self._encode_full(text[:character]).tokens) - 1)
        return max(0, count - len(self._encode_full(text[character:]).tokens))

    def _encode_suffix(self, base: EncodedText, common: int, text: str) -> EncodedText:
        assert base.offsets is not None
        starts = base.offsets[base.anchors]
        for anchor_index in range(int(starts.searchsorted(common)) - 1, -1, -1):
            token_index = int(base.anchors[anchor_index])
            start = int(starts[anchor_index])
            content = self._anchors[int(base.tokens[token_index])]
            if start + len(content) <= common and text.startswith(content, start):
                encoded = self._encode_full(text[start:])
                assert encoded.offsets is not None
                return EncodedText(
                    text,
                    np.concatenate([base.tokens[:token_index], encoded.tokens]),
                    np.concatenate([base.anchors[:anchor_index], encoded.anchors + token_index]),
                    np.concatenate([base.offsets[:token_index], encoded.offsets + start]),
                )
        return self._encode_full(text)

    def _encode_full(self, text: str) -> EncodedText:
        result = self._tokenizer(text, add_special_tokens=False, return_attention_mask=False)
        tokens = to_token_array(result["input_ids"])
        offsets = None
        if encodings := getattr(result, "encodings", None):
            offsets = to_token_array([start for start, _ in encodings[0].offsets])
        return EncodedText(text, tokens, np.flatnonzero(np.isin(tokens, self._anchor_ids)), offsets)


def _find_anchor_tokens(tokenizer: Any) -> dict[int, str]:
    """Return the added tokens, by id, whose matching does not depend on the surrounding text."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or tokenizer.split_special_tokens or not is_standard_tokenizer(tokenizer):
        return {}
    added_tokens = backend.get_added_tokens_decoder()
    unknown_ids = (tokenizer.unk_token_id,) if hasattr(backend.model, "fuse_unk") else ()
    joined = "\0".join(token.content for token in added_tokens.values())
    return {
        token_id: token.content
        for token_id, token in added_tokens.items()
        if not (token.normalized or token.lstrip or token.single_word or token_id in unknown_ids)
        and token.content.strip() == token.content
        and joined.count(token.content) == 1
    }


def is_standard_tokenizer(tokenizer: Any) -> bool:
    """Whether `tokenizer` renders and encodes with the base classes of transformers."""
    return all(
        getattr(type(tokenizer), name).__module__.startswith("transformers.tokenization_")
        for name in ENCODING_METHODS
    )
