"""Supports continuous MTP, which takes short cold requests from the generator and prefills them.

Every other speculative mode replaces only the decoding loop, which `BatchDriver` handles.
"""

import dataclasses
from typing import Any

import mlx.core as mx

from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.engine.run import Run
from qmlx_plugins.hosts.patching.patch_points import HostCall, Kwargs, PatchPoint, Wrapped, patches
from qmlx_plugins.hosts.rapid_mlx.served_model import ServedModel
from qmlx_plugins.store.layers import BatchSlot, Caches

MTP = "rapid_mlx.spec_decode.mtp"


class ContinuousMTP:
    REQUIRED_SYMBOLS = (
        PatchPoint(f"{MTP}.continuous_engine:RapidForwardSeams", has="model_forward"),
        PatchPoint(f"{MTP}.continuous_engine:PreparedLaneData", has="backend_state"),
        PatchPoint(f"{MTP}.continuous_driver:ContinuousMTPDriver", has="lane_uids"),
        PatchPoint(
            "rapid_mlx.scheduler:_install_continuous_mtp_router",
            uses="_continuous_mtp_runtime _continuous_mtp_driver",
        ),
    )

    def __init__(self, served_model: ServedModel) -> None:
        self._served_model = served_model

    @property
    def _generator(self) -> Any:
        return getattr(self._served_model.scheduler, "batch_generator", None)

    @patches(f"{MTP}.mlx_backend:RapidMLXSelfMTPBackend.prepare", "self, spec, forwards")
    def _wrap_prepare(self, prepare: HostCall, backend: Any, spec: Any, forwards: Any) -> Any:
        """Finish the run at the end of the prompt. After it, the cache contains draft tokens."""
        runtime = getattr(self._generator, "_continuous_mtp_runtime", None)
        is_served = runtime and runtime.compute is backend
        run = (
            self._served_model.batch_driver.get_run(self._generator, spec.uid)
            if is_served
            else None
        )
        if run is None or run.has_ended:
            return prepare()

        def forward(inputs: Any, cache: Caches, **options: Any) -> tuple[Any, Any]:
            return _prefill_chunk(run, forwards.model_forward, inputs, cache, options)

        try:
            lane = prepare(forwards=dataclasses.replace(forwards, model_forward=forward))
        except Exception as error:
            run.fail(error)
            raise
        run.finish(RunOutcome.STATE_INVALID)
        lane.backend_state["forwards"] = forwards
        return lane

    @patches(f"{MTP}.continuous_driver:ContinuousMTPDriver.next", "self")
    def _wrap_next(self, step: HostCall, driver: Any) -> Any:
        tokens = step()
        if driver is getattr(self._generator, "_continuous_mtp_driver", None):
            for token in tokens:
                if run := self._served_model.batch_driver.get_run(self._generator, token.uid):
                    run.record_token(token.token)
                    token.prompt_cache = None  # or the host's cache would keep a copy
        return tokens


def _prefill_chunk(
    run: Run, model: Wrapped, inputs: Any, cache: Caches, options: Kwargs
) -> tuple[Any, Any]:
    """Prefill `inputs`, split at each checkpoint. Return the last logits and all hidden states."""
    run.bind_cache(lambda: BatchSlot(cache))
    offset, token_count = run.position, inputs.shape[1]
    hidden_segments = []
    for start, end in run.iterate_chunks(offset + token_count):
        logits, hidden_states = model(
            inputs[:, start - offset : end - offset], cache=cache, **options
        )
        mx.eval([layer.state for layer in cache])
        hidden_segments.append(hidden_states)
    return logits, mx.concatenate(hidden_segments, axis=1)
