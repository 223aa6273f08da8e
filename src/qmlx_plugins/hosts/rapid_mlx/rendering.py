"""Tokenizes and renders prompts exactly as Rapid-MLX does."""

import copy
import functools
import threading
from collections import deque
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from rapid_mlx.api.tool_calling import convert_tools_for_template
from rapid_mlx.api.utils import decode_inline_tool_call_arguments, extract_multimodal_content
from rapid_mlx.service.helpers import served_chat_template

from qmlx_plugins.chat import notice_rendering
from qmlx_plugins.chat.messages import SYSTEM_ROLES, find_history_start
from qmlx_plugins.engine.prompt_layout import Rendering, Tools
from qmlx_plugins.engine.tokenization import EncodedText, IncrementalEncoder
from qmlx_plugins.hosts.common.template_overrides import TemplateOverrides
from qmlx_plugins.hosts.patching.patch_points import Kwargs, Wrapped
from qmlx_plugins.support.text import measure_common_prefix
from qmlx_plugins.support.tokens import to_token_array
from qmlx_plugins.types import Message

PROBE_TEXT = "one two"


class HostEncoder(IncrementalEncoder):
    """A thread-safe encoder that, like the host, lets the tokenizer add special tokens."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(getattr(tokenizer, "_tokenizer", tokenizer))
        self._host_encode, self._lock = tokenizer.encode, threading.Lock()
        self._leading_tokens = to_token_array(tokenizer.encode(""))
        self._last: EncodedText | None = None
        self._matches_host = self.is_incremental and (
            self._prepend_leading_tokens(self._encode_full(PROBE_TEXT)).tokens.tolist()
            == list(tokenizer.encode(PROBE_TEXT))
        )

    def clone(self) -> Self:
        clone = super().clone()
        clone._lock = threading.Lock()
        return clone

    def encode(self, text: str) -> EncodedText:
        with self._lock:
            if self._last is None or self._last.text != text:
                self._last = (
                    self._prepend_leading_tokens(super().encode(text))
                    if self._matches_host
                    else self._encode_with_host(text)
                )
            return self._last

    def count_tokens(self, text: str) -> int:
        """Count the tokens of `text`, excluding those that the tokenizer adds."""
        return len(self.encode(text).tokens) - len(self._leading_tokens)

    def _encode_with_host(self, text: str) -> EncodedText:
        return EncodedText(text, to_token_array(self._host_encode(text)), to_token_array([]), None)

    def _prepend_leading_tokens(self, encoded: EncodedText) -> EncodedText:
        leading = self._leading_tokens
        if not len(leading) or encoded.offsets is None:
            return encoded
        tokens = np.concatenate([leading, encoded.tokens])
        offsets = np.concatenate([np.zeros_like(leading), encoded.offsets])
        return EncodedText(encoded.text, tokens, encoded.anchors + len(leading), offsets)


@dataclass
class TemplateCall:
    """One call of the host's chat template, with the messages after the host's conversion."""

    host: Any
    apply_template: Wrapped  # the host's own method
    messages: list[Message]
    options: Kwargs
    overrides: TemplateOverrides
    history_text: str | None = None  # the text without the generation prompt

    def __post_init__(self) -> None:
        self.text: str = self._render_messages(self.messages)

    def create_rendering(
        self, encoder: IncrementalEncoder, prompt: object, client_messages: list[Message]
    ) -> Rendering | None:
        """Return the rendering of `prompt`, or None if it does not begin with this call's text."""
        if not (isinstance(prompt, str) and prompt.startswith(self.text)):
            return None

        @functools.cache
        def is_flattened() -> bool:
            """In the vision lane, flattening depends on the route and on the images."""
            for flatten in (False, True) if self.host.is_mllm else (True,):
                if (
                    self._render_messages(
                        self._adapt_messages(client_messages, client_messages, flatten)
                    )
                    == self.text
                ):
                    return flatten
            raise ValueError("the host's conversion of these messages cannot be reproduced")

        def render(messages: list[Message], tools: Tools | None) -> str:
            return self._render_messages(
                self._adapt_messages(messages, client_messages, is_flattened()), tools
            )

        history_end = measure_common_prefix(prompt, self.history_text or self.text)
        return Rendering(encoder, encoder.encode(prompt), history_end, render)

    def _adapt_messages(
        self, messages: list[Message], client_messages: list[Message], flatten: bool
    ) -> list[Message]:
        """Convert `messages`. Reuse an unchanged system prompt, which the host may extend."""
        start = find_history_start(messages)
        if messages[:start] != client_messages[: find_history_start(client_messages)]:
            return convert_messages(self.host, messages, flatten)
        system = self.messages[: find_history_start(self.messages)]
        return [*system, *convert_messages(self.host, messages[start:], flatten)]

    def _render_messages(self, messages: list[Message], tools: Tools | None = None) -> str:
        overrides, options = self.overrides, dict(self.options)
        if (tools := overrides.rendered_tools if tools is None else tools) is not None:
            options["tools"] = convert_tools_for_template(tools)
        if arguments := overrides.select_arguments(served_chat_template(self.host)):
            options["chat_template_kwargs"] = arguments | (
                options.get("chat_template_kwargs") or {}
            )
        render = functools.partial(self.apply_template, **options)
        return (
            notice_rendering.render_in_place(render, messages)
            if overrides.system_in_place
            else render(messages)
        )


class GenerationPromptCache:
    """The template's recent generation prompts, which make a second rendering unnecessary."""

    def __init__(self) -> None:
        self._suffixes: deque[tuple[object, str]] = deque(maxlen=8)

    def render_history(self, template: TemplateCall) -> str:
        """Return the text of `template` without its generation prompt."""
        options, text = template.options, template.text
        roles = [message.get("role") for message in template.messages[-1:]]
        key = served_chat_template(template.host), options, template.overrides, roles
        for cached_key, suffix in list(self._suffixes):
            if text.endswith(suffix) and cached_key == key:
                return text.removesuffix(suffix)
        history = replace(template, options=options | {"add_generation_prompt": False}).text
        if text.startswith(history) and text != history:
            self._suffixes.appendleft((key, text.removeprefix(history)))
        return history


def convert_messages(host: Any, messages: list[Message], flatten: bool) -> list[Message]:
    """Return a client's `messages` as the chat route passes them to the template."""
    converted, has_native_tools = copy.deepcopy(messages), host.preserve_native_tool_format
    if flatten:
        converted = extract_multimodal_content(converted, preserve_native_format=has_native_tools)[
            0
        ]
    elif has_native_tools:
        decode_inline_tool_call_arguments(converted)
    return [
        message | {"role": "system"} if _is_system(message) else message for message in converted
    ]


def _is_system(message: Message) -> bool:
    return message.get("role") in SYSTEM_ROLES
