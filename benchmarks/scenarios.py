"""Agent conversations that each end in one measured request, the probe.

They need a model from `build_model`, whose replies are known. Each scenario function's name is its
key in the results.
"""

import signal
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from qmlx_plugins.check.reply import Reply
from tests.support.helpers import ScriptedChat
from tests.support.servers import Server


class ScenarioChat(ScriptedChat):
    """One conversation. `size` scales every long text; `pause` is the user's delay in seconds."""

    def __init__(self, server: Server, size: int = 2000, pause: float = 5.0, seed: int = 0) -> None:
        super().__init__(server, size, seed)
        self.size, self.pause_seconds = size, pause

    def pause_for_user(self) -> None:
        time.sleep(self.pause_seconds)

    def run_turns(self, turn_count: int, **extra: Any) -> None:
        for _ in range(turn_count):
            self.ask_question(self.size // 2, **extra)


def follow_up(chat: ScenarioChat, **extra: Any) -> Reply:
    """A short question after three long turns."""
    chat.run_turns(3, **extra)
    chat.pause_for_user()
    return chat.ask_question(**extra)


def tool_loop(chat: ScenarioChat, keep_reasoning: bool = True) -> Reply:
    """The fifth step of a tool loop; the client sends the reasoning back."""
    chat.add_user_message()
    for tokens in [chat.size // 2] * 3 + [24]:
        chat.call_tool(tokens, keep_reasoning)
    return chat.request_reply()


def tool_loop_no_reasoning(chat: ScenarioChat) -> Reply:
    """The same, from a client that drops the reasoning."""
    return tool_loop(chat, keep_reasoning=False)


def question_after_tools(chat: ScenarioChat) -> Reply:
    """A question after a tool loop: the template rewrites the loop without its reasoning."""
    tool_loop(chat)
    chat.pause_for_user()
    return chat.ask_question()


def restart(chat: ScenarioChat, stop_signal: signal.Signals = signal.SIGTERM) -> Reply:
    """A follow-up after SIGTERM and a new start."""
    chat.run_turns(3)
    chat.pause_for_user()
    chat.server.restart(stop_signal)
    return chat.ask_question()


def crash(chat: ScenarioChat) -> Reply:
    """A follow-up after SIGKILL and a new start."""
    return restart(chat, signal.SIGKILL)


def interrupt_reply(chat: ScenarioChat) -> Reply:
    """A disconnect during the reply to a long tool result, which the client then asks for again."""
    chat.add_user_message()
    chat.call_tool(chat.size)
    chat.server.stream_chat(chat.messages, disconnect_after=3)
    time.sleep(1)
    return chat.request_reply()


def interrupt_prefill(chat: ScenarioChat) -> Reply:
    """A disconnect about 30% into a long prefill, then the same request again."""
    seconds_per_size = chat.ask_question().ttft
    chat.add_user_message(4 * chat.size)
    with closing(chat.server.send_request(chat.server.build_body(chat.messages, final=True))):
        time.sleep(0.3 * 4 * seconds_per_size)
    time.sleep(0.2)
    return chat.request_reply()


def regenerate(chat: ScenarioChat) -> Reply:
    """The last request of a tool loop, sent again unchanged."""
    tool_loop(chat)
    chat.messages.pop()
    return chat.request_reply()


def edit_earlier(chat: ScenarioChat) -> Reply:
    """A saved conversation is loaded whole; then its fourth of five questions is replaced."""
    for _ in range(4):
        chat.add_user_message(chat.size // 2)
        chat.messages.append({"role": "assistant", "content": chat.generate_text(24)})
    chat.ask_question()
    del chat.messages[7:]
    return chat.ask_question()


def side_requests(chat: ScenarioChat) -> Reply:
    """A follow-up after twelve unrelated small requests (titles, summaries, sub-agents)."""
    chat.run_turns(3)
    for _ in range(12):
        messages = [
            {"role": role, "content": chat.generate_text(36)} for role in ("system", "user")
        ]
        chat.server.stream_chat(messages, final=True, tools=None)
    return chat.ask_question()


def seeded(chat: ScenarioChat) -> Reply:
    """Follow-ups that carry `seed`, which mlx-lm serves outside its batch loop."""
    return follow_up(chat, seed=7)


SCENARIOS: dict[str, Callable[[ScenarioChat], Reply]] = {
    scenario.__name__: scenario
    for scenario in (
        follow_up,
        tool_loop,
        tool_loop_no_reasoning,
        question_after_tools,
        restart,
        crash,
        interrupt_reply,
        interrupt_prefill,
        regenerate,
        edit_earlier,
        side_requests,
        seeded,
    )
}
