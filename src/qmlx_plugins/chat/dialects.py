"""Converts Anthropic and Responses API bodies, and request logs, to OpenAI chat messages."""

from contextlib import suppress
from itertools import dropwhile
from typing import Any

from qmlx_plugins.chat.messages import (
    SYSTEM_ROLES,
    dump_json,
    extract_text,
    parse_arguments,
    validate_object_list,
)
from qmlx_plugins.support.errors import InputError

Json = dict[str, Any]

FAILED_EVENT = "response.failed"
LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
_PROMPT_FIELDS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_TEMPLATE_FIELDS = ("enable_thinking", "reasoning_effort")
_WRAPPER_KEYS = ("request", "body", "request_body", "kwargs", "payload", "params", "data", "json")
_RESPONSES_KEYS = ("model", "instructions", "tools")


def find_request(record: Any, depth: int = 3) -> Json | None:
    """Return the request in a log record, inside at most `depth` wrappers or JSON strings."""
    if not isinstance(record, dict):
        return None
    messages = record.get("messages")
    if isinstance(messages, list) and any(
        isinstance(message, dict) and "role" in message for message in messages
    ):
        return record
    items = record.get("input")
    if isinstance(items, str | list) and any(key in record for key in _RESPONSES_KEYS):
        is_embedding_request = isinstance(items, list) and not any(
            isinstance(item, dict) for item in items
        )
        return None if is_embedding_request else record
    for key in _WRAPPER_KEYS if depth else ():
        if key in record and (request := find_request(parse_arguments(record[key]), depth - 1)):
            return request
    return None


def convert_to_chat(request: Json) -> Json:
    """Return the `messages` and `tools` of `request` in the OpenAI chat format."""
    if "messages" in request:
        system = request.get("system")
        messages = []
        for message in validate_object_list(request["messages"], "messages"):
            role = str(message.get("role")).strip().lower()
            messages += _split_blocks(message | {"role": role})
    else:
        system = request.get("instructions")
        messages = _convert_items(request["input"])
    if system:
        messages.insert(0, {"role": "system", "content": system})
    tools = [_convert_tool(tool) for tool in validate_object_list(request.get("tools"), "tools")]
    return {"messages": messages, "tools": tools or None}


def extract_late_system(request: Json) -> list[str]:
    """Return the text of each system message that follows the start of the history."""
    with suppress(InputError, KeyError):
        history = dropwhile(_is_system, convert_to_chat(request)["messages"])
        return [extract_text(message.get("content")) for message in filter(_is_system, history)]
    return []


def extract_template_arguments(request: Json) -> Json:
    """Return the arguments that a host passes to the chat template, besides messages and tools."""
    top_level = {name: request[name] for name in _TEMPLATE_FIELDS if request.get(name) is not None}
    explicit = request.get("chat_template_kwargs")
    return top_level | explicit if isinstance(explicit, dict) else top_level


def _is_system(message: Json) -> bool:
    return message.get("role") in SYSTEM_ROLES


def extract_reply(body: Any) -> Json:
    """Return the assistant message of a response, or the delta in one streamed event."""
    reply: Json = {}
    match body:
        case {"choices": [{"message": dict(message)}, *_]}:
            reply = message
        case {"role": "assistant", "content": list()}:
            reply = _split_blocks(body)[-1]
        case {"output": list(items)} if messages := _convert_items(items):
            reply = messages[-1]
        case {"content_block": dict(block)}:
            reply = _split_blocks({"content": [block | {"input": ""}]})[-1]
        case {"type": "response.output_item.done", "item": {"type": "function_call"}}:
            reply = _convert_items([body["item"]])[-1]
        case {"delta": {"partial_json": text}}:
            reply = {"tool_calls": [_build_tool_call(None, None, text)]}
        case {"delta": {"text": text}} | {"type": "response.output_text.delta", "delta": text}:
            reply = {"content": text}
        case {"delta": {"thinking": text}} | {
            "type": "response.reasoning_summary_text.delta",
            "delta": text,
        }:
            reply = {"reasoning_content": text}
    if not reply:
        return {}
    return reply | {"role": "assistant", "content": extract_text(reply.get("content"), "")}


def extract_usage(body: Json) -> tuple[int, int]:
    """Return the counts of prompt tokens and of cached tokens in a response or event."""
    usage = body.get("usage") or body.get("response", {}).get("usage") or {}
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    prompt_tokens = usage.get("prompt_tokens") or sum(
        usage.get(field) or 0 for field in _PROMPT_FIELDS
    )
    return prompt_tokens, details.get("cached_tokens") or usage.get("cache_read_input_tokens") or 0


def _build_tool_call(call_id: Any, name: Any, arguments: Any) -> Json:
    text = arguments if isinstance(arguments, str | None) else dump_json(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def _build_tool_result(call_id: Any, content: Any) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _convert_tool(tool: Json) -> Json:
    if "function" in tool or "name" not in tool:
        return tool
    function = {
        "parameters" if key == "input_schema" else key: value
        for key, value in tool.items()
        if key not in ("type", "cache_control")
    }
    return {"type": "function", "function": function}


def _split_blocks(message: Json) -> list[Json]:
    """Convert Anthropic's call, result and reasoning blocks in `message` to chat messages."""
    content = message.get("content")
    if not isinstance(content, list):
        return [message]
    results = []
    remainder = {**message, "content": []}
    for block in content:
        type_name = block.get("type") if isinstance(block, dict) else None
        if type_name == "tool_result":
            results.append(_build_tool_result(block.get("tool_use_id"), block.get("content")))
        elif type_name == "tool_use":
            call = _build_tool_call(block.get("id"), block.get("name"), block.get("input"))
            remainder["tool_calls"] = [
                *validate_object_list(remainder.get("tool_calls"), "tool_calls"),
                call,
            ]
        elif type_name == "thinking":
            remainder["reasoning_content"] = block.get("thinking")
        else:
            remainder["content"].append(block)
    return results if results and not remainder["content"] else [*results, remainder]


def _convert_items(items: Any) -> list[Json]:
    """Convert Responses API `items`, several of which may form one assistant message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Json] = []
    for item in validate_object_list(items, "input"):
        type_name = str(item.get("type"))
        if type_name.endswith("_output"):
            messages.append(_build_tool_result(item.get("call_id"), item.get("output")))
        elif item.get("role", "assistant") != "assistant":
            messages.append({"role": item["role"], "content": item.get("content")})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            _add_item(messages[-1], type_name, item)
    return messages


def _add_item(reply: Json, type_name: str, item: Json) -> None:
    if type_name == "reasoning":
        reply["reasoning_content"] = extract_text(item.get("content") or item.get("summary"))
    elif type_name.endswith("_call"):
        arguments = item.get("arguments", item.get("input"))
        reply["tool_calls"].append(
            _build_tool_call(item.get("call_id"), item.get("name", type_name), arguments)
        )
    else:
        reply["content"] += extract_text(item.get("content"))
