"""The plugin that vLLM finds through its `vllm.general_plugins` entry point, and calls in each of its processes."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .. import _options
from .._linear import linear
from .._models import devices
from .._ops import capi

_SWITCH = "HOTGEMM_VLLM"


def register() -> None:
    if _options.switch_variable(_SWITCH):
        _install()


@functools.cache
def _install() -> None:
    from vllm import envs
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    their_apply, their_load = UnquantizedLinearMethod.apply, BaseModelLoader.load_model

    def apply(method: Any, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Any:
        if getattr(layer, "runs_hotgemm", False):
            return linear(x, layer.weight, bias, constant_weight=True)  # type: ignore[arg-type]
        return their_apply(method, layer, x, bias)

    @functools.wraps(their_load)
    def load_model(loader: Any, vllm_config: Any, *arguments: Any, **keywords: Any) -> Any:
        model = their_load(loader, vllm_config, *arguments, **keywords)
        _take_layers(model, vllm_config)
        return model

    UnquantizedLinearMethod.apply, BaseModelLoader.load_model = apply, load_model
    # vLLM hashes all of these into the key of its compile cache, and a compiled graph holds our calls and their flags.
    envs.environment_variables[_SWITCH] = lambda: f"{capi.build_info()['version']} {_options.flags(torch.float16)}"


def _take_layers(model: nn.Module, config: Any) -> None:
    from vllm import envs
    from vllm.logger import init_logger
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

    layers: list[Any] = [module for module in model.modules() if isinstance(module, LinearBase)]
    taken: list[Any] = []
    offload = config.offload_config
    if envs.VLLM_BATCH_INVARIANT:
        rest = "VLLM_BATCH_INVARIANT asks for vLLM's own kernels"
    elif offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        rest = "weights are offloaded"
    else:
        unquantized = [layer for layer in layers if type(layer.quant_method) is UnquantizedLinearMethod]
        taken = [layer for layer in unquantized if layer.weight.dim() == 2 and devices.is_faster_for(layer.weight)]
        rest = "it takes those that are unquantized and in 16 bits on a Hopper GPU"
    for layer in taken:
        layer.runs_hotgemm = True
    for device in {layer.weight.device for layer in taken}:
        devices.finish_writes(device)
    # Only loggers under "vllm" have a handler.
    init_logger("vllm.plugins.hotgemm").info("hotgemm took %d of %d linear layers: %s.", len(taken), len(layers), rest)
