"""Replaces the tokenizer while the server tokenizes a request, to encode incrementally."""

import copy
import functools
from typing import Any

import numpy as np
import orjson

from qmlx_plugins.chat import notice_rendering
from qmlx_plugins.chat.messages import extract_text
from qmlx_plugins.engine.prompt_layout import Renderer, Rendering, Tools
from qmlx_plugins.engine.tokenization import IncrementalEncoder, is_standard_tokenizer
from qmlx_plugins.hosts.common.template_overrides import TemplateOverrides
from qmlx_plugins.support.text import measure_common_prefix
from qmlx_plugins.types import Message, Request

# Template arguments that transformers passes to the tokenizer instead.
ENCODING_OPTIONS = {"padding", "truncation", "max_length", "tokenizer_kwargs", "return_tensors"}
PRESERVE_THINKING = "preserve_thinking"  # the template argument that keeps earlier reasoning
AFTER_LAST_QUESTION = "loop.index0 > ns.last_query_index"  # Qwen's condition for rendering it


class TokenizerProxy:
    """Owned by the generation thread. The host's own code still decides what is rendered."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.rendering: Rendering | None = None
        self.is_probing = False  # whether the host's own cache needs the end of the system prompt
        self.overrides = TemplateOverrides()  # of the current request
        self._encoder = IncrementalEncoder(tokenizer._tokenizer)
        self._is_standard = is_standard_tokenizer(tokenizer._tokenizer)
        self._generation_prompt = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tokenizer, name)

    def apply_chat_template(
        self,
        messages: list[Message],
        *,
        add_generation_prompt: bool,
        tokenize: bool,
        **options: Any,
    ) -> Any:
        overrides = self.overrides

        def apply_template(
            messages: list[Message], generation: bool = True, tokenize: bool = False
        ) -> Any:
            mode_options = {"add_generation_prompt": generation, "tokenize": tokenize}
            return _apply_template(self.tokenizer, overrides, messages, options | mode_options)

        if not add_generation_prompt:  # the host is looking for the end of the system prompt
            return apply_template(messages, False, tokenize) if self.is_probing else []
        if tokenize and not (self._is_standard and ENCODING_OPTIONS.isdisjoint(options)):
            return apply_template(messages, tokenize=True)
        text = apply_template(messages)
        if not (self._generation_prompt and text.endswith(self._generation_prompt)):
            try:
                history_end = measure_common_prefix(text, apply_template(messages, False))
                self._generation_prompt = text[history_end:]
            except Exception:  # a template may raise anything
                self._generation_prompt = ""
        if not tokenize:  # the host adds its images to the text, and then calls `encode`
            return text

        def render(other_messages: list[Message], tools: Tools | None) -> str:
            new_overrides = overrides if tools is None else overrides._replace(rendered_tools=tools)
            mode_options = {"add_generation_prompt": True, "tokenize": False}
            parsed = [*map(_parse_tool_arguments, other_messages)]
            return str(
                _apply_template(self.tokenizer, new_overrides, parsed, options | mode_options)
            )

        return self._encode_prompt(text, render)

    def encode(self, text: Any, **options: Any) -> Any:
        if self._is_standard and options == {"add_special_tokens": False}:
            return self._encode_prompt(text, None)
        return self.tokenizer.encode(text, **options)

    def rfind_think_start(self, tokens: list[int], start: int | None = None) -> Any:
        return self.tokenizer.rfind_think_start(
            tokens, start, self._find_search_end("think_start_tokens")
        )

    def rfind_think_end(self, tokens: list[int]) -> Any:
        return self.tokenizer.rfind_think_end(
            tokens, None, self._find_search_end("think_end_tokens")
        )

    def _find_search_end(self, marker: str) -> int | None:
        """Return the end of the last `marker`, so that the host's backward search starts there."""
        if self.rendering is None:
            return None
        marker_tokens, tokens = getattr(self.tokenizer, marker), self.rendering.encoded.tokens
        last_index = int(np.flatnonzero(tokens == marker_tokens[0]).max(initial=0))
        return min(len(tokens), last_index + len(marker_tokens))

    def _encode_prompt(self, text: str, render: Renderer | None) -> Any:
        encoded = self._encoder.encode(text)
        history_end = len(text.removesuffix(self._generation_prompt))
        self.rendering = Rendering(self._encoder, encoded, history_end, render)
        return encoded.tokens.tolist()


def validate_template(server: Any, provider: Any, request: Request) -> None:
    """Raise the error that the chat template raises for `request`. Any thread may call this."""
    if (tokenizer := provider.tokenizer) and tokenizer.has_chat_template:
        messages = copy.deepcopy(request.messages)
        server.process_message_content(messages)
        options = provider.cli_args.chat_template_args | request.template_arguments
        options |= {"tools": request.tools, "add_generation_prompt": True, "tokenize": False}
        _apply_template(tokenizer, TemplateOverrides.from_request(request), messages, options)


def _apply_template(
    tokenizer: Any, overrides: TemplateOverrides, messages: list[Message], options: dict[str, Any]
) -> Any:
    if overrides.template_arguments.get(PRESERVE_THINKING) and PRESERVE_THINKING not in options:
        options = _retain_tool_loop_reasoning(tokenizer.chat_template) | options
    options = overrides.select_arguments(tokenizer.chat_template) | options
    if overrides.rendered_tools is not None:
        options["tools"] = overrides.rendered_tools or None
    if not overrides.system_in_place:
        return tokenizer.apply_chat_template(messages, **options)
    render = functools.partial(tokenizer.apply_chat_template, **options | {"tokenize": False})
    text = notice_rendering.render_in_place(render, messages)
    return tokenizer.encode(text, add_special_tokens=False) if options["tokenize"] else text


def _retain_tool_loop_reasoning(template: object) -> dict[str, str]:
    """Return options that keep the reasoning of tool calls in a template without that argument.

    Qwen3 and Qwen3.5 drop it at the next user message. Rapid-MLX keeps it itself.
    """
    if not isinstance(template, str) or PRESERVE_THINKING in template:
        return {}
    edited = template.replace(AFTER_LAST_QUESTION, f"({AFTER_LAST_QUESTION} or message.tool_calls)")
    return {} if edited == template else {"chat_template": edited}


def _parse_tool_arguments(message: Message) -> Message:
    """Return `message` as the host gives it to a template: text joined, arguments parsed."""
    if isinstance(message.get("content"), list):
        message = message | {"content": extract_text(message["content"], "")}
    functions = (call.get("function", {}) for call in message.get("tool_calls") or ())
    if any(isinstance(function.get("arguments"), str) for function in functions):
        message = copy.deepcopy(message)
        for function in (call["function"] for call in message["tool_calls"]):
            if function["arguments"]:
                function["arguments"] = orjson.loads(function["arguments"])
    return message
