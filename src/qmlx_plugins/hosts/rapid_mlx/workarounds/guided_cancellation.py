"""Keeps the cancellation of a `json_schema` request from being logged as an error."""

from typing import Any

from rapid_mlx.api.errors import GuidedGenerationCancelledError

from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.hosts.patching.workarounds import Workaround

ENGINE = "rapid_mlx.engine.batched:BatchedEngine"


class GuidedCancellationFix:
    REQUIRED_SYMBOLS = (
        PatchPoint(f"{ENGINE}.generate_with_schema", uses="shield _finish_guided_request"),
    )

    @patches(
        f"{ENGINE}._run_guided_generation",
        "self, prompt, json_schema, max_tokens, temperature, should_abort, ...",
    )
    def _wrap_run_guided_generation(self, generate: HostCall, _: Any, should_abort: Any) -> Any:
        """Return None for a canceled request, because `asyncio.shield` logs any exception.

        A caller that is still waiting checks the abort event, and raises the error itself.
        """
        try:
            return generate()
        except GuidedGenerationCancelledError:
            if should_abort and should_abort():
                return None
            raise


WORKAROUND = Workaround(
    host="rapid-mlx",
    affected_versions=("0.16",),
    defect="On Python 3.14, canceling a `json_schema` request logs an error with a traceback.",
    patch_classes=(GuidedCancellationFix,),
)
