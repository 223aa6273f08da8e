"""Rejects the requests that would kill the generation thread or write outside an array.

Where possible, a check runs the host's own code, so that it rejects only what would fail.
"""

import copy
from collections.abc import Callable
from dataclasses import fields, replace
from http import HTTPStatus
from typing import Any

import mlx.core as mx
from mlx_lm import server
from mlx_lm.models.cache import make_prompt_cache

from qmlx_plugins.engine.model import Ranks
from qmlx_plugins.hosts.common.ranks import reset_random_seed
from qmlx_plugins.hosts.mlx_lm.errors import RequestError
from qmlx_plugins.hosts.mlx_lm.hints import get_role_hint
from qmlx_plugins.hosts.patching.patch_points import PatchPoint, Wrapped
from qmlx_plugins.hosts.patching.workarounds import Workaround

SEED_RANGE = range(2**64)
# For each sampling field, a value with which the host's code works.
SAFE_SAMPLING_VALUES = {
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "xtc_threshold": 0.1,
    "xtc_probability": 0.0,
    "temperature": 0.0,
    "logit_bias": None,
    **{f"{kind}_context_size": 20 for kind in ("repetition", "presence", "frequency")},
    **{f"{kind}_penalty": 0.0 for kind in ("repetition", "presence", "frequency")},
}

WORKAROUND = Workaround(
    host="mlx-lm",
    affected_versions=("0.31", "0.32"),
    defect="Some invalid fields pass validation, such as a `top_k` above the vocabulary size. "
    "They kill the generation thread, or write outside an array.",
)


def create_field_error(field: str, reason: object) -> RequestError:
    return RequestError(HTTPStatus.BAD_REQUEST, f"{field}: {reason}")


def check_body(body: dict[str, Any], *, chat: bool) -> None:
    """Raise `RequestError` for a field whose type or range the host does not check.

    Call this on the HTTP thread, before any hook runs.
    """
    if chat and not _is_list_of(dict, body.get("messages")):
        raise create_field_error("messages", "must be a list of objects")
    if chat and not all(
        _is_list_of(dict, parts) for parts in _list_content_parts(body["messages"])
    ):
        raise create_field_error("messages", "each part of a message's content must be an object")
    if not chat and not isinstance(body.get("prompt"), str):
        raise create_field_error("prompt", "must be a string")
    stop = body.get("stop") or []
    stop_strings = [*stop] if isinstance(stop, list | dict) else [stop]
    if not (_is_list_of(str, stop_strings) and all(map(_is_unicode, stop_strings))):
        raise create_field_error("stop", "must be a string or a list of strings, in valid Unicode")
    if isinstance(seed := body.get("seed"), int) and seed not in SEED_RANGE:
        raise create_field_error("seed", f"must be from 0 to {SEED_RANGE[-1]}")
    if body.get("stream") and not isinstance(body.get("stream_options") or {}, dict):
        raise create_field_error("stream_options", "must be an object")
    bias = body.get("logit_bias")
    if isinstance(bias, dict) and not all(_call_succeeds(float, value) for value in bias.values()):
        raise create_field_error("logit_bias", "must map token ids to numbers")
    for field in ("adapters", "draft_model"):
        if not isinstance(body.get(field), str | None):
            raise create_field_error(field, "must be a string")
    if body.get("top_logprobs") is True:
        raise create_field_error("top_logprobs", "must be a number")


class RequestValidator:
    """The checks that need the model. Owned by the generation thread."""

    REQUIRED_SYMBOLS = (
        PatchPoint("mlx_lm.server:_make_sampler", "args, tokenizer"),
        PatchPoint("mlx_lm.server:_make_logits_processors", "args"),
        PatchPoint("mlx_lm.server:GenerationArguments", has="sampling logits chat_template_kwargs"),
        PatchPoint("mlx_lm.server:LogitsProcessorArguments", has="logit_bias"),
    )

    def __init__(self, model: Any, tokenizer: Any, ranks: Ranks) -> None:
        self._tokenizer, self._ranks = tokenizer, ranks
        # MLX is lazy: here and below, shapes and arguments are checked and nothing is computed.
        logits = model(mx.zeros((1, 1), mx.int32), cache=make_prompt_cache(model))
        self._vocabulary_size = logits.shape[-1]

    def check_sampling(self, options: Any) -> None:
        for token in options.logits.logit_bias or ():
            if not 0 <= token < self._vocabulary_size:
                raise create_field_error(
                    "logit_bias", f"token ids must be from 0 to {self._vocabulary_size - 1}"
                )
        try:
            self._run_sampler(options)
        except Exception as error:
            failure = self._find_invalid_field(copy.copy(options), error)
            reset_random_seed(self._ranks)
            raise failure from error

    def tokenize_request(self, tokenize: Wrapped, request: Any, options: Any) -> Any:
        """Return the result of `tokenize`, or raise a `RequestError` that names the bad field."""

        def tokenize_and_check(request: Any, options: Any) -> Any:
            result = tokenize(request, options)
            prompt = result[0]
            if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], int)):
                raise ValueError("gives no list of tokens")
            return result

        try:
            return tokenize_and_check(request, options)
        except Exception as error:
            plain_options = replace(options, chat_template_kwargs=None)
            arguments_without = {
                "chat_template_kwargs": (request, plain_options),
                "tools": (replace(request, tools=None), plain_options),
            }
            field = "messages" if request.request_type == "chat" else "prompt"
            for name, arguments in arguments_without.items():
                if _call_succeeds(tokenize_and_check, *arguments):
                    field = name
                    break
            hint = get_role_hint(request.messages) if field == "messages" else ""
            raise create_field_error(field, f"{error}{hint}") from error

    def _run_sampler(self, options: Any) -> None:
        logits = mx.zeros((1, self._vocabulary_size))
        for processor in server._make_logits_processors(options):
            logits = processor(mx.zeros(1, mx.int32), logits)
        server._make_sampler(options, self._tokenizer)(logits)

    def _find_invalid_field(self, options: Any, error: Exception) -> RequestError:
        """Reset the sampling fields one by one, and blame the one that removes `error`."""
        groups = copy.deepcopy((options.sampling, options.logits))
        options.sampling, options.logits = groups
        owners = {field.name: group for group in groups for field in fields(group)}
        for name, value in SAFE_SAMPLING_VALUES.items():
            setattr(owners[name], name, value)
            try:
                self._run_sampler(options)
            except Exception as remaining_error:
                if str(remaining_error) == str(error):
                    continue
            return create_field_error(name, error)
        return RequestError(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))


def _call_succeeds(function: Callable[..., object], *args: object) -> bool:
    try:
        function(*args)
    except Exception:
        return False
    return True


def _list_content_parts(messages: list[dict[str, Any]]) -> list[list[Any]]:
    return [parts for message in messages if isinstance(parts := message.get("content"), list)]


def _is_list_of(item_type: Any, value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, item_type) for item in value)


def _is_unicode(text: str) -> bool:
    return _call_succeeds(text.encode)
