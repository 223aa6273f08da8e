"""Finds the main conversation in a log, among sub-agents and requests for titles or summaries."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import dropwhile
from typing import NamedTuple

from qmlx_plugins.chat.dialects import Json, convert_to_chat
from qmlx_plugins.chat.messages import Chat

MAX_AGENTS = 256
# Of a recorded request's other fields, only these change what a template renders.
RENDERING_FIELDS = ("chat_template_kwargs", "reasoning_effort", "enable_thinking")


class SelectedRequest(NamedTuple):
    request: Json
    number: int  # 1-based position in the log
    request_count: int
    recorded: Json | None = None  # `request` in the dialect of the log


@dataclass
class AgentGroup:
    """The latest of a group of requests with the same tools and similar system prompts."""

    tools: frozenset[str]
    lines: set[str]
    request: Json
    number: int
    size: int  # characters in the system prompt and tools
    follow_up_count: int
    recorded: Json

    def is_similar(self, other: "AgentGroup") -> bool:
        common_length = sum(map(len, self.lines & other.lines))
        total_length = sum(map(len, self.lines | other.lines))
        return self.tools == other.tools and 2 * common_length >= total_length


def select_main_request(requests: Iterable[Json]) -> SelectedRequest | None:
    """Return the latest request of the agent with user follow-ups, else of the largest agent."""
    agents: deque[AgentGroup] = deque(maxlen=MAX_AGENTS)
    for number, request in enumerate(requests, 1):
        agent = _create_agent_group(request, number)
        if similar_agent := next(filter(agent.is_similar, agents), None):
            agents.remove(similar_agent)
            agent.follow_up_count += similar_agent.follow_up_count
        agents.appendleft(agent)
    max_size = max((agent.size for agent in agents), default=0)

    def get_rank(agent: AgentGroup) -> tuple[bool, int]:
        # A request for a summary looks like one follow-up, but it comes without the tools.
        min_follow_ups = 1 if 2 * agent.size >= max_size else 2
        return agent.size > 0 and agent.follow_up_count >= min_follow_ups, agent.size

    main_agent = max(agents, key=get_rank, default=None)
    return (
        SelectedRequest(
            main_agent.request, main_agent.number, agents[0].number, main_agent.recorded
        )
        if main_agent
        else None
    )


def _create_agent_group(recorded: Json, number: int) -> AgentGroup:
    request = convert_to_chat(recorded) | {
        name: recorded[name] for name in RENDERING_FIELDS if name in recorded
    }
    chat = Chat.from_request(request)
    tools, text = frozenset(tool.name for tool in chat.tools), chat.system_text.strip()
    size = len(text) + sum(len(tool.definition) for tool in chat.tools)
    lines = set(text.splitlines())
    return AgentGroup(tools, lines, request, number, size, _is_follow_up(chat), recorded)


def _is_follow_up(chat: Chat) -> bool:
    """Return whether a user message follows a final answer, which no sub-agent chat has."""
    previous_message = next(
        dropwhile(lambda message: message.role == "user", reversed(chat.history)), None
    )
    is_final_answer = (
        previous_message is not None
        and previous_message.role == "assistant"
        and not previous_message.calls
    )
    return is_final_answer and chat.history[-1].role == "user"
