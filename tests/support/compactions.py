"""Builds requests that repeat the conversation in `messages` in a transformed form."""

from qmlx_plugins.check.script import TOOLS

INSTRUCTION = {"role": "user", "content": "Summarise the work so far."}
SUMMARY_SYSTEM = {"role": "system", "content": "You write summaries of work logs."}
RESULT_LIMIT = 300


def build_summary_without_tools(messages):
    return [*messages, INSTRUCTION], None


def build_summary_under_other_system(messages):
    return [SUMMARY_SYSTEM, *messages[1:], INSTRUCTION], None


def build_summary_with_reordered_opening(messages):
    opening = messages[1] | {"content": messages[1]["content"][::-1]}
    return [SUMMARY_SYSTEM, opening, *messages[2:], INSTRUCTION], None


def build_mode_toggle(messages):
    system = messages[0] | {"content": messages[0]["content"] + "\n\nPlan only. Change no file."}
    return [system, *messages[1:], {"role": "user", "content": "What is next?"}], TOOLS


def build_transcript_summary(messages):
    parts = []
    for message in messages[1:]:
        text = message["content"]
        if message["role"] == "tool" and len(text) > RESULT_LIMIT:
            text = f"{text[:RESULT_LIMIT]}\n({len(text) - RESULT_LIMIT} characters omitted)"
        parts.append(f"{message['role'].upper()}: {text}")
        functions = (call["function"] for call in message.get("tool_calls", ()))
        parts += [f"CALL: {function['name']} {function['arguments']}" for function in functions]
    content = "<log>\n" + "\n\n".join(parts) + "\n</log>\n\nSummarise the log above."
    return [SUMMARY_SYSTEM, {"role": "user", "content": content}], None


def build_compacted_history(messages, summary, kept_count):
    summary_message = {"role": "user", "content": f"Summary so far:\n{summary}"}
    return [messages[0], summary_message, *messages[len(messages) - kept_count :]]


BUILDERS = (
    build_summary_without_tools,
    build_summary_under_other_system,
    build_mode_toggle,
    build_transcript_summary,
)
