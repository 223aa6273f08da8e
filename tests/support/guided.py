"""`json_schema` requests to Rapid-MLX's text lane, on the CPU."""

import json

import numpy as np

# llguidance's mask is a Metal kernel. This one also records each step's log-probabilities.
CPU_MASK = """
import json, pathlib
import mlx.core as mx, numpy as np
from rapid_mlx.api import guided

def apply_token_bitmask(logits, bitmask):
    allowed = np.unpackbits(np.asarray(bitmask).view(np.uint8), axis=1, bitorder="little")
    with pathlib.Path(__file__).with_name("logprobs.jsonl").open("a") as file:
        print(json.dumps((logits - mx.logsumexp(logits))[0].tolist()), file=file)
    return mx.where(mx.array(allowed[:, : logits.shape[1]]), logits, -mx.inf)

guided.apply_token_bitmask = apply_token_bitmask
guided._PREFILL_STEP_SIZE = 256
"""
# An object would let the scripted model emit whitespace until `max_tokens`.
SCHEMA = {"type": "string", "enum": ["the parser is correct", "the parser is wrong"]}
FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "review", "schema": SCHEMA, "strict": True},
}
OPTIONS = {
    "chat_template_kwargs": {"enable_thinking": False},
    "tools": None,
    "response_format": FORMAT,
    "max_tokens": 200,
}


def request_json(server, messages, directory, *, stream):
    """Return the reply, and the log-probabilities of each decoding step."""
    log = directory / "logprobs.jsonl"
    log.unlink(missing_ok=True)
    body = server.build_body(messages, **OPTIONS)
    if stream:
        reply = server.stream_reply(body)
    else:
        del body["stream_options"]
        reply = server.reply_type(body=body | {"stream": False})
        reply.add(server.post_json(reply.body))
    return reply, np.array([json.loads(line) for line in log.read_text().splitlines()])
