"""The client's request, as hooks see it."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]  # one message in the OpenAI chat format


@dataclass
class Request:
    """A client's request, before the template renders it. A text completion has no messages."""

    messages: list[Message] = field(default_factory=list)  # the conversation, oldest first
    tools: list[dict[str, Any]] | None = None  # the tool definitions, in the OpenAI format
    stop: list[str] = field(default_factory=list)  # the stop sequences
    client: str = ""  # the User-Agent header
    pin: bool = False  # the `qmlx_pin` field: protect the system prompt from eviction on disk
    # The client's arguments for the chat template. Hooks may add those that the template reads.
    template_arguments: dict[str, Any] = field(default_factory=dict)
    # The tools to render, if not `tools`. The host's parser and grammar still get `tools`.
    rendered_tools: list[dict[str, Any]] | None = None
    # Render a later system message at its index, even if the template would reject or move it.
    system_in_place: bool = False
    # The text of system messages that the host moved up from the history before any hook saw them.
    late_system: list[str] = field(default_factory=list, repr=False)
    reasoning_effort: str = ""  # the field of that name, which the host may pass to the template
    enable_thinking: bool | None = None  # the top-level field, on a host that reads it
    # Digests of the fields and headers that identify the user, session or API key, by name.
    identity: dict[str, str] = field(default_factory=dict, repr=False)
    # The messages before `append_only` put an older preamble or change notices in them, or None.
    sent_messages: list[Message] | None = field(default=None, repr=False)
    # Why `append_only` discarded the first preamble of the conversation at this request; else "".
    append_only_restart: str = ""

    @property
    def has_only_rendered_tools(self) -> bool:
        """Whether the model sees tools although the client has none, so calls must be dropped."""
        return bool(self.rendered_tools and not self.tools)
