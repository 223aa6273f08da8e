"""Prefills a `json_schema` request in scheduled chunks, before the host's constrained decoding."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.engine.run import Run
from qmlx_plugins.hosts.rapid_mlx.served_model import ServedModel
from qmlx_plugins.store.layers import BatchSlot, Caches
from qmlx_plugins.support.errors import log_exceptions


class GuidedPrefill:
    """Prefills all but the prompt's last token. Owned by the generation thread."""

    def __init__(
        self,
        served_model: ServedModel,
        start_run: Callable[[], tuple[Run, Caches] | None],
        is_aborted: Callable[[], bool],
    ) -> None:
        self.run: Run | None = None  # stays None if the host must prefill the prompt
        self.outcome = RunOutcome.INTERRUPTED  # until decoding ends
        self._served_model, self._engine = served_model, served_model.engine
        self._start_run, self._is_aborted = start_run, is_aborted
        self._caches: Caches = []
        self._error: Exception | None = None

    def advance_prefill(self) -> bool:
        """Prefill one chunk, if the scheduler selects this run. Return whether any work remains."""
        if self._is_aborted() or not (run := self.run or self._admit_run()):
            return False
        try:
            self._engine.run_maintenance()
            if run.has_ended:
                raise RuntimeError("the model was unloaded during the prefill")
            scheduler = self._served_model.scheduler
            generator, waiting_count = scheduler.batch_generator, len(scheduler.waiting)
            if not self._served_model.batch_driver.select_unbatched(run, generator, waiting_count):
                return True
            return self._prefill_chunk(run)
        except Exception as error:
            run.fail(error)
            self._error = error
            return False

    def get_caches(self) -> Caches:
        """Return the prefilled caches, or raise the error that ended the prefill."""
        if self._error:
            raise self._error
        return self._caches

    def finish_run(self) -> None:
        if run := self.run:
            self._served_model.batch_driver.unbatched_runs.pop(run, None)
            self._engine.defer_call(lambda: run.finish(self.outcome))

    def _admit_run(self) -> Run | None:
        with log_exceptions("resuming a guided prompt"):
            if started := self._start_run():
                self.run, self._caches = started
                self._served_model.batch_driver.unbatched_runs[self.run] = self._caches
        return self.run

    def _prefill_chunk(self, run: Run) -> bool:
        """Return whether tokens remain before the last one."""
        model, caches, last_index = self._engine.model, self._caches, len(run.tokens) - 1
        assert model
        if run.is_suspended:
            caches[:] = run.resume_prefill()
        run.bind_cache(lambda: BatchSlot(caches))
        if run.position < last_index:
            end = run.plan_chunk_end(last_index)
            model.prefill_chunk(caches, run.tokens[run.position : end])
            run.record_chunk(end)
        if run.position < last_index:
            return True
        model.end_prefill(caches)
        return False


class RestoredModel:
    """Replaces the model in the host's constrained decoding loop, which feeds the whole prompt.

    The prompt is already prefilled, so only its last token is computed.
    """

    def __init__(self, model: Any, run: Run, get_caches: Callable[[], Caches]) -> None:
        self._model, self._run = model, run
        self.make_cache = get_caches  # the host's `make_prompt_cache` calls it
        self._fed_token_count = 0

    def __call__(self, token_ids: Any, cache: Caches) -> Any:
        run = self._run
        run.raise_if_invalid()
        tokens, start = token_ids[0].tolist(), self._fed_token_count
        self._fed_token_count += len(tokens)
        if start >= len(run.tokens):
            logits = self._model(token_ids, cache=cache)
            run.record_token(*tokens)
            return logits
        if tokens != run.tokens[start : self._fed_token_count].tolist():
            raise ValueError(f"the host's prompt tokens differ from ours after position {start}")
        if self._fed_token_count < len(run.tokens):
            return None
        logits = self._model(token_ids[:, -1:], cache=cache)
        mx.eval(logits)
        run.record_chunk(len(run.tokens))
        return logits
