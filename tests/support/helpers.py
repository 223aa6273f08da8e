"""Polling, comparison and conversation helpers that the tests share."""

import re
import time
from contextlib import contextmanager
from random import Random

from qmlx_plugins.check.script import generate_filler

MAX_DRIFT = 1e-3

SLOW_DECODE_DROP_IN = """
import pathlib, time
import mlx.nn

def embed(self, ids, original=mlx.nn.Embedding.__call__):
    if ids.size == 1 and pathlib.Path(__file__).with_name("pace").exists():
        time.sleep(0.03)
    return original(self, ids)

mlx.nn.Embedding.__call__ = embed
"""


@contextmanager
def set_flag(directory, name):
    """Create the file `name`, which a drop-in plugin in `directory` polls, for one block."""
    (directory / name).touch()
    try:
        yield
    finally:
        (directory / name).unlink(missing_ok=True)


def slow_down_replies(directory):
    """Delay decoding in a server that has `SLOW_DECODE_DROP_IN` in `directory`."""
    return set_flag(directory, "pace")


def wait_until(condition, seconds=60):
    """Poll `condition()` until it is truthy, and return it. Fail after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {seconds} s"
        time.sleep(0.05)
    return result


def has_idle_prefill_finished(server):
    """Return whether the log shows an idle prefill after the latest turn."""
    *_, uid, later_log = re.split(r"uid=(\d+) (?:HIT|MISS) ", server.log)
    return f"after uid={uid} prefilled ahead" in later_log


def assert_matches_cold(server, cold, messages, **extra):
    """Send `messages` to both servers, assert that they agree, and return `server`'s reply."""
    warm, reference = server.complete_chat(messages, **extra), cold.complete_chat(messages, **extra)
    assert reference.cached_tokens == 0
    assert warm.text == reference.text
    assert warm.measure_drift(reference) < MAX_DRIFT
    return warm


class ScriptedChat:
    """A conversation with the scripted model."""

    def __init__(self, server, system=300, seed=0, **extra):
        self.server, self.random, self.extra = server, Random(seed), extra
        self.messages = [{"role": "system", "content": self.generate_text(system)}]

    def generate_text(self, tokens):
        return generate_filler(self.random, tokens)

    def add_user_message(self, tokens=24):
        self.messages.append({"role": "user", "content": self.generate_text(tokens)})
        return self.messages

    def request_reply(self, **extra):
        reply = self.server.stream_chat(self.messages, final=True, **self.extra | extra)
        self.messages.append(reply.message())
        return reply

    def ask_question(self, tokens=24, **extra):
        self.add_user_message(tokens)
        return self.request_reply(**extra)

    def call_tool(self, tokens=24, keep_reasoning=True, **extra):
        reply = self.server.stream_chat(self.messages, **self.extra | extra)
        message = reply.message() if keep_reasoning else reply.message(None)
        result = {
            "tool_call_id": message["tool_calls"][0]["id"],
            "content": self.generate_text(tokens),
        }
        self.messages += [message, {"role": "tool", **result}]
        return reply
