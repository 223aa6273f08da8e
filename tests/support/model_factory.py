"""Builds a small real model of each cache family. All of them produce the scripted reply."""

import json
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import mlx.core as mx

from qmlx_plugins.check import model
from qmlx_plugins.check.tokenizer import CONTEXT_LENGTH

WINDOW = 64
DTYPES = ("float32", "bfloat16", "float16")
SHAPES: dict[str, dict[str, int]] = {
    "tiny": {},
    # Its state is as large as about 6,400 tokens of its KV, like Qwen3.5-122B's.
    "heavy": {
        "head_dim": 8,
        "num_attention_heads": 4,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 1,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "decoder_sparse_step": 1,
}


def create_qwen3_5_config(layers: int = 4) -> dict[str, Any]:
    """Three GatedDeltaNet layers to each attention layer."""
    if layers < 4 or layers % 4:
        raise ValueError(f"layers must be a positive multiple of 4, not {layers}")
    layer_types = model.TEXT_CONFIG["layer_types"] * (layers // 4)
    return model.TEXT_CONFIG | {"num_hidden_layers": layers, "layer_types": layer_types}


def build_model(
    directory: Path,
    *,
    layers: int = 4,
    shape: str = "tiny",
    dtype: str = "float32",
    experts: bool = False,
    **options: Any,
) -> Path:
    """Build `check`'s model in another size. With `experts`, as a mixture of experts."""
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    text = create_qwen3_5_config(layers) | SHAPES[shape]
    if experts:
        text |= EXPERTS | {"model_type": "qwen3_5_moe_text"}
    return model.build_model(directory, text=text, dtype=dtype, **options)


_ATTENTION = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "max_position_embeddings": CONTEXT_LENGTH,
    "tie_word_embeddings": False,
}


def create_alternating_config(layers: int = 2) -> dict[str, Any]:
    """A Qwen shape in which every second layer is attention.

    On a CPU, a prefill's time goes to the recurrent layers, which process one token at a time.
    One holds about as much state as the three in `check`'s model, in a quarter of the time.
    """
    return {
        "num_hidden_layers": layers,
        "full_attention_interval": 2,
        "layer_types": ["linear_attention", "full_attention"] * (layers // 2),
        "intermediate_size": 32,
        "linear_num_key_heads": 1,
        "linear_key_head_dim": 96,
    }


_CONFIGS: dict[str, dict[str, Any]] = {
    # ArraysCache and KVCache.
    "qwen3_5_moe": {"text_config": create_qwen3_5_config() | create_alternating_config() | EXPERTS},
    "qwen3_next": {
        **create_qwen3_5_config(),
        **create_alternating_config(),
        **EXPERTS,
        "mlp_only_layers": [],
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.25,
    },
    "jamba": {
        **_ATTENTION,
        "attn_layer_offset": 1,
        "attn_layer_period": 2,
        "expert_layer_offset": 1,
        "expert_layer_period": 2,
        "num_experts": 1,
        "num_experts_per_tok": 1,
        "mamba_d_conv": 4,
        "mamba_d_state": 8,
        "mamba_expand": 1,
    },
    # A CacheList of both in every layer.
    "falcon_h1": {
        **_ATTENTION,
        "mamba_d_ssm": 128,
        "mamba_d_state": 32,
        "mamba_d_head": 64,
        "mamba_n_heads": 2,
        "mamba_rms_norm": True,
    },
    # ArraysCache only.
    "mamba2": {
        **_ATTENTION,
        "intermediate_size": 128,
        "expand": 1,
        "num_heads": 2,
        "state_size": 32,
        "conv_kernel": 4,
        "n_groups": 1,
        "layer_norm_epsilon": 1e-6,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_limit": [0.0, 100.0],
        "time_step_rank": "auto",
    },
    # RotatingKVCache and KVCache.
    "sliding": {
        **_ATTENTION,
        "intermediate_size": 64,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": WINDOW,
    },
    # ChunkedKVCache and KVCache. mlx-lm 0.31.3 loads it, but trims its cache wrongly.
    "llama4": {
        "text_config": {
            **_ATTENTION,
            "model_type": "llama4_text",
            "num_hidden_layers": 4,
            "attention_bias": False,
            "attention_chunk_size": WINDOW,
            "interleave_moe_layer_step": 5,  # No expert layers.
            "intermediate_size_mlp": 64,
            "num_experts_per_tok": 1,
            "num_local_experts": 2,
            "rope_scaling": None,
            "use_qk_norm": False,
        }
    },
    # KVCache only.
    "llama": _ATTENTION,
}
_GAINS = {
    "q_norm.weight": 3.0,
    "q_proj.weight": 6.0,
    "self_attn.o_proj.weight": 2.0,
    "mamba.out_proj.weight": 0.1,
}

FAMILIES = ("qwen3_5", *_CONFIGS)


def build_family_model(
    name: str,
    directory: Path,
    dtype: str = "float32",
    *,
    template: str | None = None,
    seed: int = 0,
) -> Path:
    """Write the model of the family `name` to `directory`, and return the directory."""
    options: dict[str, Any] = {"dtype": dtype, "template": template, "seed": seed}
    if name == "qwen3_5":
        return build_model(directory, **options)
    if name not in _CONFIGS:
        raise ValueError(f"no model named {name!r}; choose from {', '.join(FAMILIES)}")
    config = _CONFIGS[name] | {"model_type": "llama" if name == "sliding" else name}
    directory = model.write_model(directory, config, gains=_GAINS, **options)
    if dtype != "float32" and name in ("qwen3_5_moe", "qwen3_next"):
        _quantize_experts(directory)
    return directory


def build_quick_model(directory: Path, shape: dict[str, Any] | None = None, **options: Any) -> Path:
    """`check`'s model with two alternating layers. `shape` changes more of its config."""
    text = model.TEXT_CONFIG | create_alternating_config() | (shape or {})
    return model.build_model(directory, text=text, **options)


def load_real_templates() -> dict[str, str]:
    """Real models' chat templates by name, read from the installed `trl` without importing it."""
    directory = Path(str(distribution("trl").locate_file("trl/chat_templates")))
    return {
        path.stem: path.read_text(encoding="utf-8")
        for path in sorted(directory.glob("*.jinja"))
        if not path.stem.endswith("_training")
    }


def _quantize_experts(directory: Path) -> None:
    """MLX's CPU back end runs half-precision experts only when they are quantized."""
    settings = {"group_size": 64, "bits": 8}
    weights = mx.load(str(directory / "model.safetensors"))
    mx.eval(weights)
    for name in [name for name in weights if ".switch_mlp." in name]:
        names = (name.removesuffix("weight") + part for part in ("weight", "scales", "biases"))
        weights.update(zip(names, mx.quantize(weights[name], **settings), strict=True))
    mx.save_safetensors(str(directory / "model.safetensors"), weights, {"format": "mlx"})
    config = directory / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization": settings}))
