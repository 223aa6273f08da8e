"""Maps OpenAI's `developer` role, which templates such as Qwen's reject, to `system`.

Those templates allow one system message, at the start. So the leading instructions are joined
into one, and a later developer message becomes a user message.
"""

from itertools import takewhile

from qmlx_plugins import hookimpl
from qmlx_plugins.types import Message, Request


@hookimpl
def qmlx_prepare_request(request: Request) -> None:
    messages = request.messages
    leading = list(takewhile(lambda m: m.get("role") in ("system", "developer"), messages))
    if any(message["role"] == "developer" for message in leading):
        text = "\n\n".join(map(_extract_text, leading))
        messages[: len(leading)] = [{"role": "system", "content": text}]
    for message in messages:
        if message.get("role") == "developer":
            message["role"] = "user"


def _extract_text(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
