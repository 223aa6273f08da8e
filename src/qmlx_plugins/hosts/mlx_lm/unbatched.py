"""The server's unbatched path, which serves `seed`, `--kv-bits`, images and a draft model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.engine.run import Run
from qmlx_plugins.hosts.common.batch_queue import generate
from qmlx_plugins.hosts.patching.patch_points import HostCall
from qmlx_plugins.store.layers import BatchSlot, Caches
from qmlx_plugins.support.tokens import to_token_array

Processor = Callable[[Any, Any], Any]


def stream_unbatched(
    engine: Engine,
    run: Run,
    prompt: list[int],
    stream_generate: HostCall,
    should_stop: Callable[[], bool],
    yield_to_waiting: Callable[[Run, Caches], None],
) -> Iterator[Any]:
    """Prefill all but the last token, split at checkpoints, then let the host's generator decode.

    `yield_to_waiting` is called between chunks, and may suspend the run.
    """
    model = engine.model
    last_index = len(prompt) - 1
    assert model
    options = stream_generate.get_arguments()
    caches, embeddings = options["prompt_cache"], options.get("input_embeddings")
    report_progress = options["prompt_progress_callback"]
    cached_tokens = run.cached_tokens
    total_tokens = len(prompt) - cached_tokens
    # A draft model leaves the caches ahead of the reply, and its penalties never count the prompt.
    has_draft_model = options.get("draft_model") is not None
    outcome = RunOutcome.STATE_INVALID

    def resume_if_suspended() -> int:
        """Return the run's position."""
        if run.is_suspended:
            caches[:] = run.resume_prefill()
        if embeddings is not None and run.position < cached_tokens:
            raise RuntimeError("the checkpoint of a suspended prompt with images was lost")
        run.bind_cache(lambda: BatchSlot(caches))  # quantizing replaces this list's layers
        return run.position

    try:
        with model.wire_memory():
            while resume_if_suspended() < last_index:
                start = run.position
                end = run.plan_chunk_end(last_index)
                report_progress(max(0, start - cached_tokens), total_tokens)
                engine.run_maintenance()
                if should_stop():
                    outcome = RunOutcome.INTERRUPTED
                    return
                chunk = slice(start - cached_tokens, end - cached_tokens)
                chunk_embeddings = None if embeddings is None else embeddings[chunk]
                model.prefill_chunk(caches, to_token_array(prompt[start:end]), chunk_embeddings)
                run.record_chunk(end)
                yield_to_waiting(run, caches)
        model.end_prefill(caches)
        options["prompt"] = prompt[last_index:]
        options["prompt_progress_callback"] = lambda count, _: report_progress(
            total_tokens - 1 + count, total_tokens
        )
        if embeddings is not None:
            options["input_embeddings"] = embeddings[-1:]
        if options["logits_processors"] and not has_draft_model and processors_receive_prompt():
            prompt_prefix = mx.array(prompt[:last_index], mx.int32)
            options["logits_processors"] = [
                _prepend_prompt(prompt_prefix, processor)
                for processor in options["logits_processors"]
            ]
        for response in stream_generate(**options):
            run.raise_if_invalid()
            run.record_token(response.token)
            # The host leaves its loop here at a stop string too.
            outcome = RunOutcome.STATE_INVALID if has_draft_model else RunOutcome.COMPLETED
            try:
                yield response
            finally:
                if engine.ranks.size > 1:
                    # mlx-lm 0.31 is evaluating the next token on this stream. A collective
                    # operation on the default stream would receive that token's data.
                    mx.synchronize(generate.generation_stream)
            engine.run_maintenance()
            if should_stop():
                return
            outcome = RunOutcome.STATE_INVALID
    except Exception as error:
        run.fail(error)
        raise
    finally:
        if outcome is RunOutcome.COMPLETED and run.turn and run.turn.outcome == "interrupted":
            outcome = RunOutcome.INTERRUPTED
        engine.defer_call(functools.partial(run.finish, outcome))


def _prepend_prompt(prompt_prefix: Any, processor: Processor) -> Processor:
    return lambda tokens, logits: processor(mx.concatenate([prompt_prefix, tokens]), logits)


@functools.cache
def processors_receive_prompt() -> bool:
    """Return whether `generate_step` passes the prompt to penalties. In mlx-lm 0.31 it does not."""
    token_counts: list[int] = []

    def record_length(tokens: Any, logits: Any) -> Any:
        token_counts.append(len(tokens))
        return logits

    def model(tokens: Any, cache: Any) -> Any:
        return mx.zeros((*tokens.shape, 2))

    steps = generate.generate_step(
        mx.array([0, 0]), model, max_tokens=1, prompt_cache=[], logits_processors=[record_length]
    )
    list(steps)
    return token_counts[0] > 1
