"""Incremental tokenization gives the same tokens as tokenizing the whole text."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken
from transformers import AutoTokenizer, ByT5Tokenizer

from qmlx_plugins.engine.tokenization import IncrementalEncoder
from qmlx_plugins.support.text import measure_common_prefix
from qmlx_plugins.support.tokens import count_common_prefix

# Byte-level BPE, GPT-2's BPE, Unigram with Metaspace, WordPiece, and BPE with a stripping mask.
TOKENIZER_NAMES = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "sentence-transformers/all-MiniLM-L6-v2",
    "FacebookAI/roberta-base",
]
EDGE_CASE_TOKENS = [
    AddedToken("<a>", normalized=False),
    AddedToken("<a><b>", normalized=False),
    AddedToken("<b>", normalized=False, rstrip=True),
    AddedToken("<c>", normalized=False, lstrip=True),
    AddedToken("<d>", normalized=False, rstrip=True),
    AddedToken("<E>", normalized=True),
    AddedToken("word", normalized=False, single_word=True),
    AddedToken("aba", normalized=False),
    AddedToken("<turn>", normalized=False),
    AddedToken(">x<", normalized=False),
]
TEXT_FRAGMENTS = [
    " ",
    "  ",
    "\n",
    "\n\n",
    "a",
    "b",
    "x",
    "<",
    ">",
    "e\u0301",
    "\u0301",
    "日本",
    "🙂",
    "12",
    "'s",
]
deterministic = settings(max_examples=120, deadline=None, derandomize=True, database=None)


@functools.cache
def load_tokenizer(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(EDGE_CASE_TOKENS)
    return tokenizer


@pytest.mark.parametrize("name", TOKENIZER_NAMES)
@deterministic
@given(data=st.data())
def test_incremental_encoding_matches_full_encoding(name, data):
    tokenizer = load_tokenizer(name)
    encoder = IncrementalEncoder(tokenizer)
    assert encoder.is_incremental
    markers = [*tokenizer.all_special_tokens[:4], *(token.content for token in EDGE_CASE_TOKENS)]
    fragments = st.lists(
        st.sampled_from(TEXT_FRAGMENTS + markers) | st.text(max_size=3), max_size=12
    )
    text = ""
    for _ in range(6):
        text = text[: len(text) - data.draw(st.integers(0, 12))] + "".join(data.draw(fragments))
        expected = tokenizer.encode(text, add_special_tokens=False)
        assert encoder.encode(text).tokens.tolist() == expected


def test_only_the_new_text_is_tokenized(monkeypatch):
    tokenizer = load_tokenizer(TOKENIZER_NAMES[0])
    encoder = IncrementalEncoder(tokenizer)
    history = "<|im_start|>user\nsome words<|im_end|>\n" * 500
    encoder.encode(history)
    tokenized_texts, original_call = [], type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer),
        "__call__",
        lambda *args, **kwargs: (tokenized_texts.append(args[1]), original_call(*args, **kwargs))[
            1
        ],
    )
    encoded = encoder.encode(history + "<|im_start|>user\nmore")
    assert tokenized_texts == ["<|im_end|>\n<|im_start|>user\nmore"]
    assert encoded.tokens[encoder.get_token_position(encoded, len(history))] == encoded.tokens[0]


def test_a_tokenizer_with_custom_code_encodes_the_whole_text():
    tokenizer = ByT5Tokenizer()
    encoder = IncrementalEncoder(tokenizer)
    assert not encoder.is_incremental
    for text in ("one</s>two", "one</s>two three"):
        encoded = encoder.encode(text)
        assert encoded.tokens.tolist() == tokenizer.encode(text, add_special_tokens=False)
    assert encoder.get_token_position(encoded, len("one</s>two")) == 7


@deterministic
@given(st.integers(0, 30_000), st.text("ab", max_size=4), st.text("ab", max_size=4))
def test_common_prefix_lengths_match_a_naive_comparison(length, first_suffix, second_suffix):
    first, second = "a" * length + first_suffix, "a" * length + second_suffix
    pairs = enumerate(zip(first, second, strict=False))
    expected = next(
        (index for index, (left, right) in pairs if left != right), min(len(first), len(second))
    )
    assert measure_common_prefix(first, second) == expected
    assert (
        count_common_prefix(*(np.frombuffer(text.encode(), np.uint8) for text in (first, second)))
        == expected
    )
