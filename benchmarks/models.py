"""The small model with a real vocabulary and Qwen3.5's own template, which peers recognize."""

import argparse
from pathlib import Path
from unittest import mock

from transformers import AutoTokenizer

from qmlx_plugins.check import model, script, tokenizer, vision_tower
from tests.support import model_factory

ADDED_TOKENS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"


def use_real_vocabulary():
    """Return a context manager in which `check.model` builds with SmolLM2's tokenizer."""

    def write_tokenizer(directory: Path, _template: str | None):
        real_tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        real_tokenizer.add_tokens(
            [*ADDED_TOKENS.split(), "\n\n", script.PLANNED, script.STOP, script.CALL]
        )
        real_tokenizer.add_tokens(list(vision_tower.MARKERS.values()), special_tokens=True)
        real_tokenizer.chat_template = model_factory.load_real_templates()["qwen3_5_think"]
        real_tokenizer.model_max_length = tokenizer.CONTEXT_LENGTH
        real_tokenizer.save_pretrained(directory)
        return real_tokenizer.backend_tokenizer

    return mock.patch.object(model, "write_tokenizer", write_tokenizer)


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the model in the `heavy` shape.")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--vision", action="store_true", help="add a vision tower; needs mlx-vlm")
    options = parser.parse_args()
    with use_real_vocabulary():
        model_factory.build_model(options.output_directory, shape="heavy", vision=options.vision)


if __name__ == "__main__":
    main()
