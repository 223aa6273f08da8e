"""Reproduces the defects of mlx-lm whose workarounds declare no probe.

`reproduce_NAME` returns whether the unpatched host has the defect of the workaround NAME.
"""

import inspect
import tempfile
from contextlib import suppress


def reproduce_padded_prefill():
    from mlx_lm.models import mamba

    from qmlx_plugins.hosts.common.workarounds.padded_prefill import is_padding_sensitive

    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "state_size"], 16)
    layers = {"num_hidden_layers": 1, "conv_kernel": 4, "time_step_rank": 4}
    arguments = mamba.ModelArgs("mamba", **sizes, **layers, use_bias=False, use_conv_bias=True)
    return is_padding_sensitive(mamba.Model(arguments))


def reproduce_model_unloading():
    from mlx_lm.server import ModelProvider

    provider = ModelProvider.__new__(ModelProvider)
    provider.is_distributed, provider.model, provider._tokenizer_config = False, "loaded", {}
    with tempfile.TemporaryDirectory() as directory, suppress(Exception):
        ModelProvider._load(provider, directory)
    return provider.model is None


def reproduce_request_validation():
    import mlx.core as mx
    from mlx_lm.sample_utils import make_sampler
    from mlx_lm.server import APIHandler

    handler, top_k = APIHandler.__new__(APIHandler), 10**9
    handler.top_k, handler.logit_bias = top_k, None
    handler._validate = lambda name, *args, **kwargs: (
        name == "top_k" and APIHandler._validate(handler, name, *args, **kwargs)
    )
    try:
        handler.validate_model_parameters()
    except ValueError:
        return False
    try:
        make_sampler(temp=1.0, top_k=top_k)(mx.zeros((1, 8)))
    except ValueError:
        mx.random.seed(0)  # the error leaves MLX's random state unusable
        return True
    return False


def reproduce_stream_options():
    from mlx_lm.server import APIHandler

    return 'stream_options["include_usage"]' in inspect.getsource(APIHandler.handle_completion)
