"""Builders for small OpenAI-shaped requests."""

import json

RULES = "You are a careful build assistant.\nAnswer briefly.\nNever guess a file name."


def build_system_message(text=RULES):
    return {"role": "system", "content": text}


def build_user_message(text):
    return {"role": "user", "content": text}


def build_assistant_message(text="", **fields):
    return {"role": "assistant", "content": text, **fields}


def build_tool_call(arguments, **fields):
    function = {"name": "read", "arguments": arguments}
    return build_assistant_message(
        tool_calls=[{"id": "c1", "type": "function", "function": function}], **fields
    )


def build_tool_result(text):
    return {"role": "tool", "tool_call_id": "c1", "content": text}


def build_tool(name, description="Does a thing."):
    function = {"name": name, "description": description, "parameters": {"type": "object"}}
    return {"type": "function", "function": function}


def build_request(*messages, tools=None):
    return {"messages": list(messages), "tools": tools}


def build_turn(number, prompt=RULES, topic="the build", tools=None):
    """Build the request at index `number` of an append-only conversation."""
    messages = [build_system_message(prompt), build_user_message(f"Tell me about {topic}.")]
    for step in range(number):
        messages += [
            build_assistant_message(f"Part {step} of {topic}."),
            build_user_message(f"And after part {step}?"),
        ]
    return build_request(*messages, tools=tools)


def format_json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)
