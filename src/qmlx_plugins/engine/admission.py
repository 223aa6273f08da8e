"""Creates the run for a new prompt: frees memory, then restores a checkpoint or defers that."""

from typing import Literal, NamedTuple

from qmlx_plugins.engine.restore import find_best_hit, restore_checkpoint
from qmlx_plugins.engine.run import Run
from qmlx_plugins.engine.scheduler.scheduler import Scheduler
from qmlx_plugins.store.layers import Caches
from qmlx_plugins.store.store import Hit
from qmlx_plugins.support.errors import log_exceptions
from qmlx_plugins.support.tokens import Tokens


class Admission(NamedTuple):
    run: Run
    caches: Caches  # empty if the run starts suspended
    stored_tokens: int  # the longest common prefix with any stored prompt
    tier: Literal["memory", "disk", "none"]  # where the checkpoint was found


def admit_prompt(scheduler: Scheduler, tokens: Tokens, limit: int, *, can_defer: bool) -> Admission:
    """Create a run that resumes from at most `limit` of `tokens`.

    With `can_defer`, the active conversation is not evicted, and the run starts suspended if its
    checkpoint does not fit in memory.
    """
    store, model, planner = scheduler.store, scheduler.model, scheduler.memory_planner
    with log_exceptions("freeing memory for a restore"):
        if not planner.can_restore_any(limit):
            hit = find_best_hit(store, model, tokens, limit)
            planner.evict_for_prompt(hit.namespace, tokens, limit, evicts_active=not can_defer)
            hit = find_best_hit(store, model, tokens, limit)
            if can_defer and not planner.can_restore(hit):
                return _admit_suspended(scheduler, tokens, hit)
    lease, caches, stored_tokens = restore_checkpoint(store, model, scheduler.ranks, tokens, limit)
    return Admission(Run(scheduler, lease, tokens), caches, stored_tokens, lease.tier)


def _admit_suspended(scheduler: Scheduler, tokens: Tokens, hit: Hit) -> Admission:
    run = Run(scheduler, scheduler.store.create_empty_lease(hit.namespace, []), tokens)
    run.lease.close()
    run.cached_tokens = hit.position
    run.defer_restore(hit.position)
    return Admission(run, [], hit.stored_tokens, "memory" if hit.checkpoint else "disk")
