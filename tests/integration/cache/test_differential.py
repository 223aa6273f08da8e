"""Seeded random actions on a server. Every reply must match an uncached server's.

QMLX_LONG=1 runs more seeds, and ten times the actions. A failure prints the actions before it.
"""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from random import Random

import pytest

from qmlx_plugins.check.script import generate_filler
from tests.integration.cache.idle_probe import IDLE_PROBE_DROP_IN, wait_for_idle_work
from tests.support.commands import fetch_report
from tests.support.helpers import (
    MAX_DRIFT,
    SLOW_DECODE_DROP_IN,
    assert_matches_cold,
    slow_down_replies,
    wait_until,
)

LONG = bool(os.environ.get("QMLX_LONG"))
SEEDS, ROUNDS = (range(3), 10) if LONG else ([0], 1)
LIMITS = [
    'memory_limit = "0GB"',
    'memory_limit = "700kB"\ndisk_limit = "1500kB"',
    'memory_limit = "2MB"\ndisk_limit = "0GB"',
    "",
]
HOOKS = 'hooks.paths = ["paced.py", "idle_probe.py"]'
MAX_MESSAGES = 10
WRONG_STATE_DROP_IN = """
from qmlx_plugins.store.layers import CacheLayout, State
build = CacheLayout.build_caches
def build_with_halved_state(layout, kv, state):
    arrays = [[array / 2 for array in layer] for layer in state.arrays]
    return build(layout, kv, State(state.numbers, arrays))
CacheLayout.build_caches = build_with_halved_state
"""


class RandomClient:
    """A client whose actions change the server's state. Most then send a verified request."""

    def __init__(self, server, cold_server, config_file, seed):
        self.server, self.cold_server, self.config_file = server, cold_server, config_file
        self.random = Random(seed)
        self.system_messages = [self.create_message("system", 150) for _ in range(2)]
        self.histories = [[self.system_messages[0]]]  # the last is the one in use
        self.extra, self.cached_counts = {"tools": None}, []
        self.restart_count = self.pause_count = 0

    def run_actions(self, rounds):
        actions = [
            self.ask_question,
            self.ask_question,
            self.call_tool,
            self.call_tool,
            self.edit_message,
            self.retry_prompt,
            self.switch_conversation,
            self.start_conversation,
            self.send_concurrently,
            self.ask_after_idle_work,
            self.damage_file,
            self.disconnect_in_prefill,
            self.disconnect_in_reply,
            self.change_limits,
            self.restart_server,
        ]
        self.ask_question()
        for _ in range(rounds):
            for action in self.random.sample(actions, len(actions)):
                print(action.__name__, [len(history) for history in self.histories], flush=True)
                action()
        self.ask_question()

    def create_message(self, role, tokens=None):
        tokens = tokens or self.random.choice([8, 30, 100])
        return {"role": role, "content": generate_filler(self.random, tokens)}

    def build_next_prompt(self):
        history = self.histories[-1]
        return [
            *(history if len(history) < MAX_MESSAGES else history[:3]),
            self.create_message("user"),
        ]

    def verify_reply(self, messages):
        self.cached_counts.append(
            assert_matches_cold(self.server, self.cold_server, messages, **self.extra).cached_tokens
        )

    def run_turn(self, messages, final=True):
        self.verify_reply(messages)
        reply = self.server.stream_chat(messages, final=final, **self.extra)
        reply_message = reply.message() if self.random.random() < 0.7 else reply.message(None)
        self.histories[-1] = [*messages, reply_message]

    def ask_question(self):
        self.run_turn(self.build_next_prompt())

    def call_tool(self):
        self.run_turn(self.build_next_prompt(), final=False)
        history = self.histories[-1]
        if calls := history[-1].get("tool_calls"):
            self.run_turn(
                [*history, self.create_message("tool") | {"tool_call_id": calls[0]["id"]}]
            )

    def choose_earlier_prompt(self):
        """Return the conversation up to a random user message or tool result."""
        history = self.histories[-1]
        ends = [
            end for end, message in enumerate(history, 1) if message["role"] in ("user", "tool")
        ]
        return history[: self.random.choice(ends)]

    def edit_message(self):
        messages = self.choose_earlier_prompt()
        index = self.random.choice(
            [index for index, message in enumerate(messages) if message["role"] != "assistant"]
        )
        text = messages[index]["content"]
        offset = self.random.randrange(len(text))
        messages[index] = messages[index] | {"content": f"{text[:offset]} edited {text[offset:]}"}
        self.histories.append([])
        self.run_turn(messages)

    def retry_prompt(self):
        self.verify_reply(self.choose_earlier_prompt())

    def switch_conversation(self):
        self.histories.append(self.histories.pop(self.random.randrange(len(self.histories))))
        self.ask_question()

    def start_conversation(self):
        self.extra = self.random.choice([{}, {"tools": None}])
        self.histories.append([self.random.choice(self.system_messages)])
        self.ask_question()

    def send_concurrently(self):
        prompts = [self.build_next_prompt(), self.build_next_prompt(), self.choose_earlier_prompt()]
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = list(
                pool.map(lambda prompt: self.server.complete_chat(prompt, **self.extra), prompts)
            )
        for reply in replies:
            assert_same_reply(reply, self.cold_server.request_logprobs(reply.body))

    def ask_after_idle_work(self):
        self.pause_count += 1
        wait_for_idle_work(self.config_file.parent, until_finished=self.pause_count % 2 == 1)
        self.ask_question()

    def disconnect_in_prefill(self):
        messages = [*self.build_next_prompt()[:-1], self.create_message("user", 300)]
        with closing(self.server.send_request(self.server.build_body(messages, **self.extra))):
            time.sleep(self.random.uniform(0, 0.1))  # disconnect at a random point of the request
        self.run_turn(self.random.choice([messages, self.build_next_prompt()]))

    def disconnect_in_reply(self):
        messages, chunk_count = self.build_next_prompt(), self.random.randint(1, 8)
        with slow_down_replies(self.config_file.parent):
            partial = self.server.stream_chat(
                messages, disconnect_after=chunk_count, **self.extra
            ).message()
            self.run_turn(
                [*messages, *self.random.choice([[partial], []]), self.create_message("user")]
            )

    def change_limits(self):
        self.config_file.write_text(
            f'{HOOKS}\n[store]\ndir = "store"\n{self.random.choice(LIMITS)}'
        )

    def damage_file(self):
        fraction = self.random.random()
        if paths := sorted(self.config_file.parent.glob("store/*/v1/*.[ks]*")):
            with suppress(FileNotFoundError), paths[int(fraction * len(paths))].open("r+b") as file:
                file.seek(-4, os.SEEK_END)
                file.write(b"torn")

    def restart_server(self):
        self.restart_count += 1
        self.server.restart(signal.SIGKILL if self.restart_count % 2 else signal.SIGTERM)
        self.ask_question()


def assert_same_reply(reply, reference):
    assert reply.text == reference.text
    assert reply.measure_drift(reference) < MAX_DRIFT


@pytest.mark.every_host
@pytest.mark.long("text")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_actions_match_an_uncached_server(start_server, cold_server, config_file, seed):
    config_file.with_name("paced.py").write_text(SLOW_DECODE_DROP_IN)
    config_file.with_name("idle_probe.py").write_text(IDLE_PROBE_DROP_IN)
    server = start_server("--prefill-step-size", 64, config=HOOKS, store=LIMITS[seed % len(LIMITS)])
    client = RandomClient(server, cold_server, config_file, seed)
    client.run_actions(ROUNDS)
    warm_count = sum(map(bool, client.cached_counts))
    print(f"{len(client.cached_counts)} answers compared, {warm_count} of them warm")
    assert 2 * warm_count > len(client.cached_counts)
    assert set(re.findall(r"HIT .* tier=(\w+)", server.log)) == {"memory", "disk"}

    # The comparison must be able to fail.
    config_file.with_name("wrong.py").write_text(WRONG_STATE_DROP_IN)
    config_file.write_text('[hooks]\npaths = ["wrong.py"]\n[store]\ndir = "store"')
    wait_until(lambda: fetch_report(server)["plugins"][-1]["name"] == "wrong")
    with pytest.raises(AssertionError):
        for _ in range(2):
            client.ask_question()
