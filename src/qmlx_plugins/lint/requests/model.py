"""Compares two requests with a model's chat template and tokeniser, for `--model`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from qmlx_plugins.chat.divergence import Divergence, find_argument_change
from qmlx_plugins.chat.divergence.token_overlap import count_retained_tokens
from qmlx_plugins.chat.messages import (
    SYSTEM_ROLES,
    Chat,
    extract_text,
    get_function,
    parse_arguments,
    validate_object_list,
)
from qmlx_plugins.chat.rules import REPLY_MISSING, TEMPLATE_ARGUMENT, TEMPLATE_REWRITE, Cadence
from qmlx_plugins.lint import rules, template_checks
from qmlx_plugins.lint.template import ChatTemplate, TemplateRenderError
from qmlx_plugins.support.errors import InputError
from qmlx_plugins.support.text import find_differing_lines, measure_common_prefix
from qmlx_plugins.support.tokens import count_common_prefix, to_token_array

# Some templates append an end token to the last message only. This is its maximum length.
_CLOSING_CHARACTERS = 24
_ARGUMENTS = "template_arguments"
_REASONING_ARGUMENTS = ("preserve_thinking", "clear_thinking")  # set by `append_only`


class Model:
    """A chat template and a tokeniser. No weights and no model code are loaded."""

    def __init__(self, name: str) -> None:
        directory = _find_model_directory(name)
        try:
            self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        except Exception as error:  # tokenizers raises the base class
            raise InputError(f"cannot read {directory / 'tokenizer.json'}: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.template_path, self.template = _load_template(directory)
        self.rewrite_fix = template_checks.suggest_rewrite_fix(self.template)
        self._reasoning_fields = list(template_checks.find_reasoning_fields(self.template))

    def count_tokens(self, text: str) -> int:
        return len(self._encode_text(text))

    def compare_requests(
        self, old: dict[str, Any], new: dict[str, Any], divergence: Divergence | None
    ) -> tuple[Divergence, int] | None:
        """Check `divergence` against the rendered prompts, and count the tokens prefilled again."""
        before, after = self._render_request(old), self._render_request(new)
        if len(before) - measure_common_prefix(before, after) <= (
            0 if divergence else _CLOSING_CHARACTERS
        ):
            return (divergence, 0) if divergence and divergence.rule is REPLY_MISSING else None
        if old[_ARGUMENTS] != new[_ARGUMENTS]:  # report the cause of the earliest difference
            other = self._render_request(old | {_ARGUMENTS: new[_ARGUMENTS]})
            if measure_common_prefix(before, other) < min(
                len(before), measure_common_prefix(other, after) + 1
            ):
                divergence = find_argument_change(Chat.from_request(old), Chat.from_request(new))
            elif divergence and divergence.rule is TEMPLATE_ARGUMENT:
                return self.compare_requests(old | {_ARGUMENTS: new[_ARGUMENTS]}, new, None)
        if divergence is None or divergence.rule is REPLY_MISSING:
            divergence = self._describe_rewrite(before, after, new)
        tokens = [to_token_array(self._encode_text(text)) for text in (before, after)]
        start = count_common_prefix(*tokens)
        return divergence, count_retained_tokens(*(each[start:] for each in tokens))

    def _describe_rewrite(self, before: str, after: str, request: dict[str, Any]) -> Divergence:
        summary = "The messages only grew, but the template rendered earlier ones anew."
        texts = find_differing_lines(before, after)
        divergence = Divergence(
            TEMPLATE_REWRITE, None, "template", *texts, summary, 0, Cadence.TURN
        )
        is_fixable = any(
            s in self.rewrite_fix and s not in request[_ARGUMENTS] for s in _REASONING_ARGUMENTS
        )
        return replace(divergence, append_only_fraction=float(is_fixable))

    def find_ignored_reasoning(self, chat: Chat, start: int) -> tuple[Divergence, int] | None:
        """Find reasoning, from history index `start`, in a field that the template ignores."""
        fields = self._reasoning_fields
        for index, message in enumerate(chat.history[start:], len(chat.system) + start):
            if fields and message.calls and message.reasoning_field not in ("", *fields):
                field, text = (
                    message.reasoning_field,
                    find_differing_lines(message.reasoning, "")[0],
                )
                summary = f"Message {index} sends `{field}`, but the template reads `{fields[0]}`."
                divergence = Divergence(
                    rules.REASONING_FIELD, index, "assistant", "", text, summary, message.size
                )
                return replace(divergence, cadence=Cadence.REQUEST), self.count_tokens(
                    message.reasoning
                )
        return None

    def _encode_text(self, text: str) -> list[int]:
        valid = text.encode(errors="replace").decode()
        return list(self._tokenizer.encode(valid, add_special_tokens=False).ids)

    def _render_request(self, request: dict[str, Any]) -> str:
        """Render `request`. If the template rejects it, merge its system messages as servers do."""
        messages = [_normalize_message(message) for message in request["messages"]]
        variables = request[_ARGUMENTS] | {"tools": request["tools"]}
        try:
            return self.template.render(variables | {"messages": messages})
        except TemplateRenderError:
            system = "\n\n".join(m["content"] for m in messages if m["role"] in SYSTEM_ROLES)
            rest = [m for m in messages if m["role"] not in SYSTEM_ROLES]
            merged = [{"role": "system", "content": system}, *rest]
            return self.template.render(variables | {"messages": merged})


def _normalize_message(message: dict[str, Any]) -> dict[str, Any]:
    normalized = {
        **message,
        "role": message.get("role"),
        "content": extract_text(message.get("content")),
    }
    if calls := validate_object_list(normalized.pop("tool_calls", None), "tool_calls"):
        normalized["tool_calls"] = [{**call, "function": _parse_tool_call(call)} for call in calls]
    return normalized


def _parse_tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = get_function(call)
    return {**function, "arguments": parse_arguments(function.get("arguments") or {})}


def _find_model_directory(name: str) -> Path:
    if (directory := Path(name).expanduser()).is_dir():
        return directory
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, "tokenizer.json")
    except ValueError:
        cached = None
    if not isinstance(cached, str):
        raise InputError(f"--model {name}: not a directory, and not in the Hugging Face cache")
    return Path(cached).parent


def _load_template(directory: Path) -> tuple[Path, ChatTemplate]:
    path, jinja = directory / "tokenizer_config.json", directory / "chat_template.jinja"
    try:
        config = dict(json.loads(path.read_bytes())) if path.exists() else {}
        text = jinja.read_text("utf-8-sig") if jinja.exists() else config.get("chat_template")
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"cannot read the chat template in {directory}: {error}") from error
    if isinstance(text, list):
        named = {
            entry.get("name"): entry.get("template")
            for entry in validate_object_list(text, path.name)
        }
        text = named.get("default")
    if not isinstance(text, str):
        raise InputError(f"{directory} has no chat template")
    special = {
        key: str(value.get("content") if isinstance(value, dict) else value)
        for key, value in config.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    return jinja if jinja.exists() else path, ChatTemplate(text, special)
