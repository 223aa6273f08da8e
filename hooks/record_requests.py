"""Saves each chat request to requests.jsonl, which `qmlx-lint` and `qmlx-plugins warm` read."""

from qmlx_plugins import hookimpl, journal
from qmlx_plugins.types import Request


@hookimpl(tryfirst=True)  # before other plugins edit it
def qmlx_prepare_request(request: Request) -> None:
    if not request.messages or request.pin:
        return
    record: dict[str, object] = {"messages": request.messages, "tools": request.tools}
    # The chat template may render these, so they are part of the prompt.
    options = {
        "chat_template_kwargs": request.template_arguments or None,
        "reasoning_effort": request.reasoning_effort or None,
        "enable_thinking": request.enable_thinking,
    }
    record |= {name: value for name, value in options.items() if value is not None}
    journal.append("requests", record)
