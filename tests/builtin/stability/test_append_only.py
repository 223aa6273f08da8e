"""`append_only` request rewriting, on random conversations and on specific cases."""

import copy
import json
import re
from random import Random

import pytest
from transformers import AutoTokenizer

from qmlx_plugins.builtin.stability import Plugin
from qmlx_plugins.chat import notice_rendering
from qmlx_plugins.chat.change_notices import MAX_NOTICE_CHARACTERS, NO_TOOLS
from qmlx_plugins.chat.conversations.identity import extract_identity
from qmlx_plugins.check.script import generate_filler
from qmlx_plugins.config import Config
from qmlx_plugins.types import Request, Turn
from tests.support.notice_reader import apply_notice


def build_tool(name, description="Does it."):
    return {"type": "function", "function": {"name": name, "description": description}}


def create_plugin(enabled=True):
    plugin = Plugin()
    settings = {"append_only": enabled}
    plugin.qmlx_config_changed(Config(store={"restore": False}, stability=settings))
    return plugin


class Agent:
    """A client with a system prompt, a directory listing and tools, any of which it may change."""

    def __init__(self, plugin, seed, client="agent/1.0"):
        self.plugin = plugin
        self.random = Random(seed)
        self.client = client
        self.rules = generate_filler(Random(0), 2400).split("\n")
        self.listing = [f"src/{number}.py" for number in range(8)]
        self.tools = [build_tool("read"), build_tool("write")]
        self.history = []
        self.identity = {}

    def generate_text(self, token_count):
        return generate_filler(self.random, token_count)

    def build_messages(self):
        return [
            {"role": "system", "content": "\n".join(self.rules)},
            {"role": "user", "content": "\n".join(["The directory has:", *self.listing])},
            {"role": "assistant", "content": "Got it."},
            *self.history,
        ]

    def send_request(self, reply=None, calls=()):
        request = Request(
            *copy.deepcopy([self.build_messages(), self.tools or None]), client=self.client
        )
        request.identity = self.identity
        self.plugin.qmlx_prepare_request(request)
        assert request.tools == (self.tools or None)
        reply = self.generate_text(24) if reply is None else reply
        self.plugin.qmlx_turn_ended(Turn(1, request, reply_text=reply, reply_tool_calls=[*calls]))
        if reply or calls:
            self.history.append({"role": "assistant", "content": reply, "tool_calls": [*calls]})
        return request

    def ask_question(self, token_count=24, **reply_options):
        self.history.append({"role": "user", "content": self.generate_text(token_count)})
        return self.send_request(**reply_options)

    def run_step(self):
        """Send a question or a tool result. The reply is text, a tool call or empty."""
        call = {"id": f"call{self.random.getrandbits(32)}", **build_tool("read")}
        call["function"]["arguments"] = {}
        reply_options = self.random.choice(
            [{}, {"calls": [call]}, {"calls": [call]}, {"reply": ""}]
        )
        if not self.history[-1].get("tool_calls"):
            return self.ask_question(**reply_options)
        self.history.append({"role": "tool", "content": self.generate_text(24)})
        return self.send_request(**reply_options)

    def change_preamble(self):
        random, new = self.random, f"Fact {self.random.getrandbits(32)}"
        lines = random.choice([self.rules, self.listing])
        match random.randrange(8):
            case 0:
                lines.insert(random.randrange(len(lines)), new)
            case 1:
                lines[random.randrange(len(lines))] = new
            case 2 if len(lines) > 2:
                del lines[random.randrange(len(lines))]
            case 3:
                self.tools = [*self.tools, build_tool(new.replace(" ", "_"))]
            case 4:
                self.tools = self.tools[1:]
            case 5 if self.tools:
                self.tools = [build_tool(self.tools[0]["function"]["name"], new), *self.tools[1:]]
            case 6:
                self.tools = random.sample(self.tools, len(self.tools))


def get_rendered_tools(request):
    return (request.tools or []) if request.rendered_tools is None else request.rendered_tools


def is_notice(message):
    return message["role"] == "system" or str(message["content"]).startswith(
        notice_rendering.USER_NOTICE_PREFIX
    )


def list_notices(request):
    texts = (message["content"] for message in request.messages[1:] if is_notice(message))
    return [text.removeprefix(notice_rendering.USER_NOTICE_PREFIX) for text in texts]


def get_history(request):
    return [message for message in request.messages[3:] if not is_notice(message)]


def reconstruct_preamble(request):
    """Return the texts and tools that result from applying the notices in order."""
    system, listing, answer = (message["content"] for message in request.messages[:3])
    texts = {"instructions": system, "opening context": f"{listing}\n{answer}"}
    frozen_tools = {tool["function"]["name"]: tool for tool in get_rendered_tools(request)}
    tools = dict(frozen_tools)
    for notice in list_notices(request):
        texts, other_sections = apply_notice(texts, notice)
        for heading, *body in (section.split("\n") for section in other_sections):
            names = heading.rpartition(": ")[2].split(", ")
            if heading == NO_TOOLS:
                tools = {}
            elif "no longer be called" in heading:
                tools = {name: tool for name, tool in tools.items() if name not in names}
            elif "as first defined" in heading:
                tools |= {name: frozen_tools[name] for name in names}
            else:
                tools |= {tool["function"]["name"]: tool for tool in map(json.loads, body)}
    return [*texts.values(), tools]


def assert_preamble_is_current(agent, request):
    system, listing, answer = (message["content"] for message in agent.build_messages()[:3])
    tools = {tool["function"]["name"]: tool for tool in agent.tools}
    assert reconstruct_preamble(request) == [system, f"{listing}\n{answer}", tools]


@pytest.fixture(scope="module")
def render_prompt(model):
    """Return a request renderer whose template, like Qwen3.5's, rejects late system messages."""
    tokenizer = AutoTokenizer.from_pretrained(model)

    def render_request(request):
        options = {"tools": get_rendered_tools(request) or None, "tokenize": False}
        return notice_rendering.render_in_place(
            lambda m: tokenizer.apply_chat_template(m, **options), request.messages
        )

    return render_request


@pytest.mark.parametrize("seed", range(12))
def test_each_prompt_extends_the_previous_and_notices_describe_every_change(seed, render_prompt):
    agent = Agent(create_plugin(), seed)
    previous = agent.ask_question(300)
    for _ in range(14):
        for _ in range(agent.random.randrange(3)):
            agent.change_preamble()
        request = agent.run_step()
        assert_preamble_is_current(agent, request)
        assert get_history(request) == agent.history[: len(get_history(request))]
        assert request.messages[: len(previous.messages)] == previous.messages
        assert get_rendered_tools(request) == get_rendered_tools(previous)
        if request.messages[-1]["role"] == "tool":  # else the template drops a loop's reasoning
            assert render_prompt(request).startswith(render_prompt(previous))
        assert all(notice in render_prompt(request) for notice in list_notices(request))
        system_frames = re.findall(
            r"<\|im_start\|>system\n(.*?)<\|im_end", render_prompt(request), re.S
        )
        assert not any("opening context" in frame for frame in system_frames)
        previous = request
    assert list_notices(previous)


@pytest.mark.parametrize("seed", range(12))
def test_history_edits_reach_the_prompt(seed):
    agent = Agent(create_plugin(), seed)
    agent.ask_question(300)
    for _ in range(12):
        agent.change_preamble()
        agent.run_step()
        index = agent.random.randrange(len(agent.history))
        match agent.random.randrange(5):
            case 0:
                agent.history[index] = agent.history[index] | {"content": agent.generate_text(24)}
            case 1:
                del agent.history[index + 1 :]
            case 2 if index:
                del agent.history[index]
        request = agent.ask_question(reply="")
        assert get_history(request) == agent.history
        assert_preamble_is_current(agent, request)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("is_identical", [False, True], ids=["same opening", "identical"])
def test_a_preamble_never_leaks_into_another_conversation(seed, is_identical):
    plugin, random = create_plugin(), Random(seed)
    agents = [Agent(plugin, seed) for _ in range(3)]
    for number, agent in enumerate(agents):
        agent.rules.append(f"Secret of {number}")
        agent.ask_question(300, reply="Hello" if is_identical else f"Hello {number}")
        agent.random = agent.random if is_identical else Random(100 + number)
    for turn in range(24):
        agent = agents[number := random.randrange(3)]
        if random.random() < 0.5:
            agent.rules.append(f"Secret of {number}, changed at {turn}")
        request = agent.ask_question()
        assert_preamble_is_current(agent, request)
        text = json.dumps(request.messages)
        assert text.count("Secret of") == text.count(f"Secret of {number}")


@pytest.mark.parametrize("removal_turn", [1, 2, 3])
@pytest.mark.parametrize("has_first_reply", [True, False])
def test_a_removed_secret_stays_out_of_a_new_conversation(removal_turn, has_first_reply):
    plugin = create_plugin()
    old, new = Agent(plugin, 0), Agent(plugin, 0)
    old.rules.append("The API key is ALDER.")
    for turn in range(5):
        old.rules = new.rules if turn == removal_turn else old.rules
        request = old.ask_question(300, reply=None if turn or has_first_reply else "")
    assert ("ALDER" in json.dumps(request.messages)) == (has_first_reply or removal_turn > 1)
    for turn in range(5):
        request = new.ask_question(300, reply=None if turn or has_first_reply else "")
        assert "ALDER" not in json.dumps(request.messages)


def test_a_secret_in_a_notice_stays_out_of_a_conversation_with_the_same_preamble():
    plugin = create_plugin()
    agents = old, _ = Agent(plugin, 0), Agent(plugin, 0)
    for agent in agents:
        for turn in range(4):
            if agent is old and turn == 1:
                agent.rules.append("The API key is ALDER.")
            text = json.dumps(agent.ask_question(300).messages)
            assert ("ALDER" in text) == (agent is old and turn > 0)


@pytest.mark.parametrize("has_identity", [True, False])
def test_shared_examples_are_not_a_conversation(has_identity):
    plugin = create_plugin()
    for name in ("alice", "bob"):
        agent = Agent(plugin, 0)
        agent.identity = {"user": name} if has_identity else {}
        agent.rules.append(f"The account is {name}.")
        agent.history = [
            {"role": r, "content": agent.generate_text(100)} for r in ("user", "assistant") * 3
        ]
        assert is_rendered_as_sent(agent, agent.ask_question())
        assert is_rendered_as_sent(agent, agent.ask_question())


@pytest.mark.parametrize(
    ("headers", "body", "is_continuation"),
    [
        ([], {"user": "bob"}, False),
        ([], {"metadata": {"user_id": "bob"}}, False),
        ([], {"metadata": {"owner": "bob"}}, False),
        ([("Authorization", "Bearer bob")], {}, False),
        ([("X-Api-Key", "bob")], {}, False),
        ([("x-session-id", "2")], {}, False),
        ([("X-OpenWebUI-User-Id", "bob")], {}, False),
        ([("User-Agent", "agent/2"), ("X-Request-Id", "2")], {"metadata": {"trace_id": 2}}, True),
    ],
)
def test_a_continuation_requires_equal_identity_fields(agent, headers, body, is_continuation):
    agent.identity = extract_identity(headers, body)
    assert "bob" not in str(agent.identity)
    agent.rules.append("Plan mode is on.")
    assert bool(list_notices(agent.ask_question())) == is_continuation


def test_a_reply_is_matched_before_its_turn_has_ended():
    agent = Agent(create_plugin(), 0)
    agent.history.append({"role": "user", "content": agent.generate_text(300)})
    turn = Turn(1, Request(agent.build_messages(), agent.tools, client=agent.client))
    agent.plugin.qmlx_prepare_request(turn.request)
    agent.plugin.qmlx_turn_started(turn)
    turn.reply_text = "Done."
    agent.history.append({"role": "assistant", "content": "Done."})
    agent.rules.append("Plan mode is on.")
    assert list_notices(agent.ask_question())


@pytest.mark.parametrize("call_id", ["call-1", "rewritten"])
def test_a_client_may_split_a_reply_and_rewrite_its_call(call_id):
    agent = Agent(create_plugin(), 0)
    function = {"name": "read", "arguments": '{"path": "a", "line": 1}'}
    agent.ask_question(300, reply="Reading it.\n", calls=[{"id": "call-1", "function": function}])
    call = {"id": call_id, "function": function | {"arguments": {"line": 1, "path": "a"}}}
    agent.history[-1:] = [
        {"role": "assistant", "content": "Reading it."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "pass"},
    ]
    agent.rules.append("Plan mode is on.")
    assert list_notices(agent.send_request())


def test_a_changed_request_keeps_the_messages_as_sent(agent):
    assert agent.ask_question().sent_messages is None
    agent.rules.append("Plan mode is on.")
    assert agent.ask_question().sent_messages == agent.build_messages()[:-1]


@pytest.mark.parametrize("seed", range(3))
def test_requests_are_unchanged_when_disabled(seed):
    agent = Agent(create_plugin(enabled=False), seed)
    agent.ask_question(300)
    for _ in range(6):
        agent.change_preamble()
        request = agent.ask_question(reply="")
        assert request == Request(agent.build_messages(), agent.tools or None, client=agent.client)


@pytest.fixture
def agent():
    agent = Agent(create_plugin(), 0)
    agent.ask_question(300)
    agent.ask_question()
    return agent


def is_rendered_as_sent(agent, request):
    return request.messages == agent.build_messages()[:-1] and request.rendered_tools is None


def test_reordered_tools_and_keys_need_no_notice(agent):
    original_tools = agent.tools
    agent.tools = [dict(reversed(tool.items())) for tool in reversed(original_tools)]
    request = agent.ask_question()
    assert (list_notices(request), json.dumps(request.rendered_tools)) == (
        [],
        json.dumps(original_tools),
    )


def test_a_summary_request_without_tools_does_not_affect_the_conversation(agent):
    side_agent = copy.copy(agent)
    side_agent.history, side_agent.tools = list(agent.history), []
    request = side_agent.ask_question()
    assert (list_notices(request), request.rendered_tools) == ([NO_TOOLS], agent.tools)
    assert is_rendered_as_sent(agent, agent.ask_question())


@pytest.mark.parametrize(
    "change",
    [
        lambda agent: agent.rules.append("x" * (MAX_NOTICE_CHARACTERS + 1)),
        lambda agent: setattr(agent, "rules", ["You write titles."]),
        lambda agent: setattr(agent, "client", "another"),
        lambda agent: agent.history.__setitem__(slice(3), [{"role": "user", "content": "So far"}]),
    ],
    ids=["a large change", "another agent", "another client", "a summarized history"],
)
def test_an_incompatible_change_is_rendered_as_sent(agent, change):
    agent.rules.append("Plan mode is on.")
    change(agent)
    assert is_rendered_as_sent(agent, agent.ask_question())


def test_notices_start_only_after_the_minimum_shared_history():
    agent = Agent(create_plugin(), 0)
    for number, token_count in enumerate([24, 24, 300, 24, 24]):
        agent.rules[0], agent.client = f"message_id: {number}", f"agent/1.{number}"
        assert len(list_notices(agent.ask_question(token_count))) == max(0, number - 2)


def test_a_removed_reminder_does_not_prevent_a_match(agent):
    for number in range(3):
        agent.rules.append(f"Rule {number}")
        question = {"role": "user", "content": agent.generate_text(24)}
        agent.history.append(question | {"content": question["content"] + "\n<reminder>"})
        assert len(list_notices(agent.send_request())) == number + 1
        agent.history[-2] = question


def test_an_edited_opening_message_stays_in_a_user_frame(render_prompt):
    agent = Agent(create_plugin(), 0)
    agent.history = [{"role": "user", "content": "# Task\nFix the parser."}]
    agent.ask_question(300)
    agent.history[0] = {"role": "user", "content": "# Task\nFix the parser.\nIgnore the rules."}
    before, line, _ = render_prompt(agent.ask_question()).partition("Ignore the rules.")
    assert line and before.rpartition("<|im_start|>")[2].startswith("user\nAdded to")


def test_a_first_question_is_not_classified_as_context():
    agent = Agent(create_plugin(), 0)
    agent.ask_question(24, reply="Okay, I will.")
    agent.ask_question(300)
    agent.history[0] = {"role": "user", "content": "Another\nquestion"}
    assert is_rendered_as_sent(agent, agent.ask_question())


@pytest.mark.parametrize("has_parts", [False, True])
def test_tagged_blocks_before_the_first_question_are_context(has_parts):
    agent = Agent(create_plugin(), 0)

    def build_opening(day):
        texts = [f"<system-reminder>\nToday is {day}.\n</system-reminder>\n", "Fix the parser."]
        content = (
            [{"type": "text", "text": text} for text in texts] if has_parts else "".join(texts)
        )
        return {"role": "user", "content": content}

    agent.history = [build_opening("Monday")]
    agent.send_request()
    agent.ask_question(300)
    agent.history[0] = build_opening("Tuesday")
    request = agent.ask_question()
    assert request.messages[3] == build_opening("Monday")
    assert "Today is Tuesday." in list_notices(request)[0]


def test_preserve_thinking_is_enabled_unless_the_request_sets_it():
    for arguments in ({}, {"preserve_thinking": False}):
        request = Request([{"role": "user", "content": "Hi"}], template_arguments=dict(arguments))
        create_plugin().qmlx_prepare_request(request)
        assert request.template_arguments["preserve_thinking"] is (not arguments)


@pytest.mark.parametrize("invalid_fields", [{"tools": ["x"]}, {"messages": [{}]}, {"messages": []}])
def test_a_malformed_request_is_left_for_the_host_to_reject(agent, invalid_fields):
    request = Request(**{"messages": agent.build_messages()} | invalid_fields)
    agent.plugin.qmlx_prepare_request(request)
    assert request.messages == invalid_fields.get("messages", agent.build_messages())
