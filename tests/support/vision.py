"""Generated screenshots, and a vision-lane server with counters and injectable failures."""

import base64
import io

import numpy as np

from tests.support.servers import Server, build_patched_command

SERVE_COMMAND = ["rapid-mlx", "serve", "{model}", "--host", "127.0.0.1", "--port", "{port}"]
PROBE_DROP_IN = """
import time
from pathlib import Path

from mlx_vlm.models.qwen3_5 import LanguageModel
from mlx_vlm.models.qwen3_vl import VisionModel
from rapid_mlx.engine import batched

HERE = Path(__file__).parent

def record(name, value):
    with (HERE / name).open("a") as file:
        print(value, file=file)

def encode(self, *args, original=VisionModel.__call__):
    record("encoded", 1)
    return original(self, *args)

def forward(self, ids, *args, original=LanguageModel.__call__, **options):
    output = original(self, ids, *args, **options)
    record("read", ids.size)
    if (HERE / "slow").exists():
        time.sleep(0.1)
    if (HERE / "fail").exists() and ids.size == 1:
        for layer in options["cache"][:3]:
            layer[1] = layer[1] * 0
        options["cache"][3].values[:] = 0
        raise RuntimeError("[METAL] Command buffer execution failed: simulated")
    return output

VisionModel.__call__, LanguageModel.__call__ = encode, forward

if (HERE / "shared").exists():  # the host starts its text scheduler only at published sizes
    batched._supports_qwen36_native_text_cache = lambda model: True
    # For a dense model, it sends a text request that comes alone to the vision lane.
    alone = property(lambda self: (HERE / "dense").exists(), lambda self, value: None)
    batched.BatchedEngine._mllm_dense_singleton_fastpath = alone
"""


class VisionServer(Server):
    def __init__(self, model, directory, *flags):
        self.directory = directory
        (directory / "probe.py").write_text(PROBE_DROP_IN)
        (directory / "qmlx.toml").write_text(
            '[hooks]\npaths = ["probe.py"]\n[store]\ndir = "store"\n'
        )
        command = build_patched_command([*SERVE_COMMAND, *flags], directory / "qmlx.toml")
        super().__init__(command, model, home=directory / "home")

    def read_counter(self, name):
        """Return the total of `encoded` (images) or `read` (tokens) since the first start."""
        file = self.directory / name
        return sum(map(int, file.read_text().split())) if file.exists() else 0


def create_screenshot(seed, width=224, height=96):
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def add_image_message(chat, *images):
    """Add a user message with these images."""
    before, after = ({"type": "text", "text": chat.generate_text(12)} for _ in range(2))
    chat.messages.append({"role": "user", "content": [before, *images, after]})
    return chat.messages
