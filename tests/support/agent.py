"""Simulates a client and a host around the real engine, in one process."""

import copy
import functools
import time
from random import Random

import numpy as np
from mlx_lm.server import process_message_content
from mlx_lm.tokenizer_utils import TokenizerWrapper

from qmlx_plugins.check import script
from qmlx_plugins.hosts.common.template_overrides import TemplateOverrides
from qmlx_plugins.hosts.mlx_lm.tokenizer_proxy import TokenizerProxy
from qmlx_plugins.support.tokens import to_token_array
from qmlx_plugins.types import Request

ARGUMENTS = '{"path": "src/app.py"}'


class SimulatedAgent:
    """Acts as a client, and as the part of the host between the client and the engine."""

    result_tokens = 120

    def __init__(self, harness, tokenizer, reasoning=True):
        self.harness = harness
        self.sends_reasoning = reasoning
        self.random = Random(0)
        self.tokenizer_proxy = TokenizerProxy(TokenizerWrapper(tokenizer))
        self.generate_text = functools.partial(script.generate_filler, self.random)
        self.messages = [{"role": "system", "content": self.generate_text(100)}]

    def add_user_message(self, suffix="", tokens=12):
        self.messages.append({"role": "user", "content": self.generate_text(tokens) + suffix})

    def begin_turn(self, tools=script.TOOLS):
        engine, messages = self.harness.engine, copy.deepcopy(self.messages)
        turn = engine.turns.begin_turn(Request(messages, tools))
        turn.started_at = time.time()  # a test may have moved the clock
        messages = turn.request.messages
        self.tokenizer_proxy.overrides = TemplateOverrides.from_request(turn.request)
        process_message_content(messages)
        options = {"add_generation_prompt": True, "tokenize": True, "tools": tools}
        tokens = self.tokenizer_proxy.apply_chat_template(messages, **options)
        return engine.start_run(turn, to_token_array(tokens), self.tokenizer_proxy.rendering)

    def run_turn(self, call=False, tools=script.TOOLS, idle=True):
        """Run and return one turn.

        With `call` it ends in a tool call; with `idle`, idle work follows.
        """
        engine = self.harness.engine
        run, caches = self.begin_turn(tools)
        turn = run.turn
        self.split_positions = run.get_split_positions(len(run.tokens))
        turn.reply_text = "" if call else self.generate_text(60)
        turn.reply_reasoning = self.generate_text(60)
        reply = {"role": "assistant", "content": turn.reply_text}
        if self.sends_reasoning:
            reply["reasoning_content"] = turn.reply_reasoning
        self.messages.append(reply)
        if call:
            name, call_id = "read_file", f"call{len(turn.request.messages):05}"
            function = {"name": name, "arguments": ARGUMENTS}
            reply["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
            turn.reply_tool_calls = copy.deepcopy(reply["tool_calls"])
            result = {"role": "tool", "tool_call_id": call_id, "name": name}
            self.messages.append(result | {"content": self.generate_text(self.result_tokens)})
        self.logprobs = self.harness.finish_run(run, caches)
        del caches
        engine.run_idle_work(lambda: not idle)
        self.harness.drain_writes()
        return turn

    def run_verified_turn(self, **options):
        """Run a turn, and assert that its log-probabilities match a cold run's."""
        turn = self.run_turn(**options)
        assert np.abs(self.logprobs - self.harness.compute_cold_logprobs(turn.tokens)).max() < 1e-3
        return turn

    def drain_idle_work(self):
        """Run all pending idle work, and wait for its disk writes."""
        for _ in range(4):
            self.harness.engine.run_idle_work(lambda: False)
            self.harness.drain_writes()

    def run_tool_loop(self, steps=2):
        return [self.run_turn(call=True) for _ in range(steps)]

    def count_tokens_from(self, turn, start):
        """Count the prompt's tokens from the first character of the message at index `start`."""
        text = self.tokenizer_proxy.rendering.encoded.text
        remaining_text = text[text.rindex(turn.request.messages[start]["content"]) :]
        return len(self.tokenizer_proxy.tokenizer.encode(remaining_text, add_special_tokens=False))


def count_prefilled_tokens(turn):
    return turn.prompt_tokens - turn.cached_tokens
