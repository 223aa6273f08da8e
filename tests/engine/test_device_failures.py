"""A failed GPU command at each call site where the package evaluates arrays."""

import sys
from contextlib import suppress
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from qmlx_plugins.store import layers
from qmlx_plugins.support import errors
from tests.support.harness import concatenate_tokens, generate_tokens

pytestmark = pytest.mark.logged_error("failed while")
METAL_ERROR = "[METAL] Command buffer execution failed: Insufficient Memory"
PACKAGE_DIRECTORY = Path(errors.__file__).parents[1]
CALLER_DEPTH = 3  # the frames that identify a call site


class FailingDevice:
    """Fails the first evaluation at the call site `target` and corrupts its arrays, like Metal."""

    def __init__(self, monkeypatch):
        self.call_sites, self.target, self.store = {}, None, None
        self._evaluate = mx.eval
        monkeypatch.setattr(mx, "eval", self.evaluate_arrays)

    def evaluate_arrays(self, *arrays):
        self._evaluate(*arrays)
        if self.store is None:
            return
        call_site = self._get_call_site()
        self.call_sites[call_site] = None
        if call_site == self.target:
            self.target = None
            self._damage_leased_kv()
            for _, array in tree_flatten(list(arrays)):
                if isinstance(array, mx.array) and array.ndim:
                    array[:] = 0
            raise RuntimeError(METAL_ERROR)

    def _damage_leased_kv(self):
        """Zero the leased KV, since the error may come from an earlier, asynchronous pass."""
        for tree in self.store.memory.trees:
            if tree.is_leased and tree.trunk.get_leased_kv:
                for layer in layers.flatten_layers(
                    tree.trunk.get_leased_kv.__closure__[0].cell_contents.get_slot()[0]
                ):
                    if getattr(layer, "values", None) is not None:
                        layer.values[:] = 0

    def _get_call_site(self):
        frame, names = sys._getframe(2), []
        while frame and len(names) < CALLER_DEPTH:
            if Path(frame.f_code.co_filename).is_relative_to(PACKAGE_DIRECTORY):
                names.append(frame.f_code.co_qualname)
            frame = frame.f_back
        return tuple(names)


def send_turn(client):
    """Run one turn. After a device error, end it as a host would, and retry it."""
    engine, messages = client.harness.engine, list(client.messages)
    try:
        turn = client.run_turn()
    except RuntimeError as error:
        assert str(error) == METAL_ERROR
        errors.report_error(error)
        engine.shut_down("error")
        client.messages = messages
        turn = client.run_turn()
    return turn.tokens, client.logprobs


def run_conversation(client, device):
    """Cover idle work, a branch, a return to the first branch and a restore from disk."""
    harness, answers = client.harness, []
    device.store = harness.store
    for _ in range(2):
        client.add_user_message()
        answers.append(send_turn(client))
    first_branch = list(client.messages)
    for history in (first_branch[:-2], first_branch):
        client.messages = list(history)
        client.add_user_message()
        answers.append(send_turn(client))
    harness.restart_engine()
    device.store = harness.store
    client.add_user_message()
    answers.append(send_turn(client))
    device.store = None
    harness.restart_engine()
    client.add_user_message()
    answers.append(send_turn(client))
    return answers


def test_every_answer_after_a_failure_matches_a_cold_run(agent, monkeypatch, tmp_path):
    device, cold_answers = FailingDevice(monkeypatch), {}

    def check_conversation(index):
        client = agent(store="")
        client.harness.config_file.write_text(f'[store]\ndir = "store{index}"')
        client.harness.start_engine()
        for tokens, answer in run_conversation(client, device):
            key = tokens.tobytes()
            if key not in cold_answers:
                cold_answers[key] = client.harness.compute_cold_logprobs(tokens)
            assert np.abs(answer - cold_answers[key]).max() < 1e-3

    check_conversation(0)
    call_sites = list(device.call_sites)
    evaluating_functions = {call_site[0] for call_site in call_sites}
    assert evaluating_functions >= {
        "LoadedModel.prefill_chunk",
        "CacheLayout.copy_state",
        "_make_contiguous",
        "allocate_uninitialized",
    }
    for index, call_site in enumerate(call_sites, 1):
        device.target = call_site
        check_conversation(index)
        assert device.target is None, f"{call_site} was not reached"


@pytest.mark.parametrize("is_reported", [True, False])
def test_an_error_that_is_caught_still_invalidates_the_kv(agent, monkeypatch, is_reported):
    """Without the report, the damaged KV is served, which shows that this test can fail."""
    harness = agent(store="").harness
    prompt = generate_tokens(0, 300)
    run, caches = harness.begin_run(prompt)
    harness.prefill_run(run, caches)
    for layer in caches:
        layer.values[:] = 0
    if not is_reported:
        errors.set_device_error_handler(None)
    with errors.log_exceptions("evaluating an unrelated array"):
        raise RuntimeError(METAL_ERROR)
    with suppress(RuntimeError):
        harness.finish_run(run, caches)
    longer = concatenate_tokens(prompt, generate_tokens(1, 10))
    _, answer = harness.run_prompt(longer)
    assert (np.abs(answer - harness.compute_cold_logprobs(longer)).max() < 1e-3) == is_reported
