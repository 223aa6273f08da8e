"""The real engine and store over a real model, driven without a server."""

import uuid

import mlx.core as mx
import numpy as np
from mlx_lm.utils import load_model

from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.engine.model import Ranks
from qmlx_plugins.engine.outcome import RunOutcome
from qmlx_plugins.hosts.common.model import LoadedModel, ModelOrigin
from qmlx_plugins.plugins.runtime import Runtime
from qmlx_plugins.support.tokens import to_token_array
from qmlx_plugins.types import Request


def load_test_model(directory, quantization=None, step=256):
    module, config = load_model(directory)
    return module, LoadedModel(module, ModelOrigin(directory, config), Ranks(), step, quantization)


def generate_tokens(seed, count):
    return np.random.default_rng(seed).integers(0, 256, count)


def concatenate_tokens(*parts):
    return np.concatenate(parts)


class EngineHarness:
    def __init__(self, loaded, directory, store="", config=""):
        self.module, self.model = loaded
        self.config_file = directory / "qmlx.toml"
        self.config_file.write_text(f'{config}\n[store]\ndir = "store"\n{store}\n')
        self._cold_logprobs = {}  # by prompt
        self.start_engine()

    def start_engine(self):
        self.engine = Engine(Runtime(self.config_file))
        self.engine.attach_model(self.model)
        self.store, self.disk = self.engine.store, self.engine.store.disk

    def restart_engine(self):
        self.engine.shut_down()
        self.start_engine()

    def simulate_crash(self):
        self.store.writer.wait_for_batch()
        self.start_engine()

    def begin_run(self, tokens, continued=False):
        """Start a run. With `continued`, the prompt counts as a later turn of a conversation."""
        replies = [{"role": "assistant", "content": uuid.uuid4().hex}] if continued else []
        turn = self.engine.turns.begin_turn(Request(replies))
        return self.engine.start_run(turn, to_token_array(tokens), None)

    def prefill_run(self, run, caches, end=None):
        end = len(run.tokens) - 1 if end is None else end
        for start, stop in run.iterate_chunks(end):
            self.model.prefill_chunk(caches, run.tokens[start:stop])

    def finish_run(self, run, caches):
        """Complete the run, and return the log-probabilities of the token after the prompt."""
        self.prefill_run(run, caches)
        self.model.end_prefill(caches)
        logprobs = self.compute_logprobs(caches, run.tokens)
        run.position = len(run.tokens)
        turn = run.turn
        run.finish(RunOutcome.COMPLETED)
        self.engine.turns.end_turn(turn, "finished")
        return logprobs

    def run_prompt(self, tokens, continued=False):
        """Run a prompt, and return its cached token count and its log-probabilities."""
        run, caches = self.begin_run(tokens, continued)
        logprobs = self.finish_run(run, caches)
        del caches
        self.drain_writes()
        return run.cached_tokens, logprobs

    def drain_writes(self):
        """Wait until the writer has completed all due writes, then check the store's integrity."""
        self.engine.run_idle_work(lambda: True)
        while (
            self.store.writer and self.store.writer.is_busy and self.store.writer.wait_for_batch()
        ):
            self.engine.run_idle_work(lambda: True)
        self.store.check_integrity()

    def compute_logprobs(self, caches, tokens):
        logits = self.module(mx.array(tokens[-1:].tolist())[None], cache=caches)[0, -1]
        logits = logits.astype(mx.float32)
        return np.array(logits - mx.logsumexp(logits))

    def compute_cold_logprobs(self, tokens):
        caches = self.model.create_caches()
        for start in range(0, len(tokens) - 1, self.model.chunk_tokens):
            self.model.prefill_chunk(caches, tokens[:-1][start : start + self.model.chunk_tokens])
        self.model.end_prefill(caches)
        return self.compute_logprobs(caches, tokens)

    def run_verified_prompt(self, tokens, continued=False):
        """Run a prompt, assert that it matches a cold run, and return its cached token count."""
        cached_tokens, logprobs = self.run_prompt(tokens, continued)
        if (key := tuple(tokens.tolist())) not in self._cold_logprobs:
            self._cold_logprobs[key] = self.compute_cold_logprobs(tokens)
        assert np.abs(logprobs - self._cold_logprobs[key]).max() < 1e-3
        return cached_tokens

    def list_files(self, suffix="*"):
        return sorted(self.disk.directory.glob(f"*.{suffix}"))
