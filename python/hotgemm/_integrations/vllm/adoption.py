"""Takes the layers of a model that vLLM has built and not yet loaded. The others stay as they are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner_interface import MoERunnerInterface
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled

from ..._models import devices
from . import experts, linear, mlp, runner, variables
from .layouts import NotTakenError

# A model under vllm.models may read any weight in its own kernels. Those listed here go through the layer's method.
_PLAIN_MODELS = ("vllm.models.qwen3_5.",)


class _FinishWrites(nn.Module):
    """vLLM calls this hook after each load and each update. `constant_weight` asks for the wait."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def process_weights_after_loading(self) -> None:
        devices.finish_writes(self._device)


def adopt(model: nn.Module, config: Any, *, is_draft: bool) -> str:
    """Returns the line for the log."""
    if reason := _why_nothing(model, config):
        return f"hotgemm takes nothing: {reason}."
    why_not_repacked = _why_not_repacked(model, config, is_draft)
    layers = list(_layers(model, config))
    taken, left = [], Counter[str]()
    for name, layer in layers:
        try:
            variables.note_taken(f"{name} {_take(name, layer, config, why_not_repacked)}\n")
            taken.append(layer)
        except NotTakenError as reason_left:  # noqa: PERF203
            left[str(reason_left)] += 1
    if taken:
        mlp.take(model)
        runners = [each for each in model.modules() if isinstance(each, MoERunnerInterface)]
        if not config.aux_output_config.enable_return_routed_experts and runner.take(runners):
            variables.note_taken("runners\n")
        model.add_module("hotgemm_writes", _FinishWrites(next(taken[0].parameters()).device))

    share = 100 * sum(map(_weights, taken)) // max(sum(_weights(layer) for _, layer in layers), 1)
    rest = "; ".join(f"{count} ({reason})" for reason, count in left.items())
    line = f"hotgemm took {share}% of the weights, in {len(taken)} of {len(layers)} layers."
    return f"{line} Left to vLLM: {rest}." if left else line


def _why_nothing(model: nn.Module, config: Any) -> str | None:
    offload = config.offload_config
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT asks for vLLM's own kernels"
    if config.lora_config is not None:
        return "LoRA is enabled"
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "weights are offloaded"
    sources = {type(module).__module__ for module in model.modules()}
    if any(source.startswith("vllm.models.") and not source.startswith(_PLAIN_MODELS) for source in sources):
        return "this model has kernels of its own, which may read its weights"
    return None


def _why_not_repacked(model: nn.Module, config: Any, is_draft: bool) -> str | None:
    if config.weight_transfer_config is not None or direct_reload_enabled():
        return "weights are updated in vLLM's own layout"
    if is_draft or not type(model).__module__.startswith("vllm."):
        return "a draft model, or one from outside vLLM, may read its quantized weights"
    return None


def _layers(model: nn.Module, config: Any) -> Iterator[tuple[str, nn.Module]]:
    has_head = any(isinstance(module, ParallelLMHead) for module in model.modules())
    is_tied = not has_head and getattr(config.model_config.hf_text_config, "tie_word_embeddings", False)
    for name, module in model.named_modules():
        is_head = is_tied and isinstance(module, VocabParallelEmbedding) and name.endswith("embed_tokens")
        if is_head or (isinstance(module, (LinearBase, ParallelLMHead, RoutedExperts)) and not _is_convolution(module)):
            yield name, module


def _is_convolution(layer: Any) -> bool:
    """Mamba and gated delta nets keep their filters in a linear layer, which they never call."""
    return isinstance(layer, LinearBase) and linear.is_unquantized(layer) and layer.weight.dim() != 2


def _take(name: str, layer: nn.Module, config: Any, why_not_repacked: str | None) -> str:
    is_experts = isinstance(layer, RoutedExperts)
    if (config.kernel_config.moe_backend if is_experts else config.kernel_config.linear_backend) != "auto":
        raise NotTakenError("the command names a backend")
    if is_experts:
        return experts.take(layer, why_not_repacked)
    if isinstance(layer, VocabParallelEmbedding) and config.speculative_config is not None:
        why_not_repacked = "a draft model may read the head"
    return linear.take(name, layer, why_not_repacked)


def _weights(layer: Any) -> int:
    if isinstance(layer, RoutedExperts):
        return int(layer.local_num_experts) * sum(shape.n * shape.k for shape in experts.shapes_of(layer))
    shape = linear.shape_of(layer)
    return shape.n * shape.k
