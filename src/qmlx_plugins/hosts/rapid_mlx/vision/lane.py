"""One model's vision lane: its prompts, their prefill, and their runs."""

import asyncio
import functools
from collections.abc import Collection, Generator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from rapid_mlx.request import RequestStatus

from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.engine.prompt_layout import Rendering
from qmlx_plugins.engine.run import Run
from qmlx_plugins.engine.scheduler.queue import MIN_SHARED_TOKENS
from qmlx_plugins.engine.tokenization import EncodedText, IncrementalEncoder
from qmlx_plugins.hosts.common.device import get_working_set_bytes
from qmlx_plugins.hosts.rapid_mlx.vision.model import VisionModel
from qmlx_plugins.store.layers import BatchSlot, Caches
from qmlx_plugins.support.errors import report_error
from qmlx_plugins.support.text import measure_common_prefix
from qmlx_plugins.support.tokens import align_to_image_start, to_token_array
from qmlx_plugins.types import NEAR, Turn

TAIL_TOKENS = 16  # logits for this many tokens cost less than another forward pass
WORD_TOKENS = 4  # texts that diverge inside a word may differ from its first token
POLL_SECONDS = 0.01
MEMORY_FRACTION = 0.9  # of the working set: where the host's text lane starts to evict


@dataclass
class VisionPrompt:
    encoded: EncodedText
    encoder: IncrementalEncoder  # keeps the prompt's images alive
    run: Run | None = None

    def estimate_shared_tokens(self, other: object) -> int:
        """Return a lower bound on the tokens that this prompt shares with the text `other`."""
        tokens, text = self.encoded.tokens, self.encoded.text
        if not isinstance(other, str) or self.encoded.offsets is None:
            return 0
        common_tokens = self.encoder.get_token_position(
            self.encoded, measure_common_prefix(text, other)
        )
        return align_to_image_start(tokens, max(0, common_tokens - WORD_TOKENS))


class VisionLane:
    """Owned by the generation thread. `wait_for_shared_prefix` runs on the event loop."""

    def __init__(self, engine: Engine, scheduler: Any, model: VisionModel) -> None:
        self.scheduler, self.model = scheduler, model
        self.runs: dict[int, Run] = {}  # by the generator's uid
        self.prompts: dict[str, VisionPrompt] = {}  # by request id, while it waits or runs
        self._engine = engine
        self._generator: Any = None
        self._prefilling_prompt: VisionPrompt | None = None
        self._started_request_id = ""  # the id of the latest request whose prefill began
        self._waiting_texts: list[object] = []
        self.tokenizer = getattr(scheduler.processor, "tokenizer", scheduler.processor)
        self._encoder = IncrementalEncoder(self.tokenizer)
        # Yield between chunks, to handle disconnects, signals and the text scheduler's steps.
        scheduler.cooperative_prefill = scheduler.config.completion_batch_size == 1
        scheduler._ensure_batch_generator()  # or the first request waits for its imports
        scheduler.batch_generator.cooperative_prefill = scheduler.cooperative_prefill

    def get_prompt(self, request: Any) -> VisionPrompt:
        """Return the encoded prompt of `request`. Raise if it is invalid or unsupported."""
        if request.request_id not in self.prompts:
            self.prompts[request.request_id] = self._encode_prompt(request)
        return self.prompts[request.request_id]

    def discard_prompts(self, request_ids: Collection[str]) -> None:
        """Drop the prompts of `request_ids`, and finish those of their runs that are suspended."""
        for request_id in request_ids:
            if (run := self.prompts.pop(request_id).run) and run.is_suspended:
                run.finish(RunOutcome.INTERRUPTED)

    def suspend_request(self, request: Any) -> None:
        """Stop the prefill of the running `request`, and return it to the host's queue."""
        uid = self.scheduler.request_id_to_uid[request.request_id]
        self.runs.pop(uid).suspend_prefill()
        self._generator.remove([uid])
        self._requeue_request(request.request_id)

    def _encode_prompt(self, request: Any) -> VisionPrompt:
        encoder, text = self._encoder, request.prompt
        if request.videos:
            raise ValueError("it has a video")
        if request.images:
            if self.model.images is None:
                raise ValueError("only Qwen3.5's images can be resumed")
            encoder = self.model.images.create_encoder(encoder, text, request.images)
        if isinstance(text, str):
            encoded = encoder.encode(text)
        else:
            encoded = EncodedText("", to_token_array(text), to_token_array([]), None)
        if not (len(encoded.tokens) and self.model.can_prefill(encoded.tokens)):
            raise ValueError("its tokens are not valid")
        return VisionPrompt(encoded, encoder)

    def start_run(
        self, uid: int, prompt: VisionPrompt, turn: Turn, rendering: Rendering | None
    ) -> Caches | None:
        if (started := self._engine.start_run(turn, prompt.encoded.tokens, rendering)) is None:
            return None
        prompt.run = started[0]
        return self.bind_caches(uid, prompt.run, started[1])

    def bind_caches(self, uid: int, run: Run, caches: Caches) -> Caches:
        """Tie `run` to the generator's `uid`, and return `caches` in the lane's classes."""
        slot = BatchSlot(self.model.convert_caches(caches))
        self.runs[uid] = run
        run.bind_cache(lambda: slot)
        return slot.caches

    def begin_prefill(self, request_id: str, prompt: VisionPrompt | None) -> None:
        self._prefilling_prompt, self._started_request_id = prompt, request_id

    def prefill_prompt(self, prompt: VisionPrompt, caches: Caches) -> Generator[None, None, Any]:
        """Prefill `prompt`, yielding between chunks, and return its last logits."""
        tokens, run = prompt.encoded.tokens, prompt.run
        position = yield_position = run.position if run else 0
        try:
            while end := self._plan_chunk_end(prompt, position):
                self.model.prefill_range(caches, tokens, position, end)
                if run:
                    run.record_chunk(end)
                position = end
                if min(position - yield_position, len(tokens) - position) > NEAR:
                    yield_position = position
                    yield
        finally:
            self._prefilling_prompt = None
        return self.model.compute_logits(caches, tokens, position, len(tokens))

    async def wait_for_shared_prefix(self, text: object) -> None:
        """Delay the text lane's prompt `text` while this lane prefills a prefix of it."""
        self._waiting_texts.append(text)
        try:
            while self.scheduler._running and self._is_prefilling_prefix(text):
                await asyncio.sleep(POLL_SECONDS)
        finally:
            self._waiting_texts.remove(text)

    def bind_generator(self, generator: Any) -> None:
        """Use `generator`. After an error the host creates a new one, whose uids restart."""
        if generator is not self._generator:
            self.finish_runs(RunOutcome.KV_INVALID)
            self._generator = generator

    def record_tokens(self, responses: list[Any]) -> None:
        """Record each response's token, which the caches have processed, in its run."""
        batch = self._generator.active_batch
        # The model has one position shift per batch. The host sets it for a prompt it prefills.
        has_foreign_shift = self.model.language_adapter.shifts_positions and any(
            response.uid not in self.runs for response in responses
        )
        for response in responses:
            if (run := self.runs.get(uid := response.uid)) is None:
                continue
            run.record_token(response.token)
            if response.finish_reason is not None:
                run.bind_cache(functools.partial(BatchSlot, response.prompt_cache))
                response.prompt_cache = None  # a second reference would force a copy next turn
                del self.runs[uid]
                outcome = RunOutcome.STATE_INVALID if has_foreign_shift else RunOutcome.COMPLETED
                self._engine.defer_call(functools.partial(run.finish, outcome))
            elif len(run.reply) == 1:
                run.bind_cache(functools.partial(_find_batch_slot, batch, uid))
            if has_foreign_shift and uid in self.runs:
                self.runs.pop(uid).finish(RunOutcome.STATE_INVALID)

    def save_progress(self) -> None:
        for run in self.runs.values():
            run.share_progress(run.tokens)

    def finish_runs(self, outcome: RunOutcome) -> None:
        """Finish every run of a generator that will take no further step."""
        while self.runs:
            self.runs.popitem()[1].finish(outcome)

    def fail_runs(self, error: Exception) -> None:
        """Finish every run after a step has raised `error`."""
        report_error(error)
        while self.runs:
            self.runs.popitem()[1].fail(error)

    def requeue_all_except(self, rejected_request: Any) -> None:
        """Return the generator's other unprocessed requests to the host's queue."""
        for other in reversed(self._generator.unprocessed_requests):
            if other is not rejected_request:
                self._requeue_request(other.request_id)
        self._generator.unprocessed_requests = [rejected_request]

    def _requeue_request(self, request_id: str) -> None:
        scheduler = self.scheduler
        request = scheduler.running.pop(request_id)
        request.status = RequestStatus.WAITING
        scheduler.waiting.appendleft(request)
        del scheduler.uid_to_request_id[scheduler.request_id_to_uid.pop(request_id)]

    def _is_prefilling_prefix(self, text: object) -> bool:
        if (prompt := self._prefilling_prompt) and (run := prompt.run):
            common_tokens = prompt.estimate_shared_tokens(text)
            return (
                common_tokens - run.cached_tokens > MIN_SHARED_TOKENS
                and common_tokens - run.position > NEAR
            )
        first = next(iter(list(self.scheduler.requests.values())), None)
        # Until the first request starts its prefill, the common prefix is unknown.
        return first is not None and first.request_id != self._started_request_id

    def _plan_chunk_end(self, prompt: VisionPrompt, position: int) -> int | None:
        """Return the next chunk's end, or None if only the pass for the logits remains."""
        last, run = len(prompt.encoded.tokens) - 1, prompt.run
        if run:
            self._plan_shared_checkpoints(prompt, run)
        positions = (
            [checkpoint for checkpoint in run.checkpoint_roles if position < checkpoint <= last]
            if run
            else []
        )
        if position == last or (not positions and last - position < TAIL_TOKENS):
            return None
        end = max(positions, default=last)
        return run.plan_chunk_end(end) if run else min(end, position + self.model.chunk_tokens)

    def _plan_shared_checkpoints(self, prompt: VisionPrompt, run: Run) -> None:
        """Plan a checkpoint where each waiting prompt diverges from `prompt`."""
        waiting = [
            *(request.prompt for request in list(self.scheduler.waiting)),
            *self._waiting_texts,
        ]
        for common_tokens in sorted(map(prompt.estimate_shared_tokens, waiting)):
            nearest = max(
                [
                    run.cached_tokens,
                    *(
                        checkpoint
                        for checkpoint in run.checkpoint_roles
                        if checkpoint <= common_tokens + WORD_TOKENS
                    ),
                ]
            )
            if common_tokens > run.position and common_tokens - nearest > MIN_SHARED_TOKENS:
                run.checkpoint_roles[common_tokens] = "boundary"


def get_headroom() -> int:
    """Return the bytes that can be allocated before eviction should start."""
    return int(get_working_set_bytes() * MEMORY_FRACTION - mx.get_active_memory())


def _find_batch_slot(batch: Any, uid: int) -> BatchSlot:
    return BatchSlot(batch.cache, batch.uids.index(uid))
