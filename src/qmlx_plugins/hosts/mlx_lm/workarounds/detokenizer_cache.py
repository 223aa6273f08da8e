"""Reuses a detokenizer's vocabulary table, which the host rebuilds for each request."""

from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from mlx_lm.tokenizer_utils import TokenizerWrapper

from qmlx_plugins.hosts.patching.patch_points import HostCall, patches
from qmlx_plugins.hosts.patching.workarounds import Workaround


class DetokenizerCache:
    def __init__(self) -> None:
        self._attributes_by_tokenizer: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()

    @patches(
        "mlx_lm.tokenizer_utils:BPEStreamingDetokenizer.__init__", "self, tokenizer", uses="reset"
    )
    def _wrap_init(self, initialize: HostCall, detokenizer: Any, tokenizer: Any) -> None:
        if tokenizer in self._attributes_by_tokenizer:
            vars(detokenizer).update(self._attributes_by_tokenizer[tokenizer])
            detokenizer.reset()
        else:
            initialize()
            self._attributes_by_tokenizer[tokenizer] = dict(vars(detokenizer))


def _constructs_detokenizer_per_request() -> bool:
    constructor_calls: list[object] = []
    wrapper = SimpleNamespace(
        _detokenizer_class=constructor_calls.append,
        _detokenizer=SimpleNamespace(reset=lambda: None),  # what a fixed version copies
    )
    TokenizerWrapper.detokenizer.fget(wrapper)
    return bool(constructor_calls)


WORKAROUND = Workaround(
    host="mlx-lm",
    affected_versions=("0.31",),
    defect="Each request rebuilds a table of the whole vocabulary, which delays its first token.",
    patch_classes=(DetokenizerCache,),
    is_needed=_constructs_detokenizer_per_request,
    upstream_status="fixed in 0.32.2",
)
