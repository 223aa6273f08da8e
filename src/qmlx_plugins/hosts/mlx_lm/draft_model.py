"""Combines a model and its draft model, so that the store keeps the caches of both."""

from typing import Any

import mlx.nn as nn
from mlx_lm.models.cache import KVCache, make_prompt_cache


class ModelWithDraft(nn.Module):  # type: ignore[misc]
    """Uses the host's cache layout: the model's layers, then the draft model's."""

    def __init__(self, model: Any, draft: Any) -> None:
        super().__init__()
        self.model, self.draft = model, draft
        self._draft_start = len(make_prompt_cache(model))

    def make_cache(self) -> list[Any]:
        return [*make_prompt_cache(self.model), *make_prompt_cache(self.draft)]

    def can_rewind(self) -> bool:
        """Return whether rejected draft tokens can be trimmed from the cache at any length."""
        return all(type(layer) is KVCache for layer in self.make_cache())

    def __call__(self, tokens: Any, cache: list[Any]) -> Any:
        self.draft(tokens, cache=cache[self._draft_start :])
        return self.model(tokens, cache=cache[: self._draft_start])
