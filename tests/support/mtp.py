"""A small random MTP head for the test model, as a sidecar file."""

import json

import mlx.core as mx
from mlx.utils import tree_flatten


def add_head(model, directory):
    """Copy `model` to `directory`, and add a head whose drafts are accepted about half the time."""
    from mlx_lm.models.qwen3_5 import TextModelArgs
    from rapid_mlx.spec_decode.mtp.head import build_mtp_module

    for file in model.iterdir():
        (directory / file.name).write_bytes(file.read_bytes())
    config = json.loads((directory / "config.json").read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 1
    (directory / "config.json").write_text(json.dumps(config))

    mx.random.seed(0)
    args = TextModelArgs.from_dict(config["text_config"])
    weights = dict(tree_flatten(build_mtp_module(args, 1).parameters()))
    # The scripted reply follows from a token's embedding, so let a little of that through.
    weights["fc.weight"] += 0.2 * mx.eye(args.hidden_size, 2 * args.hidden_size)
    (directory / "mtp").mkdir()
    mx.save_safetensors(str(directory / "mtp/model.safetensors"), weights)
    return directory
