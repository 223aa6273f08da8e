"""Scenarios that real agents make cold. In all but the first three, the preamble changes.

Each function's name is its key in the results.
"""

import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

from benchmarks.scenarios import ScenarioChat
from qmlx_plugins.check.reply import Reply
from qmlx_plugins.check.script import TOOLS

SEARCH_FUNCTION = {
    "name": "search",
    "description": "Search the project.",
    "parameters": {"type": "object"},
}


def second_project(chat: ScenarioChat) -> Reply:
    """A new conversation in another directory, which a late line of the system prompt names."""
    rules, closing = chat.messages[0]["content"], chat.generate_text(36)
    for project in ("garden", "ledger"):
        chat.pause_for_user()
        text = f"{rules}\nYou may write below /projects/{project} and nowhere else.\n{closing}"
        chat.messages = [{"role": "system", "content": text}]
        reply = chat.ask_question()
    return reply


def fan_out(chat: ScenarioChat) -> Reply:
    """Four sub-agents start at once on one new system prompt. Their tokens add up."""
    tasks = [
        [*chat.messages, {"role": "user", "content": chat.generate_text(24)}] for _ in range(4)
    ]
    with ThreadPoolExecutor(len(tasks)) as pool:
        replies = list(pool.map(lambda task: chat.server.stream_chat(task, final=True), tasks))
    slowest = max(replies, key=lambda reply: reply.ttft)
    totals = {
        name: sum(getattr(reply, name) for reply in replies)
        for name in ("prompt_tokens", "cached_tokens")
    }
    return replace(slowest, **totals)


def date_rollover(chat: ScenarioChat) -> Reply:
    """The system prompt prints today's date, and the server's midnight passes while it is idle."""
    seconds_to_midnight = 20 + chat.size // 100
    midnight = int(time.time()) + seconds_to_midnight
    utc_offset = (43200 - midnight) % 86400 - 43200  # the time zone in which that is midnight
    sign = "-" if utc_offset > 0 else "+"  # POSIX TZ offsets are positive to the west
    zone = f"ZZZ{sign}{time.strftime('%H:%M:%S', time.gmtime(abs(utc_offset)))}"
    with mock.patch.dict("os.environ", TZ=zone):
        chat.server.restart(signal.SIGKILL)
    rules = chat.messages[0]["content"]

    def set_prompt_date(timestamp: float) -> None:
        date = time.strftime("%a %b %d %Y", time.gmtime(timestamp + utc_offset))
        chat.messages[0]["content"] = f"{rules}\nToday's date: {date}"

    set_prompt_date(midnight - 1)
    chat.run_turns(3)
    # raises ValueError if the turns overran
    time.sleep(midnight - time.time() + 60 + seconds_to_midnight)
    set_prompt_date(midnight + 1)
    return chat.ask_question()


def mode_switch(chat: ScenarioChat) -> Reply:
    """The user enters plan mode, which appends a paragraph to the system prompt."""
    chat.run_turns(3)
    chat.messages[0]["content"] += "\n\nPlan mode is on. Read and propose, but change no file."
    chat.pause_for_user()
    return chat.ask_question()


def rules_edited(chat: ScenarioChat) -> Reply:
    """One line of the project's rules, in the middle of the system prompt, is replaced."""
    chat.run_turns(3)
    lines = chat.messages[0]["content"].split("\n")
    lines[len(lines) // 2] = "Run the tests before every commit."
    chat.messages[0]["content"] = "\n".join(lines)
    chat.pause_for_user()
    return chat.ask_question()


def message_id(chat: ScenarioChat) -> Reply:
    """Every request has a new id near the top of its system prompt."""
    rules = chat.messages[0]["content"]
    for turn, tokens in enumerate([chat.size // 2] * 3 + [24]):
        chat.messages[0]["content"] = f"You help with code.\nmessage_id: {turn * 7919:08x}\n{rules}"
        reply = chat.ask_question(tokens)
    return reply


def opening_message(chat: ScenarioChat) -> Reply:
    """The client's generated first user message lists the directory, which gains a file."""
    listing = "\n".join(f"src/part_{number}.py" for number in range(12))
    opening = {"role": "user", "content": f"The folder holds:\n{listing}"}
    chat.messages += [opening, {"role": "assistant", "content": "Noted."}]
    chat.run_turns(3)
    opening["content"] = f"The folder holds:\nsrc/new.py\n{listing}"
    chat.pause_for_user()
    return chat.ask_question()


def tools_reordered(chat: ScenarioChat) -> Reply:
    """The same two tools arrive in the other order."""
    tools = [*TOOLS, {"type": "function", "function": SEARCH_FUNCTION}]
    chat.run_turns(3, tools=tools)
    chat.pause_for_user()
    return chat.ask_question(tools=tools[::-1])


def compaction(chat: ScenarioChat) -> Reply:
    """The client asks for a summary of the whole history, and sends no tools with it."""
    chat.run_turns(3)
    chat.pause_for_user()
    chat.messages.append({"role": "user", "content": "Sum up the work so far."})
    return chat.request_reply(tools=None)


STABLE_PREAMBLE_SCENARIOS = second_project, fan_out, date_rollover
CHANGED_PREAMBLE_SCENARIOS = (
    mode_switch,
    rules_edited,
    message_id,
    opening_message,
    tools_reordered,
    compaction,
)
HARD_TURNS: dict[str, Callable[[ScenarioChat], Reply]] = {
    scenario.__name__: scenario
    for scenario in (*STABLE_PREAMBLE_SCENARIOS, *CHANGED_PREAMBLE_SCENARIOS)
}
