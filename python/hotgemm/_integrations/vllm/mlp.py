"""Moves an MLP's activation into its first product without the graph pass, which never sees Qwen3.5."""

from __future__ import annotations

from typing import Any

from torch import nn

from . import linear

# Its forward passes `gate_up_proj`'s result through `act_fn`, a SwiGLU, to `down_proj`, and nowhere else.
_KNOWN_CLASS = "vllm.model_executor.models.qwen3_moe", "Qwen3MoeMLP"


def take(model: nn.Module) -> None:
    mlps: list[Any] = [each for each in model.modules() if (type(each).__module__, type(each).__name__) == _KNOWN_CLASS]
    for mlp in mlps:
        # For a `down_proj` of its own, vLLM may join the activation to the quantization of x instead.
        if linear.is_taken(mlp.gate_up_proj) and linear.is_taken(mlp.down_proj):
            mlp.gate_up_proj.quant_method.activation = "swiglu"
            mlp.act_fn = nn.Identity()
