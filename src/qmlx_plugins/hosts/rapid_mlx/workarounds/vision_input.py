"""Rejects an invalid prompt before it enters the vision lane's queue."""

from typing import Any

from rapid_mlx.request import ClientRequestError

from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.patching.workarounds import Workaround

IMAGE_ERROR_PREFIX = "Failed to process image"  # the host returns 400 for errors with this prefix


class VisionInputFix:
    REQUIRED_SYMBOLS = (PatchPoint("rapid_mlx.mllm_scheduler:MLLMScheduler", has="processor"),)

    @patches(
        "rapid_mlx.mllm_scheduler:MLLMScheduler.add_request", "self, prompt, images, videos, ..."
    )
    def _add_media(
        self, add: HostCall, scheduler: Any, prompt: Any, images: Any, videos: Any
    ) -> Any:
        """Raise now for the errors that the host would detect during a step of the whole batch."""
        prompt = str(prompt)
        try:
            prompt.encode()
        except UnicodeEncodeError:  # `request_validation` turns the 500 into a 400
            raise TypeError("the prompt is not valid Unicode") from None
        video_token = getattr(scheduler.processor, "video_token", None)
        if video_token and images and not videos and video_token in prompt:
            raise ClientRequestError(f"{IMAGE_ERROR_PREFIX}: its text contains {video_token}")
        return add()


WORKAROUND = Workaround(
    host="rapid-mlx",
    affected_versions=("0.16",),
    defect="In the vision lane, invalid Unicode, or a video token in a prompt with images, "
    "fails every running request.",
    patch_classes=(VisionInputFix,),
)
