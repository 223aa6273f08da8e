"""A state machine: after any sequence of operations, the answer matches a cold run."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

from qmlx_plugins.engine.outcome import RunOutcome
from tests.support import model_factory
from tests.support.harness import (
    EngineHarness,
    concatenate_tokens,
    generate_tokens,
    load_test_model,
)

EXAMPLES = 300 if os.environ.get("QMLX_LONG") else 6
LIMITS = st.sampled_from([None, 600_000, 0])


def count_common_prefix(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next(
        (index for index, (left, right) in pairs if left != right), min(len(first), len(second))
    )


@pytest.mark.parametrize("family", ["qwen3_5", "llama", "sliding"])
def test_any_sequence_of_operations_matches_a_cold_run(family, tmp_path, caplog):
    loaded = load_test_model(model_factory.build_family_model(family, tmp_path / "model"), step=48)

    class StoreStateMachine(RuleBasedStateMachine):
        @initialize(memory=LIMITS, disk=LIMITS)
        def start_engine(self, memory, disk):
            self.directory = Path(tempfile.mkdtemp(dir=tmp_path))
            self.limits = {"memory_limit": memory, "disk_limit": disk}
            lines = [
                f'{key} = "{limit} B"' for key, limit in self.limits.items() if limit is not None
            ]
            self.harness = EngineHarness(loaded, self.directory, "\n".join(lines))
            self.prompts, self.running = [generate_tokens(0, 0)], []
            self.latest = None  # the last prompt to finish, which must be warm

        @rule(
            base=st.integers(0, 9),
            removed_count=st.sampled_from([0, 0, 1, 40]),
            size_index=st.integers(0, 3),
        )
        def begin_run(self, base, removed_count, size_index):
            base_prompt = self.prompts[-1 - base % len(self.prompts)]
            suffix = generate_tokens(
                len(self.prompts),
                (0, 5, 70, 100)[size_index] if len(base_prompt) > removed_count else 70,
            )
            tokens = concatenate_tokens(
                base_prompt[: max(0, len(base_prompt) - removed_count)], suffix
            )
            run, caches = self.harness.begin_run(tokens)
            max_shared = max(count_common_prefix(tokens, prompt) for prompt in self.prompts)
            assert run.cached_tokens <= min(max_shared, len(tokens) - 1)
            if base_prompt is self.latest and not removed_count and None in self.limits.values():
                assert run.cached_tokens >= len(base_prompt) - 1
            self.prompts.append(tokens)
            self.running.append((tokens, run, caches))

        @precondition(lambda self: self.running)
        @rule(index=st.integers(0, 3))
        def finish_run(self, index):
            tokens, run, caches = self.running.pop(index % len(self.running))
            assert (
                np.abs(
                    self.harness.finish_run(run, caches)
                    - self.harness.compute_cold_logprobs(tokens)
                ).max()
                < 1e-3
            )
            self.latest = tokens
            self.process_writes()

        @precondition(lambda self: self.running)
        @rule(disconnects=st.booleans())
        def advance_prefill(self, disconnects):
            tokens, run, caches = self.running[0]
            self.harness.prefill_run(run, caches, min(len(tokens) - 1, run.position + 30))
            if disconnects:
                self.running.pop(0)
                run.finish(RunOutcome.INTERRUPTED)
            self.process_writes()

        @precondition(lambda self: not self.running)
        @rule(method=st.sampled_from(["restart", "crash", "damage"]), index=st.integers(0, 99))
        def stop_engine(self, method, index):
            self.harness.restart_engine() if method == "restart" else self.harness.simulate_crash()
            if method == "damage" and (paths := self.harness.list_files()):
                path = paths[index % len(paths)]
                path.write_bytes(path.read_bytes()[:-1] + b"?")
            if method != "restart" or self.limits["disk_limit"] is not None:
                self.latest = None

        def process_writes(self):
            if self.running:
                self.harness.engine.run_maintenance()
                self.harness.store.schedule_writes()
                self.harness.store.writer.wait_for_batch()
            else:
                self.harness.drain_writes()

        @invariant()
        def check_limits(self):
            assert not [record for record in caplog.records if record.levelname == "ERROR"]
            self.harness.store.writer.wait_for_batch()
            if self.limits["disk_limit"] is not None:
                assert (
                    sum(path.stat().st_size for path in self.harness.list_files())
                    <= self.limits["disk_limit"]
                )
            if not self.running:
                assert self.harness.store.memory.nbytes <= self.harness.store.memory_limit

        def teardown(self):
            if hasattr(self, "directory"):
                shutil.rmtree(self.directory)

    options = {"deadline": None, "derandomize": True, "database": None}
    run_machine(
        StoreStateMachine,
        settings=settings(max_examples=EXAMPLES, stateful_step_count=25, **options),
    )
