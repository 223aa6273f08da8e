"""Gives the small model a vision tower, built from mlx-vlm's own layers."""

import importlib
from pathlib import Path

import mlx.core as mx
import orjson
from mlx.utils import tree_flatten
from tokenizers import Tokenizer

from qmlx_plugins.check.tokenizer import TEMPLATE

MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
PATCH_CONFIG = {"patch_size": 16, "temporal_patch_size": 2}
TOWER_CONFIG = {
    "model_type": "qwen3_5",
    "depth": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "in_channels": 3,
    "spatial_merge_size": 2,
    "num_position_embeddings": 64,
    "deepstack_visual_indexes": [],
    **PATCH_CONFIG,
}
PROCESSOR_CONFIG = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 64 * 64, "longest_edge": 4096 * 4096},
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    **PATCH_CONFIG,
}
GAIN = 10.0  # so that an image moves the log-probabilities as much as a word does


def build_template() -> str:
    """Return the small model's chat template, extended with image and video markers."""
    start, image, end, video = MARKERS.values()
    part_expression = f"""{{{{ part.text if part.type == "text" else "{start}" ~
        ("{video}" if "video" in part.type else "{image}") ~ "{end}" }}}}"""
    return TEMPLATE.replace("{{ part.text }}", part_expression)


def add_vision_tower(directory: Path, dtype: str) -> None:
    """Extend a Qwen3.5 model whose template has the markers."""
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    config = orjson.loads((directory / "config.json").read_bytes())
    config |= {name: tokenizer.token_to_id(marker) for name, marker in MARKERS.items()}
    text_config = config["text_config"]
    rotary_pair_count = text_config["head_dim"] // 8
    text_config["rope_parameters"] = {
        "type": "default",
        "rope_theta": 100_000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [
            rotary_pair_count - 2 * (rotary_pair_count // 3),
            rotary_pair_count // 3,
            rotary_pair_count // 3,
        ],
    }
    config["architectures"] = ["Qwen3_5ForConditionalGeneration"]
    config["vision_config"] = TOWER_CONFIG | {"out_hidden_size": text_config["hidden_size"]}
    (directory / "config.json").write_bytes(orjson.dumps(config, option=orjson.OPT_INDENT_2))
    (directory / "preprocessor_config.json").write_bytes(orjson.dumps(PROCESSOR_CONFIG))

    qwen = importlib.import_module("mlx_vlm.models.qwen3_5")
    tower = qwen.VisionModel(qwen.VisionConfig.from_dict(config["vision_config"]))
    tower.merger.linear_fc2.weight *= GAIN
    tower.set_dtype(getattr(mx, dtype))
    file = str(directory / "model.safetensors")
    weights = mx.load(file) | dict(tree_flatten(tower.parameters(), prefix=".vision_tower"))
    mx.eval(weights)
    mx.save_safetensors(file, weights, {"format": "mlx"})
