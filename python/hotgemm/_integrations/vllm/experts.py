"""The method of a layer of experts. vLLM's runner still routes the tokens, and reduces the ranks' results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import _activations
from ..._activations import Activation, ClampedSwiGLU
from ..._linear import Weight
from ..._ops import binding, checks
from ..._quantized import merging
from ..._quantized.plain import Plain
from ..._quantized.weight import QuantizedWeight
from . import autotune, layouts, methods
from .layouts import Layout, NotTakenError, Shape
from .their_kernels import ACTIVATIONS

_KNOWN_CLASSES = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")  # they differ only in loading
_STACKS = ("w13", "w2")  # vLLM's names for gate_up and down
_INTERLEAVED = "swigluoai"  # gpt-oss's, whose rows of gate and up alternate


class Method(methods.Mixin):
    is_monolithic = False
    skip_forward_padding = True
    has_unpadded_output = True

    activation: tuple[int, list[float] | None]
    layout: Layout | None  # None in 16 bits
    packed: dict[str, QuantizedWeight]
    has_bias: dict[str, bool]

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        rows = _gate_then_up(layer)
        # GPTQ's method makes biases whether or not the checkpoint has them.
        loaded = layer._loaded_expert_biases if type(self).__name__ == "AutoGPTQMoEMethod" else layer._parameters
        self.has_bias = {stack: f"{stack}_bias" in loaded for stack in _STACKS}
        if rows is not None:
            for name in ["w13_bias"] * self.has_bias["w13"] + ["w13_weight"] * (self.layout is None):
                for expert in getattr(layer, name).data:
                    expert.copy_(expert[rows])
        if self.layout is not None:
            for stack, shape in zip(_STACKS, shapes_of(layer), strict=True):
                self._repack(layer, stack, self.layout, shape, rows if stack == "w13" else None)
        remote = layer.global_num_experts - layer.local_num_experts
        autotune.offer(layer, autotune.Offer(binding.OPERATORS.experts.default, _as_arguments, remote_experts=remote))

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        if layer.expert_map is not None:
            topk_ids = layer.expert_map[topk_ids].where(topk_ids >= 0, -1)
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        biases = (
            layer.w13_bias if self.has_bias["w13"] else None,
            layer.w2_bias[:, : x.shape[-1]] if self.has_bias["w2"] else None,
        )
        operands = x, *self.stacks(layer), topk_ids, topk_weights
        call = binding.Layer(*operands, self.flags, *self.activation, *biases, None, 0.0, None)
        theirs = autotune.their_result(layer, **call._asdict())
        return binding.experts(None, call) if theirs is None else theirs

    def stacks(self, layer: Any) -> tuple[Weight, Weight]:
        return (self.packed["w13"], self.packed["w2"]) if self.layout else (layer.w13_weight, layer.w2_weight)

    def _repack(self, layer: Any, stack: str, layout: Layout, shape: Shape, rows: Tensor | None) -> None:
        parts = [getattr(layer, f"{stack}_{part}").data for part in layout.parts]

        def matrix(expert: int) -> Plain:
            plain = layout.decode(shape, *(part[expert] for part in parts))
            return plain if rows is None else merging.select_rows(plain, rows)

        plain = merging.stack(map(matrix, range(len(parts[0]))), len(parts[0]))
        parts.clear()
        names = {f"{stack}_{part}" for part in (*layout.parts, *layouts.UNUSED_PARTS)}
        methods.release(layer, names & dict(layer.named_parameters()).keys())
        self.packed[stack] = methods.hold(layer, f"hotgemm_{stack}", plain, self.packed.get(stack))


def _as_arguments(layer: Any) -> dict[str, Any]:
    gate_up, down = map(binding.planned_stack, layer.quant_method.stacks(layer))
    return dict(zip(("gate_up", "gate_up_packing", "down", "down_packing"), (*gate_up, *down), strict=True))


def shapes_of(layer: Any) -> tuple[Shape, Shape]:
    config = layer.moe_config
    hidden, inner = config.hidden_dim_unpadded, config.intermediate_size_per_partition
    return Shape([inner] * config.w13_num_shards, hidden), Shape([hidden], inner)


def take(layer: Any, why_not_repacked: str | None) -> str:
    """Returns the weights' format."""
    method, config = layer.quant_method, layer.moe_config
    parallel = config.moe_parallel_config
    if parallel.dp_size > 1 or parallel.pcp_size > 1 or parallel.is_sequence_parallel or parallel.enable_eplb:
        raise NotTakenError("experts that exchange tokens or weights between ranks")
    if type(layer).__name__ not in _KNOWN_CLASSES or layer.shared_expert_online_loader:
        raise NotTakenError(f"unknown experts {type(layer).__name__}")
    if not 0 < layer.local_num_experts <= checks.MAX_EXPERTS or layer.top_k > checks.MAX_TOP_K:
        raise NotTakenError("too many experts")
    activation = _activation(layer)
    is_dense = type(method).__name__ == "UnquantizedFusedMoEMethod"
    is_interleaved = config.activation.value == _INTERLEAVED
    if why_not_repacked and (is_interleaved or not is_dense):
        raise NotTakenError(why_not_repacked)
    layout = None if is_dense else layouts.of(layer, shapes_of(layer))
    parts, name = (("weight",), "dense") if layout is None else (layout.parts, layout.name)
    methods.check_placement(getattr(layer, f"w2_{parts[0]}"), config.in_dtype)
    stacked = (each.partition("_") for each in dict(layer.named_parameters()))
    methods.check_parts((part for stack, _, part in stacked if stack in _STACKS), parts)
    padded = config.hidden_dim, config.intermediate_size_per_partition
    # Only MXFP4's padding is known to be zeros.
    if name != "mxfp4" and padded != (config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded):
        raise NotTakenError("padded experts")
    if is_interleaved and name not in ("dense", "mxfp4"):
        raise NotTakenError(f"interleaved experts in {name}")

    methods.mix_in(method, Method)
    method.flags, method.activation = methods.flags(), _activations.encode(activation)
    method.layout, method.packed = layout, {}
    return name


def _activation(layer: Any) -> Activation:
    config = layer.moe_config
    name, limit, alpha, offset = config.activation.value, config.swiglu_limit, config.swiglu_alpha, config.swiglu_beta
    is_plain = alpha in (None, 1) and offset in (None, 0)
    if getattr(config, "qat_activation_key", None) is None and (
        layer.top_k == 1 or not layer.apply_router_weight_on_input
    ):
        if name == _INTERLEAVED and (limit, alpha, offset) in ((None, None, None), (7, 1.702, 1)):
            return ClampedSwiGLU(7, 1.702, 1)
        if limit is not None and (name == "swigluoai_uninterleave" or (name == "silu" and is_plain)):
            return ClampedSwiGLU(limit, 1 if alpha is None else alpha, offset or 0)
        if limit is None and is_plain and name in ACTIVATIONS:
            return ACTIVATIONS[name]
    raise NotTakenError(f"unknown activation {name}")


def _gate_then_up(layer: Any) -> Tensor | None:
    """The order that puts interleaved rows as `experts` takes them."""
    if layer.moe_config.activation.value != _INTERLEAVED:
        return None
    return torch.arange(shapes_of(layer)[0].n, device=layer.w13_weight.device).view(-1, 2).T.flatten()
