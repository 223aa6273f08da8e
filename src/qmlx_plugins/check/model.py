"""Builds small models, from mlx-lm's own layers, that behave like an agent on any MLX server.

The weights are random except for the output head, which makes greedy decoding produce
`script.REPLY`: reasoning, an answer, then a tool call. The words are fixed, but their
log-probabilities depend on the whole context. Recurrent layers forget slowly and attention's
weights are scaled up, so a wrongly restored cache shows in `top_logprobs`.
"""

import importlib
from pathlib import Path
from typing import Any

import mlx.core as mx
import orjson
from mlx.utils import tree_flatten

from qmlx_plugins.check import script, vision_tower
from qmlx_plugins.check.tokenizer import CONTEXT_LENGTH, write_tokenizer

TEXT_CONFIG: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "full_attention_interval": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "max_position_embeddings": CONTEXT_LENGTH,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_GAINS = {"q_norm.weight": 3.0, "self_attn.o_proj.weight": 8.0}


def build_model(
    directory: Path,
    *,
    text: dict[str, Any] = TEXT_CONFIG,
    dtype: str = "float32",
    seed: int = 0,
    template: str | None = None,
    vision: bool = False,
) -> Path:
    """Write a Qwen3.5 model to `directory`. `template` is the text of another chat template.

    With `vision` it has a vision tower, like the published models. That requires mlx-vlm.
    """
    config = {
        "model_type": text["model_type"].removesuffix("_text"),
        "architectures": ["Qwen3_5ForCausalLM"],
        "text_config": text,
    }
    if vision and template is None:
        template = vision_tower.build_template()
    directory = write_model(directory, config, dtype=dtype, seed=seed, template=template)
    if vision:
        vision_tower.add_vision_tower(directory, dtype)
    return directory


def write_model(
    directory: Path,
    config: dict[str, Any],
    *,
    dtype: str = "float32",
    seed: int = 0,
    template: str | None = None,
    gains: dict[str, float] = _GAINS,
) -> Path:
    """Write any mlx-lm architecture that has an untied output head.

    `gains` scales the weights whose names end in its keys.
    """
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer = write_tokenizer(directory, template)
    config = _add_vocabulary(config, tokenizer)
    (directory / "config.json").write_bytes(orjson.dumps(config, option=orjson.OPT_INDENT_2))

    mx.random.seed(seed)
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    weights = dict(tree_flatten(module.Model(module.ModelArgs.from_dict(config)).parameters()))
    _set_scripted_head(weights, tokenizer.encode(script.REPLY).ids)
    weights = {name: _adjust_weight(name, value, gains, dtype) for name, value in weights.items()}
    mx.save_safetensors(str(directory / "model.safetensors"), weights, {"format": "mlx"})
    return directory


def _add_vocabulary(config: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    vocabulary_size = {"vocab_size": tokenizer.get_vocab_size()}
    overrides = (
        {"text_config": config["text_config"] | vocabulary_size}
        if "text_config" in config
        else vocabulary_size
    )
    return config | overrides | {"eos_token_id": tokenizer.token_to_id(script.END)}


def _set_scripted_head(weights: dict[str, Any], reply: list[int]) -> None:
    """Set the embedding and output head so that each token of `reply` predicts the next."""
    if len(set(reply)) != len(reply):
        raise ValueError("every token of the scripted reply must be distinct")
    (embedding_name,) = (
        name for name in weights if name.endswith(("embed_tokens.weight", "embeddings.weight"))
    )
    (head_name,) = (name for name in weights if name.endswith("lm_head.weight"))
    embedding = mx.random.normal(weights[embedding_name].shape)
    head = 0.02 * mx.random.normal(embedding.shape)
    head[mx.array(reply[1:])] = 0.15 * embedding[mx.array(reply[:-1])]
    weights[embedding_name], weights[head_name] = embedding, head


def _adjust_weight(name: str, value: Any, gains: dict[str, float], dtype: str) -> Any:
    if name.endswith("A_log"):  # Decay rates, which real checkpoints also keep in float32.
        return mx.log(mx.random.uniform(1e-4, 1e-3, value.shape))
    gain = next((gain for suffix, gain in gains.items() if name.endswith(suffix)), 1.0)
    return (gain * value).astype(getattr(mx, dtype))
