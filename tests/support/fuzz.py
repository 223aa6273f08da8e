"""Generates seeded requests with unusual field values, for each API of a host."""

import base64
import copy
import io
import json
import re
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from random import Random

from PIL import Image

from qmlx_plugins.check.script import TOOLS

CHAT, TEXT, ANTHROPIC, RESPONSES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
)
NUMBERS = [-1, 0, 1, 11, 100_000, 2**31, 2**64, 10**400, 0.0, 0.5, 0.9, 1.0, -0.5, 1e-320, 1e39]
NUMBERS += [float("nan"), float("inf"), True]
# Mostly in range, so that a mix of them gets past the host's own checks.
COUNTS, FRACTIONS = [0, 1, 2, 5, 100_000, 2**31], [0.0, 1e-320, 1e-30, 0.1, 0.5, 0.9, 1.0]
# No value is an address, so that no server has anything to fetch.
OTHERS = [None, False, "", "x", "\ud800", "\0", [], [None], [5], [""], ["x"], ["\ud800"], [["x"]]]
OTHERS += [[{}], {}, {"x": None}, {"type": "x"}]
OUT_OF_RANGE_BIAS = dict.fromkeys(map(str, range(50_000, 100_000, 2500)), 100)


def build_image_messages(size, text="the", keep=None, broken=False):
    """Build a question about an image of `size`, truncated to `keep` bytes.

    With `broken`, the pixel data has the wrong length, for which Pillow raises SyntaxError.
    """
    Image.new("RGB", size).save(data := io.BytesIO(), "PNG")
    png = bytearray(data.getvalue()[:keep])
    if broken:
        png[png.index(b"IDAT") - 1] = 2
    url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


SPECIAL = {
    "messages": [
        *(build_image_messages(size) for size in [(1, 1), (64, 64), (1, 3000)]),
        *(build_image_messages((64, 64), keep=keep) for keep in (0, 50)),
        *(
            build_image_messages((64, 64), f"<|{name}|>")
            for name in ("image_pad", "video_pad", "vision_start")
        ),
        [{"role": "user", "content": "<|vision_start|><|image_pad|><|vision_end|>"}],
    ],
    "logit_bias": [
        OUT_OF_RANGE_BIAS,
        {"-1": 5},
        {"5": 5},
        {"5": None},
        {"5": 10**400},
        {str(2**64): 1},
    ],
    "chat_template_kwargs": [
        {name: value}
        for name in ("tokenize", "return_dict", "return_tensors", "truncation", "tools", "padding")
        for value in (True, "np")
    ]
    + [{"chat_template": ""}, {"chat_template": "{{ '' }}"}, {"chat_template": "{{"}],
    "stream_options": [{"include_usage": True}],
    "response_format": [{"type": "json_object"}, {"type": "json_schema", "json_schema": {}}],
    "tool_choice": ["required", "none", {"type": "function", "function": {"name": "x"}}],
}
SAMPLING = (
    "temperature top_p top_k min_p seed repetition_penalty presence_penalty frequency_penalty"
)
COMMON = f"model stream stream_options stop logprobs max_tokens {SAMPLING}"
MLX_LM = (
    f"{COMMON} top_logprobs logit_bias xtc_probability xtc_threshold repetition_context_size"
    " presence_context_size frequency_context_size adapters draft_model num_draft_tokens"
)
RAPID_MLX = (
    f"{COMMON} repetition_penalty_range dry_multiplier dry_base dry_allowed_length"
    " dry_penalty_last_n dry_sequence_breakers response_format n"
)
TEMPLATED = "tools chat_template_kwargs"
THINKING = f"{TEMPLATED} tool_choice enable_thinking"
DIALECT = f"{THINKING} model stream temperature top_p top_k max_tokens metadata"
FIELDS = {
    "mlx-lm": {
        CHAT: f"{MLX_LM} {TEMPLATED} messages role_mapping max_completion_tokens",
        TEXT: f"{MLX_LM} prompt",
    },
    "rapid-mlx": {
        CHAT: f"{RAPID_MLX} {THINKING} messages top_logprobs logit_bias reasoning_max_tokens",
        TEXT: f"{RAPID_MLX} prompt echo suffix",
        ANTHROPIC: f"{DIALECT} messages system stop_sequences thinking",
        RESPONSES: f"{DIALECT} input instructions seed reasoning text",
    },
}
NUMERIC = "^(temp|top_|min_|seed|xtc|dry_[mbap]|repet|pres|freq)"
# The values that a field needs in other fields to take effect.
DEPENDENT_FIELDS = {
    "xtc_threshold": {"xtc_probability": 0.5},
    "stream_options": {"stream": True},
    "top_logprobs": {"logprobs": True},
    "repetition_penalty_range": {"repetition_penalty": 1.2},
    **{f"{kind}_context_size": {f"{kind}_penalty": 1.2} for kind in ("repetition", "presence")},
    **{
        f"dry_{name}": {"dry_multiplier": 0.8}
        for name in ("base", "allowed_length", "penalty_last_n", "sequence_breakers")
    },
}


@dataclass
class Case:
    path: str
    body: dict
    changed: dict


@dataclass
class FuzzResponse:
    status: int
    text: str

    @property
    def is_complete(self):
        """Whether the response has status 200 and an end-of-reply marker."""
        end_markers = (
            "[DONE]",
            "message_stop",
            "response.completed",
            "response.incomplete",
            '"usage"',
        )
        return self.status == 200 and any(marker in self.text for marker in end_markers)


def build_valid_body(path, model):
    call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    question = {"role": "user", "content": [{"type": "text", "text": "the index"}]}
    tool_loop = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "the"},
    ]
    content = {
        CHAT: {"messages": [{"role": "system", "content": "the"}, question, *tool_loop]},
        TEXT: {"prompt": "the index of the"},
        ANTHROPIC: {"messages": [question], "system": "the"},
        RESPONSES: {"input": [{"role": "user", "content": "the"}], "max_output_tokens": 3},
    }
    return {"model": model, "max_tokens": 3, "temperature": 0.5, **content[path]}


def create_case(path, model, changed):
    body = build_valid_body(path, model)
    for field in changed:
        body |= DEPENDENT_FIELDS.get(field, {})
    if any("max_" in field for field in changed):  # only the scripted reply is sure to end
        body["temperature"] = 0
    return Case(path, body | changed, changed)


def generate_random_cases(host, model, seed, count):
    random = Random(seed)
    for _ in range(count):
        path = random.choice(list(FIELDS[host]))
        valid = build_valid_body(path, model) | {"tools": TOOLS}
        field_names = FIELDS[host][path].split()
        numeric = [field for field in field_names if re.search(NUMERIC, field)]
        fields = random.sample(*random.choice([(field_names, 1), (field_names, 2), (numeric, 3)]))
        fields = [field for field in fields if "max_" in field][:1] or fields
        yield create_case(
            path, model, {name: _choose_value(random, name, valid.get(name)) for name in fields}
        )


def generate_all_cases(host, model):
    """Each value in each field, one at a time."""
    for path, fields in FIELDS[host].items():
        for field in fields.split():
            for value in NUMBERS + OTHERS + SPECIAL.get(field, []):
                yield create_case(path, model, {field: value})


def _choose_value(random, field, valid):
    if isinstance(valid, list) and random.random() < 0.8:
        return _mutate_one_node(random, copy.deepcopy(valid))
    is_integer = field.endswith(("_k", "_size", "_range", "_length", "_n", "seed", "logprobs"))
    plausible_values = SPECIAL.get(field, COUNTS if is_integer else FRACTIONS)
    return random.choice(random.choice([NUMBERS, OTHERS, *[plausible_values] * 6]))


def _mutate_one_node(random, tree):
    nodes, locations = [tree], []
    for node in nodes:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        locations += [(node, key) for key in keys]
        nodes += [node[key] for key in keys if isinstance(node[key], list | dict)]
    node, key = random.choice(locations)
    if random.random() < 0.2:
        del node[key]
    else:
        node[key] = random.choice([*OTHERS, 5])
    return tree


def send_case(server, case, timeout=120):
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=timeout)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", case.path, json.dumps(case.body), headers)
        response = connection.getresponse()
        return FuzzResponse(response.status, response.read().decode(errors="replace"))
