"""The small model's scripted reply, and the vocabulary and tools of its conversations."""

from random import Random
from typing import Any

REASONING = "First inspect which module owns that behaviour before changing anything else"
ANSWER = "Sure the parser looks correct but one branch skips empty lines entirely"
PLANNED = " Planned.\n"
STOP = " STOP\n\n"
"""As a stop string, this ends the reply before its tool call."""
CALL = "\n<function=read_file>\n<parameter=path>\nsrc/app.py\n</parameter>\n</function>\n"
END = "<|im_end|>"
REPLY = f"\n{REASONING}{PLANNED}</think>\n\n{ANSWER}{STOP}<tool_call>{CALL}</tool_call>{END}"
"""Greedy decoding follows this text from wherever the prompt's last token appears in it."""

_WORDS = """index value buffer stream parser token result error cache window request handler
module branch config worker thread record number length offset filter report
the of and to with from into before after while returns holds checks reads"""
WORDS = _WORDS.split()
"""Each is one token of the small model's tokenizer."""

TOOLS: list[dict[str, Any]] = [
    {
        "type": "function",
        "function": {
            "name": "read_file",
            "description": "Read a file.",
            "parameters": {
                "type": "object",
                "properties": {"path": {"type": "string"}},
                "required": ["path"],
            },
        },
    }
]


def generate_filler(random: Random, tokens: int) -> str:
    """Return lines of random words, about `tokens` tokens in total."""
    lines = range(max(1, tokens // 12))
    return "\n".join(" ".join(random.choices(WORDS, k=10)) + "." for _ in lines)
