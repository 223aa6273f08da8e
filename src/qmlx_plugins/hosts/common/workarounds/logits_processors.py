"""Keeps a batch's list of logits processors aligned with its requests.

Rapid-MLX imports this module before mlx-lm, so mlx-lm is imported only by the probe.
"""

import importlib
from typing import Any

from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.patching.workarounds import Workaround


class LogitsProcessorsFix:
    REQUIRED_SYMBOLS = (
        PatchPoint("mlx_lm.generate:GenerationBatch", has="uids logits_processors"),
    )

    @patches("mlx_lm.generate:PromptProcessingBatch.extend", "self, ...", uses="logits_processors")
    @patches("mlx_lm.generate:GenerationBatch.filter", "self, ...", uses="logits_processors")
    def _normalize_processor_lists(self, modify_batch: HostCall, batch: Any) -> None:
        modify_batch()
        batch.logits_processors = [
            processors or [] for processors in batch.logits_processors[: len(batch.uids)]
        ]


class _StubBatch:
    """A batch of one request without processors. Every other attribute is an empty list."""

    def __init__(self) -> None:
        self.uids = [0]
        self.logits_processors: list[Any] = [[]]

    def __getattr__(self, name: str) -> list[Any]:
        return []


def _corrupts_processor_lists() -> bool:
    """Run no MLX operation, so that any thread can call this."""
    generate = importlib.import_module("mlx_lm.generate")
    filtered, extended = _StubBatch(), _StubBatch()
    generate.GenerationBatch.filter(filtered, [])
    generate.PromptProcessingBatch.extend(extended, _StubBatch())
    return bool(filtered.logits_processors) or None in extended.logits_processors


WORKAROUND = Workaround(
    host="mlx-lm",
    affected_versions=("0.31",),
    defect="When a batch mixes requests with and without a penalty or `logit_bias`, it applies "
    "one to the wrong request, or the generation thread dies.",
    patch_classes=(LogitsProcessorsFix,),
    is_needed=_corrupts_processor_lists,
    upstream_status="fixed in 0.32.2",
)
