"""Connects a host's requests to the hooks and the store."""

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from qmlx_plugins.config import Config
from qmlx_plugins.engine.admission import admit_prompt
from qmlx_plugins.engine.clearing import ClearHandler
from qmlx_plugins.engine.idle.idle_scheduler import IdleScheduler
from qmlx_plugins.engine.labels import create_label
from qmlx_plugins.engine.memory_limit import compute_configured_limit, compute_default_limit
from qmlx_plugins.engine.model import Model, Ranks
from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.engine.policy import Policy
from qmlx_plugins.engine.prompt_layout import Rendering, compute_layout
from qmlx_plugins.engine.restore import find_best_hit
from qmlx_plugins.engine.run import Run
from qmlx_plugins.engine.scheduler.gpu_keep_alive import GpuKeepAlive
from qmlx_plugins.engine.scheduler.scheduler import Scheduler
from qmlx_plugins.engine.turns import TurnTracker, has_reply
from qmlx_plugins.plugins.runtime import Runtime
from qmlx_plugins.store.disk import DiskTier
from qmlx_plugins.store.layers import Caches
from qmlx_plugins.store.store import Store
from qmlx_plugins.support.errors import log_exceptions, set_device_error_handler
from qmlx_plugins.support.tokens import Tokens, count_common_prefix
from qmlx_plugins.types import Mark, Outcome, Role, Turn
from qmlx_plugins.types.roles import get_role_properties

MAINTENANCE_INTERVAL_SECONDS = 2.0  # between maintenance passes while requests are running
RELEASE_INTERVAL_SECONDS = 10.0  # between checks for idle conversations


class Usage(NamedTuple):
    memory_bytes: int = 0
    memory_limit: int = 0
    disk_bytes: int = 0
    disk_limit: int = 0
    written_bytes: int = 0  # since the server started
    idle_tokens: int = 0
    checkpoint_count: int = 0  # in memory
    written_today: int = 0  # by every server that shares the store


class ReservedPrefix(NamedTuple):
    cached_tokens: int  # tokens that a prompt would resume from
    is_in_memory: bool


class Engine:
    """The prompt cache of one model: its store, its scheduler, its runs and its idle work.

    Owned by the generation thread. Any thread may use `turns`, `usage` and `stop_requested`.
    """

    def __init__(self, runtime: Runtime, ranks: Ranks | None = None) -> None:
        self.runtime, self.ranks = runtime, ranks or Ranks()
        self.policy = Policy(runtime.plugins)
        settings = runtime.config.store
        disk = DiskTier(settings.dir, self.policy.rank_evictions) if settings.restore else None
        self.turns = TurnTracker(runtime.plugins, disk.records if disk else None)
        self.store = Store(disk, self.policy.rank_evictions, self.policy.allows_write)
        self.idle_scheduler = IdleScheduler(self.store, self.policy, self.turns)
        self._clear_handler = ClearHandler(self.store, self.turns, self._reset_idle_work)
        self.model: Model | None = None
        self.scheduler: Scheduler | None = None  # of `model`
        self.gpu_keep_alive = GpuKeepAlive()
        self.memory_cap: int | None = None  # the host's limit on the memory tier, in bytes
        # Bytes that the process may still allocate before the host evicts; may be negative.
        self.get_host_headroom: Callable[[], int | None] = lambda: None
        self.stop_requested, self.stopped = threading.Event(), threading.Event()
        self._usage = Usage()
        self._engines = [self]  # one for each model of this server; they share the list
        self._runs: list[Run] = []
        self._outputs: WeakKeyDictionary[Turn, Tokens] = WeakKeyDictionary()
        self._deferred: list[Callable[[], None]] = []
        self._config: Config | None = None
        self._written_at = self._released_at = time.monotonic()
        if disk:  # plugins may write records before a model is attached
            disk.set_limits(settings.disk_limit, settings.keep_free)

    @property
    def is_caching(self) -> bool:
        return bool(self.model and self.model.namespaces and self.policy.plans_checkpoints)

    @property
    def usage(self) -> Usage:
        engines = list(self._engines)
        usage = Usage(*map(sum, zip(*(engine._usage for engine in engines), strict=True)))
        if (disk := self.store.disk) is None:
            return usage
        return usage._replace(
            disk_bytes=disk.nbytes,
            disk_limit=disk.space.effective_limit,
            written_bytes=sum(
                engine.store.disk.written_bytes for engine in engines if engine.store.disk
            ),
            written_today=disk.written_today,
        )

    @property
    def is_persistent(self) -> bool:
        return self.store.disk is not None

    def create_secondary_engine(self) -> "Engine":
        """Create the engine of another model, on its own thread. Turns begin and end in `self`."""
        secondary = Engine(self.runtime)
        secondary.turns.open_turns = self.turns.open_turns
        secondary.stop_requested = self.stop_requested
        self.turns.listeners.append(secondary.turns.add_ended_turn)
        secondary._engines = self._engines
        self._engines.append(secondary)
        return secondary

    def limit_conversations(self, count: int) -> None:
        """Apply the host's limit on the number of conversations in memory."""
        self.store.max_trees = count

    def attach_model(self, model: Model | None) -> None:
        """Switch to the newly loaded `model`. None means that the host is about to unload."""
        self._finalize_ended_runs()
        self.model = model
        self._config = None
        self.scheduler = Scheduler(self.store, model, self.ranks) if model else None
        set_device_error_handler(self.store.memory.invalidate_leased if model else None)
        self._reset_idle_work()
        if model and self.store.disk and self.store.reader:
            self.store.reader.sync_index()
            self.store.disk.loaded_models += [namespace.model_id for namespace in model.namespaces]
        self._write_and_trim()

    @property
    def max_prompt_tokens(self) -> int | None:
        """The longest prompt that fits in memory; None if there is no limit. For any thread."""
        scheduler = self.scheduler
        return scheduler.memory_planner.max_prompt_tokens if scheduler and self.is_caching else None

    def describe_scheduler(self) -> dict[str, object]:
        """Return the scheduler's part of the status report. For any thread."""
        model = self.model
        attention_shape = model and model.memory_profile.attention_shape
        return {
            "is_preemptive": self.ranks.size == 1,
            "max_prompt_tokens": self.max_prompt_tokens,
            "uses_metal": bool(model and model.uses_metal),
            "keep_alive_kernels": self.gpu_keep_alive.kernel_count,
            "attention_shape": attention_shape,
            "refused_predictions": dict(self.idle_scheduler.refusal_counts),
        }

    def count_transform_tokens(self) -> Counter[str]:
        """Count the idle tokens of each transform, on all models. For any thread."""
        return sum(
            (engine.idle_scheduler.transforms.idle_token_counts for engine in self._engines),
            Counter(),
        )

    def reserve_prefix(self, request: object, tokens: Tokens) -> ReservedPrefix:
        """Look up a waiting request's prompt, and keep its hit in memory.

        The reservation ends when the run starts, or `request` is released or garbage-collected.
        """
        assert self.model
        self.run_maintenance()
        hit = find_best_hit(self.store, self.model, tokens, len(tokens) - 1)
        self.store.reservations[request] = hit.namespace, tokens
        return ReservedPrefix(hit.position, hit.tree is not None)

    def release_reservation(self, request: object) -> None:
        self.store.reservations.pop(request, None)

    def start_run(
        self, turn: Turn, tokens: Tokens, rendering: Rendering | None, *, can_defer: bool = False
    ) -> tuple[Run, Caches] | None:
        """Resume a prompt from the store. Return None if the host's own cache must serve it.

        With `can_defer`, the run starts suspended if other runs hold the memory that it needs.
        """
        started_at = time.perf_counter()
        self._finalize_ended_runs()
        if not (self.ranks.broadcast_value(self.is_caching) and len(tokens) and self.scheduler):
            return None
        self.gpu_keep_alive.record_request()
        for run in self._runs:
            run.share_progress(tokens)
        limit = len(tokens) - 1
        if turn.request.pin:  # only a position that the prefill passes can be pinned
            with log_exceptions("finding the system prompt"):
                layout = compute_layout(turn.request, tokens, rendering, 0, 0, 0)
                limit = min(limit, layout.varies_at or layout.system_end or limit)
        can_defer = can_defer and self.scheduler.is_preemptive and bool(self._runs)
        run, caches, stored_tokens, tier = admit_prompt(
            self.scheduler, tokens, limit, can_defer=can_defer
        )
        run.restore_limit = limit
        self._runs.append(run)
        for request, (_, reserved_tokens) in list(self.store.reservations.items()):
            if reserved_tokens is tokens and not isinstance(request, Run):
                self.release_reservation(request)
        run.turn = turn
        turn.tier, turn.stored_tokens = tier, stored_tokens
        turn.restore_seconds = time.perf_counter() - started_at
        self.record_lookup(turn, tokens, run.cached_tokens)
        self.scheduler.record_turn(turn)
        marks: list[Mark] = []
        with log_exceptions("planning checkpoints"):
            is_mostly_cached = run.cached_tokens > len(tokens) // 2
            run.lease.reused = (
                has_reply(turn.request) if turn.request.messages else is_mostly_cached
            )
            marks = self.policy.plan_turn_checkpoints(turn, run, rendering, stored_tokens)
            run.keeps_interrupted = self.policy.keeps_interrupted(turn)
        marks, run.keeps_interrupted = self.ranks.broadcast_value([marks, run.keeps_interrupted])
        run.plan_checkpoints([Mark(*mark) for mark in marks])
        run.system_end = max(
            (position for position, role in marks if get_role_properties(role).is_shared), default=0
        )
        self.idle_scheduler.register_turn(turn, rendering)
        return run, caches

    def record_lookup(self, turn: Turn, tokens: Tokens, cached_tokens: int) -> None:
        """Record a lookup, whether the store or the host answered it."""
        turn.tokens, turn.prompt_tokens, turn.cached_tokens = tokens, len(tokens), cached_tokens
        turn.read_tokens = cached_tokens
        turn.model = self.model.key if self.model else ""
        with log_exceptions("linking a turn to its conversation"):
            self.turns.link_previous_turn(turn)
            if turn.previous and turn.previous.tokens is not None:
                turn.shared_tokens = count_common_prefix(turn.previous.tokens, tokens)
                self.idle_scheduler.evaluate_predictions(turn.previous, turn)
        if self.ranks.rank == 0:
            self.runtime.plugins.get_turn_hooks(turn).qmlx_turn_started(turn=turn)

    def defer_call(self, work: Callable[[], None]) -> None:
        """Call `work` later, after the host has sent the tokens of the current step."""
        self._deferred.append(work)

    def run_maintenance(self) -> None:
        """Finalize ended runs and schedule due writes. Call between generation steps."""
        self._finalize_ended_runs()
        has_urgent_checkpoint = any(run.has_urgent_checkpoint for run in self._runs)
        if (
            has_urgent_checkpoint
            or time.monotonic() - self._written_at > MAINTENANCE_INTERVAL_SECONDS
        ):
            self._write_and_trim()

    def run_idle_work(self, waiting: Callable[[], bool]) -> None:
        """Run maintenance and idle prefill, until `waiting` returns True for a queued request.

        Call about ten times a second while no request is running.
        """
        self._finalize_ended_runs()
        for run in self._runs:  # the host failed before it started them
            run.finish(RunOutcome.STATE_INVALID)
        self._finalize_ended_runs()
        self._write_and_trim()
        if self.scheduler and not (self.store.writer and self.store.writer.is_busy):
            self.scheduler.memory_planner.measure_capacity()
        if self.model and self.runtime.config.scheduler.keep_gpu_awake:
            with log_exceptions("keeping the GPU awake"):
                self.gpu_keep_alive.run_if_due(self.model)
        if self.is_caching:
            with log_exceptions("prefilling ahead"), self._clear_handler.defer_clears():
                self.idle_scheduler.run_idle_work(
                    lambda: (
                        self.stop_requested.is_set() or self._clear_handler.is_pending or waiting()
                    ),
                    self.run_maintenance,
                )

    def shut_down(self, outcome: Outcome = "shutdown") -> None:
        """Checkpoint the running requests, flush the store and end every turn with `outcome`."""
        self._clear_handler.poll_clear_log()
        self._finalize_ended_runs()
        for run in self._runs:
            run.finish(RunOutcome.STATE_INVALID if outcome == "error" else RunOutcome.INTERRUPTED)
        with log_exceptions("saving the cache at shutdown"):
            for run in self._runs:
                self._label_checkpoints(run)
            self.store.flush_checkpoints()
        self.turns.end_all_turns(outcome)
        self.store.flush_records()

    def flush_store(self) -> None:
        """Write the pending checkpoints and records to disk, without stopping the engine."""
        self._clear_handler.poll_clear_log()
        self._finalize_ended_runs()
        self.store.flush_checkpoints()
        self.store.flush_records()

    def evict_one(self, *, protect_active: bool) -> bool:
        """Evict the lowest-ranked checkpoint from memory. Return whether memory was freed."""
        self.run_maintenance()
        return self.store.evict_one(protect_active=protect_active)

    def evict_all(self) -> None:
        """Evict every checkpoint from memory, except those that waiting requests have reserved."""
        self.run_maintenance()
        self.store.evict_to_limit(0, reason="the host cleared its idle cache")

    def clear_cache(self) -> None:
        """Delete the model's checkpoints from memory and disk. No request may be running."""
        if model := self.model:
            self.attach_model(model)  # cancels the pending idle work
            self.clear_memory()
            self.store.delete_model_files(
                {namespace.model_id.key for namespace in model.namespaces}
            )

    def export_checkpoints(
        self, roles: Collection[Role]
    ) -> Iterator[tuple[Tokens, Callable[[], Caches]]]:
        """Yield (tokens, copy_layers) for each checkpoint in memory with `roles`, oldest first."""
        self.run_maintenance()
        entries = self.store.memory.list_entries().values()
        for tree, checkpoint in sorted(entries, key=lambda entry: entry[1].used_at):
            if checkpoint.role in roles:
                yield checkpoint.tokens, functools.partial(tree.copy_layers, checkpoint)

    def clear_memory(self) -> None:
        """Free the memory tier's arrays now, on this thread, without saving them."""
        self.store.memory.trees.clear()

    def _reset_idle_work(self) -> None:
        self.idle_scheduler.attach_scheduler(self.scheduler if self.ranks.size == 1 else None)

    def _finalize_ended_runs(self) -> None:
        while self._deferred:
            self._deferred.pop(0)()
        with log_exceptions("applying `cache clear`"):
            self._clear_handler.apply_clears(self._runs)
        if ended_runs := [run for run in self._runs if run.has_ended]:
            self._runs = [run for run in self._runs if not run.has_ended]
            with log_exceptions("finalizing ended runs"):
                for run in ended_runs:
                    self._finalize_run(run)
                self._trim_memory()

    def _finalize_run(self, run: Run) -> None:
        """Mark the restored prefix as used, and the conversation's superseded branches as stale."""
        turn, namespace = run.turn, run.lease.namespace
        self._label_checkpoints(run)
        if run.cached_tokens:
            self.store.mark_used(namespace, run.tokens[: run.cached_tokens])
        if turn and (previous := self.turns.get_superseded_turn(turn)):
            paths = [
                *self.idle_scheduler.pop_predictions(previous),
                self._outputs.pop(previous, run.tokens),
            ]
            for path in paths:
                common_tokens = max(
                    count_common_prefix(path, run.tokens),
                    count_common_prefix(path, run.lease.tokens),
                )
                if common_tokens < len(path):
                    self.store.mark_stale(namespace, path, common_tokens)
        if turn:
            self.gpu_keep_alive.record_request()
            self._outputs[turn] = run.lease.tokens

    def _label_checkpoints(self, run: Run) -> None:
        if run.turn and self.model and self.is_persistent:
            label = create_label(run.turn, self.model.name)
            self.store.label_checkpoints(
                run.lease.namespace, run.lease.tokens, label, run.system_end
            )

    def _write_and_trim(self) -> None:
        self._written_at = time.monotonic()
        with log_exceptions("writing checkpoints"):
            for run in self._runs:
                run.has_urgent_checkpoint = False
                self._label_checkpoints(run)
            self._apply_config()
            self.store.schedule_writes()
            self._trim_memory()

    def _trim_memory(self) -> None:
        store = self.store
        self._set_memory_limit()
        has_freed = store.evict_to_limit()
        if (
            store.protects_active
            and time.monotonic() - self._released_at > RELEASE_INTERVAL_SECONDS
        ):
            self._released_at = time.monotonic()
            has_freed |= store.release_idle()
        if has_freed and self.model:
            self.model.release_memory()
        self._usage = Usage(
            store.memory.nbytes,
            store.memory_limit,
            idle_tokens=self.idle_scheduler.prefilled_tokens,
            checkpoint_count=sum(len(tree.checkpoints) for tree in store.memory.trees),
        )

    def _set_memory_limit(self) -> None:
        store = self.store
        configured_limit = compute_configured_limit(
            host_limit=self.memory_cap,
            server_limit=self.runtime.config.store.memory_limit,
            model_count=sum(engine.model is not None for engine in list(self._engines)),
            has_model=self.model is not None,
        )
        store.protects_active = configured_limit is None
        if configured_limit is not None:
            store.memory_limit = configured_limit
        elif self.model:
            store.memory_limit = compute_default_limit(
                spare=self.model.available_bytes,
                held=store.memory.nbytes,
                live=store.memory.active_bytes,
                headroom=self.get_host_headroom(),
            )

    def _apply_config(self) -> None:
        if self.model and self._config is not self.runtime.config:
            self._config = self.runtime.config
            self.store.set_disk_limits(self._config.store.disk_limit, self._config.store.keep_free)
