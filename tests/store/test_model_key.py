"""What changes a model's key, and what makes its checkpoints unmatchable."""

import importlib.util
import os
import sys
import textwrap
from pathlib import Path

import mlx.core as mx
import pytest
import wrapt
from mlx_lm.models import cache, qwen3_5
from mlx_lm.utils import load_model

from qmlx_plugins.engine.model import Ranks
from qmlx_plugins.hosts.common import batch_caches, legacy_code, model_code
from qmlx_plugins.hosts.common.model import LoadedModel, Quantization
from qmlx_plugins.hosts.common.model_identity import ModelIdentity, ModelOrigin
from tests.support import model_factory
from tests.support.harness import EngineHarness, generate_tokens, load_test_model

PATCHES = {
    "method": """
        def call(self, *args, original=qwen3_5.GatedDeltaNet.__call__, **kwargs):
            return FACTOR * original(self, *args, **kwargs)
        TARGET = qwen3_5.GatedDeltaNet, "__call__", call
    """,
    "Metal kernel": """
        TARGET = gated_delta, "gated_delta_kernel", lambda *args: FACTOR
    """,
    "compiled function": """
        TARGET = qwen3_next, "swiglu", mx.compile(lambda gate, x: FACTOR * gate * x)
    """,
    "MLX layer": """
        TARGET = nn.Linear, "__call__", lambda self, x: FACTOR * x @ self.weight.T
    """,
    "MLX function": """
        TARGET = mx.fast, "scaled_dot_product_attention", lambda q, *args, **kwargs: FACTOR * q
    """,
    "wrapt wrapper": """
        def scale(wrapped, instance, args, kwargs):
            return FACTOR * wrapped(*args, **kwargs)
        TARGET = qwen3_5.MLP, "__call__", wrapt.FunctionWrapper(qwen3_5.MLP.__call__, scale)
    """,
}
IMPORTS = """
import mlx.core as mx, mlx.nn as nn, wrapt
from mlx_lm.models import gated_delta, qwen3_5, qwen3_next
"""


def compute_key(module):
    return ModelIdentity(module, ModelOrigin(Path("model"), {}), Ranks()).key


def import_source(name, path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    os.utime(path, (1, 1))  # as if it had been installed before this process started
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))
    return module


@pytest.mark.parametrize("patch_name", PATCHES)
def test_the_key_covers_patched_code_but_not_its_path(patch_name, loaded_model, tmp_path):
    def compute_patched_key(directory, factor):
        source = f"{IMPORTS}FACTOR = {factor}\n{textwrap.dedent(PATCHES[patch_name])}"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*import_source(directory, tmp_path / directory / "p.py", source).TARGET)
            return compute_key(loaded_model[0])

    first_key = compute_patched_key("first", 2)
    assert first_key == compute_patched_key("second", 2)
    assert len({first_key, compute_patched_key("third", 3), compute_key(loaded_model[0])}) == 3


def test_the_key_covers_a_module_that_is_imported_at_call_time(tmp_path, monkeypatch):
    package = import_source("host", tmp_path / "host" / "__init__.py", "")
    monkeypatch.setitem(sys.modules, "host", package)
    layer = import_source("host.layer", tmp_path / "host" / "layer.py", "def f(): from . import k")
    for filename in ("k.py", "k.metal", "unrelated.py"):
        (tmp_path / "host" / filename).touch()
    paths = model_code.find_model_code([layer.f]).paths
    assert {path.name for path in paths} == {"layer.py", "k.py", "k.metal"}


def test_only_the_referenced_functions_of_a_server_module_count(tmp_path):
    def find_code(index, model_result, server_result):
        source = f"def forward(): return {model_result}\ndef serve(): return {server_result}\n"
        module = import_source(model_code.SERVER_MODULES[0], tmp_path / f"{index}.py", source)
        code = model_code.find_model_code([module.forward])
        return code.paths, code.fragments

    assert find_code(0, 1, 1) == find_code(1, 1, 2) != find_code(2, 2, 1)


def test_a_file_modified_after_its_import_changes_the_key(loaded_model, tmp_path, monkeypatch):
    source = f"{IMPORTS}FACTOR = 2\n{textwrap.dedent(PATCHES['method'])}"
    monkeypatch.setattr(*import_source("patch", tmp_path / "patch.py", source).TARGET)
    key = compute_key(loaded_model[0])
    (tmp_path / "patch.py").touch()
    assert compute_key(loaded_model[0]) != key


def test_instrumentation_does_not_change_the_key(loaded_model, monkeypatch):
    key = compute_key(loaded_model[0])
    batch_caches.patch_batch_caches()
    for owner, name in [
        (mx.fast, "scaled_dot_product_attention"),
        (cache.KVCache, "update_and_fetch"),
    ]:
        wrapper = wrapt.FunctionWrapper(
            getattr(owner, name), lambda function, _, args, kwargs: function(*args, **kwargs)
        )
        monkeypatch.setattr(owner, name, wrapper)
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    assert compute_key(loaded_model[0]) == key
    paths = model_code.find_model_code([loaded_model[0], loaded_model[1].create_caches()]).paths
    assert {path.parents[1].name for path in paths} == {"mlx_lm"}


def test_legacy_checkpoints_are_not_attributed_to_a_newer_mlx_lm(monkeypatch):
    paths = [Path(qwen3_5.__file__)]
    monkeypatch.setattr(legacy_code, "NEWEST_MLX_LM", (99,))
    assert legacy_code.is_legacy_code(paths)
    monkeypatch.setattr(legacy_code, "NEWEST_MLX_LM", (0, 30))
    assert not legacy_code.is_legacy_code(paths)


def test_other_settings_leave_checkpoints_matchable(tmp_path):
    directory = model_factory.build_quick_model(tmp_path / "model")
    module, config = load_model(directory)
    fused, _ = load_model(directory)
    fused.extra_head = mx.ones(4)  # a host builds other arrays from the same files
    (tmp_path / "adapter_config.json").write_text("{}")
    variants = [
        (module, ModelOrigin(directory, config), None),
        (module, ModelOrigin(directory, config), Quantization(0, 64, 8)),
        (module, ModelOrigin(directory, config | {"rope_theta": 1}), None),
        (fused, ModelOrigin(directory, config), None),
        (fused, ModelOrigin(directory, config, adapter=tmp_path), None),
        (fused, ModelOrigin(directory, config, host="another"), None),
    ]
    for variant, origin, quantization in variants:
        harness = EngineHarness(
            (variant, LoadedModel(variant, origin, Ranks(), 32, quantization)), tmp_path
        )
        assert harness.run_prompt(generate_tokens(0, 240), continued=True)[0] == 0
        harness.engine.shut_down()
        assert {entry.unmatchable for entry in harness.disk.list_entries()} == {""}
    assert len({file.model_id.key for file in harness.disk.index.files.values()}) >= len(variants)

    (directory / "model.safetensors").touch()  # downloaded again, with the same content
    harness = EngineHarness(load_test_model(directory), tmp_path)
    assert not any(entry.unmatchable for entry in harness.disk.list_entries())
