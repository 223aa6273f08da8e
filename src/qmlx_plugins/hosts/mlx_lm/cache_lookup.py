"""Tokenizes a request, and replaces the host's prompt cache with the store."""

import functools
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.engine.request_context import ContextCaches, ContextTokens
from qmlx_plugins.engine.scheduler.memory_planner import describe_overflow
from qmlx_plugins.hosts.mlx_lm import unbatched
from qmlx_plugins.hosts.mlx_lm.errors import RequestError
from qmlx_plugins.hosts.mlx_lm.model_loading import ModelLoader
from qmlx_plugins.hosts.mlx_lm.preemption import PrefillPreemptor
from qmlx_plugins.hosts.mlx_lm.prefill_coalescing import PrefillCoalescer
from qmlx_plugins.hosts.mlx_lm.request_context import MlxLmRequestContext, get_request_context
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, Wrapped, patches
from qmlx_plugins.support.tokens import to_token_array


class CacheLookup:
    """Owned by the generation thread.

    After `_tokenize` the host passes on only a request's tokens, and then only its caches.
    Those two lists therefore carry the request's context.
    """

    REQUIRED_SYMBOLS = (
        PatchPoint(
            "mlx_lm.server:ResponseGenerator._serve_single", uses="_tokenize stream_generate"
        ),
        PatchPoint("mlx_lm.generate:generate_step", "prompt, model, ..."),
        PatchPoint("mlx_lm.generate:generation_stream"),
    )

    def __init__(
        self,
        engine: Engine,
        model_loader: ModelLoader,
        coalescer: PrefillCoalescer,
        preemptor: PrefillPreemptor,
        is_stop_requested: Callable[[], bool],
    ) -> None:
        self._engine, self._model_loader, self._coalescer = engine, model_loader, coalescer
        self._preemptor, self._is_stop_requested = preemptor, is_stop_requested

    @patches(
        "mlx_lm.server:ResponseGenerator._tokenize",
        "self, tokenizer, request, args",
        uses="apply_chat_template",
    )
    def _wrap_tokenize(
        self, tokenize: HostCall, _: Any, tokenizer: Any, request: Any, args: Any
    ) -> Any:
        context = get_request_context(request)
        if proxy := self._model_loader.tokenizer_proxy:
            proxy.rendering = None
            proxy.is_probing = not self._engine.is_caching
            proxy.overrides = context.overrides
        encode: Wrapped = functools.partial(tokenize.function, proxy or tokenizer)
        if validator := self._model_loader.validator:
            validator.check_sampling(args)
            encode = functools.partial(validator.tokenize_request, encode)
        prompt, *other_results = encode(request, args)
        self._check_prompt_length(len(prompt))
        context.prompt = prompt
        context.rendering = proxy.rendering if proxy else None
        if hasattr(images := other_results[-1], "cache_key"):
            context.tokens = to_token_array(images.cache_key)
            images.cache_key = ContextTokens(images.cache_key, context)
        elif context.rendering:
            context.tokens = context.rendering.encoded.tokens
        else:
            context.tokens = to_token_array(prompt)
        return ContextTokens(prompt, context), *other_results

    def _check_prompt_length(self, token_count: int) -> None:
        """Reject a prompt that does not fit in the memory of every rank."""
        limit = self._engine.max_prompt_tokens
        limit = min(self._engine.ranks.all_gather(token_count if limit is None else limit))
        if token_count > limit:
            raise RequestError(HTTPStatus.BAD_REQUEST, describe_overflow(token_count, limit))

    @patches("mlx_lm.server:LRUPromptCache.fetch_nearest_cache", "self, model, tokens")
    def _wrap_fetch_nearest_cache(self, fetch: HostCall, _: Any, tokens: Any) -> Any:
        if not isinstance(tokens, ContextTokens):
            return fetch()
        context: MlxLmRequestContext = tokens.context
        if (caches := self._coalescer.start_request(context)) is not None:
            return caches, tokens[context.turn.cached_tokens :]
        host_caches, remaining_tokens = fetch(tokens=list(tokens))
        assert context.tokens is not None
        context.turn.tier = "host"
        cached_tokens = len(tokens) - len(remaining_tokens)
        self._engine.record_lookup(context.turn, context.tokens, cached_tokens)
        return host_caches, remaining_tokens

    @patches("mlx_lm.server:LRUPromptCache.insert_cache", "self, model, tokens, prompt_cache, ...")
    def _wrap_insert_cache(self, insert: HostCall, _: Any, prompt_cache: Any) -> None:
        if prompt_cache is not None and not isinstance(prompt_cache, ContextCaches):
            insert()

    @patches("mlx_lm.server:stream_generate", "model, tokenizer, prompt, ...")
    def _wrap_stream_generate(self, generate: HostCall, _: Any, prompt_cache: Any) -> Any:
        if not isinstance(prompt_cache, ContextCaches):
            return generate()
        context: MlxLmRequestContext = prompt_cache.context
        # Outside the batch loop, stopping one rank early would deadlock the others.
        context.detects_disconnect &= self._engine.ranks.size == 1

        def should_stop() -> bool:
            return self._is_stop_requested() or (
                context.detects_disconnect and context.is_disconnected()
            )

        assert context.run
        preempt = self._preemptor.preempt_unbatched
        return unbatched.stream_unbatched(
            self._engine, context.run, context.prompt, generate, should_stop, preempt
        )
