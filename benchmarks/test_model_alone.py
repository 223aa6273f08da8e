"""The lower bound for any server: the heavy model's forward passes alone, in this process.

A host prefills all new tokens but the last in one pass, and the last in another, for its logits.
"""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from benchmarks.models import use_real_vocabulary
from tests.support.model_factory import build_model

CONTEXT_TOKENS = 5300  # as in most of the replay scenarios


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    with use_real_vocabulary():
        return load_model(build_model(tmp_path_factory.mktemp("model"), shape="heavy"))[0]


@pytest.mark.parametrize("tokens", [1, 33, 39, 53, 60])
@pytest.mark.benchmark(group="new tokens to the first token, with no server")
def test_model_alone(benchmark, module, tokens):
    caches = make_prompt_cache(module)

    def prefill_tokens(token_count):
        module(mx.arange(token_count)[None], cache=caches)
        mx.eval([layer.state for layer in caches])

    def run_turn():
        if tokens > 1:
            prefill_tokens(tokens - 1)
        logits = module(mx.array([[0]]), cache=caches)[0, -1]
        return (logits - mx.logsumexp(logits)).argmax().item()

    prefill_tokens(CONTEXT_TOKENS)
    benchmark.pedantic(run_turn, rounds=15, warmup_rounds=1)
