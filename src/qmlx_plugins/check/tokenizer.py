"""The small model's tokenizer: a byte-level BPE that is trained when the model is built."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import orjson
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from qmlx_plugins.check import script

TEMPLATE = files(__package__).joinpath("chat_template.jinja").read_text(encoding="utf-8")
CONTEXT_LENGTH = 262_144

_BOS_TOKEN = "<|endoftext|>"
_TAGS = [
    f"<{slash}{tag}>" for tag in ("think", "tool_call", "tool_response") for slash in ("", "/")
]
_PHRASES = ["\n\n", script.PLANNED, script.STOP, script.CALL]
_MARKER = re.compile(r"<\|\w+\|>")


def write_tokenizer(directory: Path, template: str | None = None) -> Any:
    """Write the tokenizer's files and return it. Each `<|marker|>` of a template is one token."""
    template = TEMPLATE if template is None else template
    tokenizer = _train_tokenizer()
    markers = {_BOS_TOKEN, *_MARKER.findall(TEMPLATE + template)}
    tokenizer.add_special_tokens(sorted(markers))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in _TAGS + _PHRASES])
    # Pad the vocabulary to a multiple of 64, so that the output head can be sharded.
    tokenizer.add_special_tokens(
        [f"<|spare{index}|>" for index in range(-tokenizer.get_vocab_size() % 64)]
    )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": _BOS_TOKEN,
        "eos_token": script.END,
        "pad_token": _BOS_TOKEN,
        "model_max_length": CONTEXT_LENGTH,
        "clean_up_tokenization_spaces": False,
    }
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_bytes(orjson.dumps(settings))
    (directory / "chat_template.jinja").write_text(template, encoding="utf-8")
    return tokenizer


def _train_tokenizer() -> Any:
    """Merge until every word of the script, the scenarios and the template is one token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    corpus = " ".join([script.REPLY, *script.WORDS, TEMPLATE, str(script.TOOLS)])
    words = sorted(set(re.findall("[A-Za-z]+", corpus)))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator((f"{word} {word}" for word in words), trainer)
    return tokenizer
