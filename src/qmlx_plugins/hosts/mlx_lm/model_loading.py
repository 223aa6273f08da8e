"""Attaches the engine to each model that the server loads."""

from http import HTTPStatus
from pathlib import Path
from typing import Any

from qmlx_plugins.engine.engine import Engine
from qmlx_plugins.hosts.common import batch_caches
from qmlx_plugins.hosts.common.context_window import read_context_window
from qmlx_plugins.hosts.common.model import (
    UNCACHED_PROBLEM_KEY,
    LoadedModel,
    ModelOrigin,
    Quantization,
)
from qmlx_plugins.hosts.mlx_lm.draft_model import ModelWithDraft
from qmlx_plugins.hosts.mlx_lm.errors import RequestError
from qmlx_plugins.hosts.mlx_lm.tokenizer_proxy import TokenizerProxy
from qmlx_plugins.hosts.mlx_lm.workarounds.request_validation import RequestValidator
from qmlx_plugins.hosts.patching.patch_points import HostCall, PatchPoint, patches
from qmlx_plugins.support import problems
from qmlx_plugins.support.errors import log_exceptions
from qmlx_plugins.web import server_state

PROVIDER = "mlx_lm.server:ModelProvider"


class ModelLoader:
    """Owned by the generation thread."""

    REQUIRED_SYMBOLS = (
        PatchPoint(PROVIDER, has="cli_args model model_key tokenizer draft_model pipeline_group"),
    )

    def __init__(self, engine: Engine) -> None:
        self.tokenizer_proxy: TokenizerProxy | None = None
        self.validator: RequestValidator | None = None
        self._engine = engine
        self._origins: list[ModelOrigin] = []  # of the model being loaded, and then of its draft

    @patches("mlx_lm.utils:load_model", "model_path, ...")
    def _wrap_load_model(self, load: HostCall, _: Any, model_path: Any) -> Any:
        model, config = load()
        self._origins.append(ModelOrigin(Path(model_path), config))
        return model, config

    @patches(f"{PROVIDER}._load", "self, model_path, adapter_path, draft_model_path")
    def _wrap_load(self, load: HostCall, provider: Any, model_path: str) -> None:
        self._engine.attach_model(None)
        self.tokenizer_proxy, self.validator, self._origins = None, None, []
        problems.clear_problem(UNCACHED_PROBLEM_KEY)
        server_state.record_model_loading(model_path)
        try:
            load()
        except Exception as error:
            server_state.record_model_error(model_path, error)
            raise RequestError(HTTPStatus.NOT_FOUND, f"model: {error}") from error
        with log_exceptions("preparing to check requests"):
            self.validator = RequestValidator(
                provider.model, provider.tokenizer, self._engine.ranks
            )
        cause = "after an error that the log shows"
        with log_exceptions("attaching to the model"):
            batch_caches.patch_batch_caches()
            self.tokenizer_proxy = TokenizerProxy(provider.tokenizer)
            self._engine.idle_scheduler.tokenizer = provider.tokenizer._tokenizer
            draft = provider.draft_model
            module = provider.model if draft is None else ModelWithDraft(provider.model, draft)
            if draft is None or module.can_rewind():
                self._engine.attach_model(self._create_loaded_model(provider, module))
            else:
                cause = "as a draft model needs plain attention layers. Leave out --draft-model"
        if self._engine.model is None:
            problems.report_problem(
                UNCACHED_PROBLEM_KEY,
                f"This model is left to the host's own cache, {cause}.",
                until=problems.after_release(provider.model),
            )
        with log_exceptions("reading the model's context window"):
            request_name = "default_model" if model_path == provider.cli_args.model else model_path
            server_state.set_default_model(
                request_name, read_context_window(self._origins[0].config)
            )
        server_state.record_model_loaded(model_path)

    def _create_loaded_model(self, provider: Any, module: Any) -> LoadedModel:
        flags, origin = provider.cli_args, self._origins[0]
        adapter_path = provider.model_key[1]
        origin.adapter = Path(adapter_path) if adapter_path else None
        origin.sharding = "pipeline" if provider.pipeline_group else ""
        if provider.draft_model is not None:
            draft = self._origins[-1]
            origin.config = origin.config | {"draft": draft.config}
            origin.host = str(draft.directory)
        quantization = None
        if getattr(flags, "kv_bits", None) is not None:
            quantization = Quantization(
                flags.quantized_kv_start, flags.kv_group_size, flags.kv_bits
            )
        chunk_tokens = flags.prefill_step_size
        return LoadedModel(module, origin, self._engine.ranks, chunk_tokens, quantization)
