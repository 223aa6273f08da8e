"""Tokens prefilled when the store holds a quarter of the data, under three eviction policies."""

import shutil
import time
from bisect import bisect_right
from random import Random

import pytest

from benchmarks import cache_shape_model
from tests.support.harness import EngineHarness, concatenate_tokens, generate_tokens

TURNS = 120


def generate_workload(seed):
    """Yield (tokens, is_continued) for eight conversations, among one-off side requests.

    The user stays in a conversation for four turns on average, and favors recent ones.
    """
    random, token_seeds = Random(seed), iter(range(seed * 10_000, (seed + 1) * 10_000))
    conversations = [
        generate_tokens(next(token_seeds), random.randint(8_000, 24_000)) for _ in range(8)
    ]
    seen_prefixes = set()
    for _ in range(TURNS):
        if random.random() < 0.25:
            (index,) = random.choices(range(8), [1 / (1 + rank) for rank in range(8)])
            conversations.insert(0, conversations.pop(index))
        conversations[0] = concatenate_tokens(
            conversations[0], generate_tokens(next(token_seeds), random.randint(200, 3000))
        )
        prefix = conversations[0][:16].tobytes()
        yield conversations[0], prefix in seen_prefixes
        seen_prefixes.add(prefix)
        for _ in range(random.choice([0, 0, 1, 1, 2, 6])):
            yield generate_tokens(next(token_seeds), random.randint(300, 6000)), False


def run_workload(seed, directory, limit, policy):
    """Return the tokens prefilled, and the bytes stored at the end."""
    directory.mkdir()
    hooks = ["hybrid_cache", "eviction"] if policy == "ours" else ["hybrid_cache"]
    store = f'memory_limit = 0\ndisk_limit = "{limit} B"'
    harness = EngineHarness(
        cache_shape_model.load_in_process(layers=4), directory, store, f"[hooks]\nenabled = {hooks}"
    )
    requests, start_times, prefilled = list(generate_workload(seed)), [], 0
    prefixes = [tokens[:16].tobytes() for tokens, _ in requests]

    def get_next_use_rank(entry):
        """Rank by Belady's algorithm: evict first the entry whose next use is furthest away."""
        prefix = prefixes[bisect_right(start_times, entry.used_at) - 1]
        future_prefixes = prefixes[len(start_times) :]
        distance = future_prefixes.index(prefix) if prefix in future_prefixes else len(prefixes)
        return -distance, -entry.position

    if policy == "offline":
        harness.disk._rank_evictions = lambda entries: sorted(entries, key=get_next_use_rank)
    for tokens, is_continued in requests:
        start_times.append(time.time())
        prefilled += len(tokens) - harness.run_prompt(tokens, is_continued)[0]
    shutil.rmtree(directory)
    return prefilled, harness.disk.index.nbytes


@pytest.mark.parametrize("seed", range(5))
def test_eviction(benchmark, report, tmp_path, seed):
    unlimited_tokens, total_bytes = run_workload(seed, tmp_path / "all", 10**11, "oldest")
    baselines = {
        policy: run_workload(seed, tmp_path / policy, total_bytes // 4, policy)[0]
        for policy in ("offline", "oldest")
    }
    prefilled_tokens, _ = benchmark.pedantic(
        run_workload, (seed, tmp_path / "ours", total_bytes // 4, "ours")
    )
    report(no_limit=unlimited_tokens, **baselines, ours=prefilled_tokens)
