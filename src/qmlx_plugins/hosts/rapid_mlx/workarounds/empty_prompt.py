"""Raises a template error when the chat template renders an empty prompt."""

from typing import Any

from jinja2 import TemplateError

from qmlx_plugins.hosts.patching.patch_points import HostCall, patches
from qmlx_plugins.hosts.patching.workarounds import Workaround


class EmptyPromptFix:
    @patches(
        "rapid_mlx.engine.batched:BatchedEngine._apply_chat_template",
        "self, messages, tools, num_images, enable_thinking, add_generation_prompt, ...",
    )
    def _wrap_apply_chat_template(
        self, render: HostCall, _: Any, add_generation_prompt: bool
    ) -> Any:
        text = render()
        if text == "" and add_generation_prompt:
            raise TemplateError("the prompt is empty; check messages and chat_template_kwargs")
        return text


WORKAROUND = Workaround(
    host="rapid-mlx",
    affected_versions=("0.16",),
    defect="A chat request that renders as an empty prompt is not rejected before it reaches "
    "the model.",
    patch_classes=(EmptyPromptFix,),
)
