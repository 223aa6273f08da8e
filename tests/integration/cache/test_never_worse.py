"""Seeded conversations with changes anywhere: no request prefills more than on the stock host."""

import os
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from qmlx_plugins.check.script import generate_filler
from qmlx_plugins.types import NEAR
from tests.conftest import VISION
from tests.integration.cache.idle_probe import IDLE_PROBE_DROP_IN, wait_for_idle_work
from tests.support import model_factory
from tests.support.servers import Server, build_patched_command

pytestmark = pytest.mark.every_lane

SEEDS = range(12 if os.environ.get("QMLX_LONG") else 1)
ACTION_COUNT = 16
# Its state is as large as 1,000 tokens of KV.
LARGE_STATE_SHAPE = model_factory.SHAPES["heavy"] | {
    "num_attention_heads": 1,
    "linear_num_value_heads": 1,
}


@pytest.fixture(scope="module")
def servers(host_command, tmp_path_factory):
    """The stock server and the patched server."""
    model = model_factory.build_quick_model(
        tmp_path_factory.mktemp("model"), LARGE_STATE_SHAPE, vision=VISION
    )
    config = tmp_path_factory.mktemp("config") / "qmlx.toml"
    config.with_name("idle_probe.py").write_text(IDLE_PROBE_DROP_IN)
    config.write_text('hooks.paths = ["idle_probe.py"]\n[store]\ndir = "store"\n')
    with (
        Server(host_command, model) as stock,
        Server(build_patched_command(host_command, config), model) as patched,
    ):
        patched.directory = config.parent
        yield stock, patched


class RandomClient:
    """Sends each request to both servers, and records those where the patched one prefills more."""

    def __init__(self, servers, seed):
        self.servers, self.random = servers, Random(seed)
        self.messages = [{"role": "system", "content": self.generate_text(2200, 2800)}]
        self.log, self.regressions = [], []
        self.pause_count = 0

    def generate_text(self, min_tokens=12, max_tokens=2600):
        """Return filler text whose token count is log-uniform between the two limits."""
        return generate_filler(
            self.random, int(min_tokens * (max_tokens / min_tokens) ** self.random.random())
        )

    def send_request(self, action, messages=None, **extra):
        def stream_chat(server):
            return server.stream_chat(messages or self.messages, **extra)

        with ThreadPoolExecutor(2) as pool:
            stock, patched = pool.map(stream_chat, self.servers)
        assert stock.prompt_tokens == patched.prompt_tokens
        self.log.append(
            (action, patched.prompt_tokens, stock.prefilled_tokens, patched.prefilled_tokens)
        )
        if patched.prefilled_tokens > stock.prefilled_tokens + NEAR:
            self.regressions.append(self.log[-1])
        return patched.message()

    def request_answer(self, action):
        self.messages.append(self.send_request(action, final=True))

    def ask_question(self, **token_limits):
        self.messages.append({"role": "user", "content": self.generate_text(**token_limits)})
        self.request_answer("ask")

    def ask_long_question(self):
        self.ask_question(min_tokens=2100)

    def use_tools(self):
        self.messages.append({"role": "user", "content": self.generate_text(max_tokens=200)})
        for _ in range(self.random.randint(1, 3)):
            call = self.send_request("call")
            result = {
                "tool_call_id": call["tool_calls"][0]["id"],
                "content": self.generate_text(max_tokens=600),
            }
            self.messages += [call, {"role": "tool", **result}]
        self.request_answer("result")

    def change_message(self):
        """Insert a word in a message, often near its end. Then resend it, or add a question."""
        sizes = [100 + len(message["content"]) for message in self.messages]
        (index,) = self.random.choices(range(len(sizes)), sizes)
        text, role = self.messages[index]["content"], self.messages[index]["role"]
        offset = int(len(text) * self.random.random() ** self.random.choice([1, 0.1]))
        self.messages[index] = self.messages[index] | {
            "content": f"{text[:offset]} new {text[offset:]}"
        }
        action = f"change at {offset} of {len(text)} characters in {role} message {index}"
        if role in ("user", "tool") and self.random.random() < 0.6:
            del self.messages[index + 1 :]
        else:
            self.messages.append({"role": "user", "content": self.generate_text(max_tokens=60)})
        self.request_answer(action)

    def regenerate_reply(self):
        self.messages.pop()
        self.request_answer("regenerate")

    def start_conversation(self):
        del self.messages[1:]
        self.ask_question(max_tokens=300)

    def send_side_requests(self):
        system = {"role": "system", "content": self.generate_text(100, 300)}
        for _ in range(2):
            question = {"role": "user", "content": self.generate_text(max_tokens=100)}
            self.send_request("side request", [system, question], final=True, tools=None)

    def allow_idle_work(self):
        self.pause_count += 1
        wait_for_idle_work(self.servers[1].directory, until_finished=self.pause_count % 2 == 1)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.long("mlx-lm", "text")
def test_no_request_prefills_more_than_on_the_stock_host(servers, seed):
    client = RandomClient(servers, seed)
    client.ask_question()
    client.ask_long_question()
    weights = {"change_message": 8, "ask_question": 4, "use_tools": 2, "allow_idle_work": 2}
    weights |= dict.fromkeys(["regenerate_reply", "start_conversation", "send_side_requests"], 1)
    for action in client.random.choices(list(weights), list(weights.values()), k=ACTION_COUNT):
        getattr(client, action)()
    assert client.regressions == [], "\n".join(map(str, client.log))
    assert any(0 < stock < prompt - 1000 for _, prompt, stock, _ in client.log)  # stock had hits
