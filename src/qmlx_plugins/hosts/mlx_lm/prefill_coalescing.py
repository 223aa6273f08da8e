"""Lets one request prefill a long cold prefix, while others that share it wait for a checkpoint.

To the host, a waiting request is in the batch: it has a uid, and its client gets keep-alives.
Every decision uses only data that all ranks have, so the ranks stay synchronized.
"""

from typing import Any
from weakref import WeakKeyDictionary

from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.engine.request_context import ContextCaches
from qmlx_plugins.engine.run import Run
from qmlx_plugins.engine.scheduler.queue import MIN_SHARED_TOKENS
from qmlx_plugins.hosts.common.batch_driver import GENERATOR
from qmlx_plugins.hosts.common.batch_queue import allocate_uid, generate, insert_with_uid
from qmlx_plugins.hosts.mlx_lm.request_context import MlxLmRequestContext, PrefixWait
from qmlx_plugins.hosts.patching.patch_points import HostCall, Kwargs, PatchPoint, patches
from qmlx_plugins.support.tokens import Tokens, count_common_prefix
from qmlx_plugins.types import NEAR


class PrefillCoalescer:
    """Owned by the generation thread."""

    REQUIRED_SYMBOLS = (
        PatchPoint(GENERATOR, has="_uid_count prefill_step_size"),
        PatchPoint(f"{GENERATOR}._next", uses="prefill_step_size"),
        PatchPoint(
            "mlx_lm.generate:PromptProcessingBatch.Response",
            "uid, progress, end_of_segment, end_of_prompt, ...",
        ),
    )

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # The runs in a batch, as an ordered set.
        self._runs: WeakKeyDictionary[Run, None] = WeakKeyDictionary()
        # For each generator, by uid: the `insert_segments` arguments of the waiting requests.
        self._deferred_inserts: WeakKeyDictionary[Any, dict[int, Kwargs]] = WeakKeyDictionary()

    def start_request(
        self, context: MlxLmRequestContext
    ) -> ContextCaches[MlxLmRequestContext] | None:
        """Start the request's run and return its caches, or None if the host's cache serves it.

        If the request must wait, `context.prefix_wait` is set, and the caches are an empty list.
        """
        turn, tokens = context.turn, context.tokens
        assert tokens is not None
        turn.set_waiting_for(None)
        context.prefix_wait = wait = self._find_prefix_wait(context, tokens)
        if wait:
            wait.leader.checkpoint_roles.setdefault(wait.position, "fork")
            context.detects_disconnect = True
            turn.set_waiting_for(wait.leader.turn.uid if wait.leader.turn else None)
            return ContextCaches([], context)
        if started := self._engine.start_run(turn, tokens, context.rendering, can_defer=True):
            context.run, caches = started
            context.detects_disconnect = context.run.keeps_interrupted
            return ContextCaches(caches, context)
        return None

    def _find_prefix_wait(self, context: MlxLmRequestContext, tokens: Tokens) -> PrefixWait | None:
        """Return the wait that saves the most tokens, if it saves `MIN_SHARED_TOKENS` or more."""
        waits = []
        for run in [run for run in self._runs if not (run.has_ended or run.reply)]:
            common_length = count_common_prefix(run.tokens[:-1], tokens[:-1])
            nearby = [
                split
                for split in run.checkpoint_roles
                if common_length - NEAR <= split <= common_length
            ]
            position = max(nearby, default=common_length)
            if position >= run.position + MIN_SHARED_TOKENS:
                waits.append(PrefixWait(run, position))
        if not waits:
            return None
        best_wait = max(waits, key=lambda wait: wait.position)
        reserved_prefix = self._engine.reserve_prefix(context, tokens)
        cached_tokens = min(self._engine.ranks.all_gather(reserved_prefix.cached_tokens))
        return best_wait if best_wait.position >= cached_tokens + MIN_SHARED_TOKENS else None

    @patches(f"{GENERATOR}.insert_segments", "self, segments, max_tokens, caches, all_tokens, ...")
    def _wrap_insert_segments(self, insert: HostCall, generator: Any, caches: Any) -> Any:
        if not (caches and isinstance(caches[0], ContextCaches)):
            return insert()
        if run := caches[0].context.run:
            self._runs[run] = None
            return insert()
        uid = allocate_uid(generator)
        self._deferred_inserts.setdefault(generator, {})[uid] = insert.get_arguments()
        return [uid]

    @patches(f"{GENERATOR}.remove", "self, uids, ...")
    def _wrap_remove(self, remove: HostCall, generator: Any, uids: list[int]) -> Any:
        inserts = self._deferred_inserts.get(generator, {})
        for uid in inserts.keys() & uids:
            self._engine.release_reservation(_get_context(inserts.pop(uid)))
        return remove()

    @patches(f"{GENERATOR}.next", "self, ...")
    def _wrap_next(self, step: HostCall, generator: Any) -> Any:
        """End a leader's chunk where a request waits, and report its progress to that request."""
        if not (inserts := self._deferred_inserts.get(generator)):
            return step()
        for uid in sorted(inserts):
            if _get_wait(inserts[uid]).is_ready:
                self._admit_request(generator, uid, inserts.pop(uid))
        step_tokens = generator.prefill_step_size
        waits = map(_get_wait, inserts.values())
        distances = [wait.position - wait.leader.position for wait in waits]
        generator.prefill_step_size = min([step_tokens, *distances])
        try:
            prompt_responses, token_responses = step()
        finally:
            generator.prefill_step_size = step_tokens
        if prompt_responses:
            for uid, options in inserts.items():
                progress = _get_wait(options).leader.position, len(_get_context(options).prompt)
                response = generate.PromptProcessingBatch.Response(uid, progress, False, False)
                prompt_responses.append(response)
        return prompt_responses, token_responses

    def _admit_request(self, generator: Any, uid: int, options: Kwargs) -> None:
        """Insert a request under the `uid` that the host knows it by. It may have to wait again."""
        context = _get_context(options)
        options = options | {"caches": [self.start_request(context)]}
        cached_tokens = context.run.cached_tokens if context.run else 0
        insert_with_uid(generator, uid, context.prompt, cached_tokens, options)


def _get_context(insert_options: Kwargs) -> MlxLmRequestContext:
    context: MlxLmRequestContext = insert_options["caches"][0].context
    return context


def _get_wait(insert_options: Kwargs) -> PrefixWait:
    wait = _get_context(insert_options).prefix_wait
    assert wait
    return wait
