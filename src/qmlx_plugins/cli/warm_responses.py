"""Builds the `warm` request for the Responses API, which renders prompts differently from chat."""

from itertools import takewhile

from qmlx_plugins.chat.dialects import Json

# The fields that change the rendered prompt, besides `input`.
PROMPT_FIELDS = (
    *("instructions", "tools", "tool_choice", "parallel_tool_calls", "reasoning"),
    *("chat_template_kwargs", "reasoning_effort", "enable_thinking"),
)


def create_responses_body(recorded: Json, chat_tools: list[Json] | None) -> Json:
    """Return `recorded` up to its first reply. `chat_tools`, if given, replace its tools."""
    body = {name: recorded[name] for name in PROMPT_FIELDS if name in recorded}
    if chat_tools:
        body["tools"] = [{"type": "function", **tool["function"]} for tool in chat_tools]
    items = recorded["input"]
    if isinstance(items, list):
        items = list(takewhile(lambda item: item.get("role", "assistant") != "assistant", items))
        if not any(item["role"] == "user" for item in items):
            items.append({"role": "user", "content": "Hello"})  # chat templates require one
    return body | {"input": items}
