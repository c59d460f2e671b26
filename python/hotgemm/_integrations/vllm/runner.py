"""A router and its experts, traced into the compiled graph.

vLLM's runner hides them in one opaque operator, where the graph pass could fold neither the norm before them nor the
residual after them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.linear import LinearBase

from ... import _options, _route
from ..._models import devices
from ..._ops import binding, checks
from . import experts, linear

_LARGEST_UNPADDED_BATCH = 2  # vLLM's smallest CUDA graphs are for 1, 2 and 4 tokens


@torch.library.custom_op("hotgemm_vllm::route", mutates_args=())
def route(
    logits: Tensor,
    top_k: int,
    flags: int,
    score: int,
    renormalize: bool,
    bias: Tensor | None,
    groups: int,
    kept: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The tokens that pad a batch get no experts. vLLM's mask of them is no input of the graph, hence an operator."""
    ids, weights = binding.route(logits, top_k, flags, score, renormalize, bias, groups, kept, scale)
    if len(ids) > _LARGEST_UNPADDED_BATCH and (is_padding := get_moe_padding_mask(len(ids))) is not None:
        ids.masked_fill_(is_padding[:, None], -1)
    return ids, weights


route.register_fake(lambda *arguments: binding.OPERATORS.route(*arguments))


def take(runners: Sequence[Any]) -> bool:
    """All or none, since vLLM may find a layer by counting the calls of its operator."""
    if not all(map(_is_known, runners)):
        return False
    for runner in runners:
        rule = _rule(runner.router)
        assert rule is not None
        runner._forward_entry = functools.partial(_forward, runner, rule)
        if runner.gate is not None and not linear.is_taken(runner.gate):  # as when its result has 32 bits
            linear.offer(runner.gate)
    return True


def _is_known(runner: Any) -> bool:
    gate, shared = runner.gate, runner.shared_experts
    return (
        type(runner).__name__ == "MoERunner"
        and isinstance(runner.routed_experts.quant_method, experts.Method)
        and _rule(runner.router) is not None
        and runner.shared_expert_gate is None
        and (gate is None or _is_plain_gate(gate, runner.moe_config.in_dtype))
        and (shared is None or all(linear.is_taken(each) for each in shared.modules() if isinstance(each, LinearBase)))
    )


def _is_plain_gate(gate: Any, dtype: torch.dtype) -> bool:
    is_dense = linear.is_unquantized(gate) and devices.is_faster_for(gate.weight) and gate.weight.dtype is dtype
    return (
        type(gate).__name__ in ("GateLinear", "ReplicatedLinear")
        and (is_dense or linear.is_repacked(gate))
        and getattr(gate, "out_dtype", None) in (None, dtype, torch.float32)
        and not gate.skip_bias_add
    )


def _rule(router: Any) -> tuple[int, int, int, float] | None:
    """`route`'s score, groups, kept groups and scale. None if it cannot choose as this router does."""
    count, score = getattr(router, "global_num_experts", 0), _route.SCORES.get(getattr(router, "scoring_func", ""))
    if score is None or count > checks.MAX_EXPERTS or getattr(router, "num_fused_shared_experts", 0):
        return None
    match type(router).__name__:
        case "FusedTopKRouter":
            return score, 1, 1, 1.0
        case "FusedTopKBiasRouter" if router._hash_indices_table is None and router.bias_vl is None:
            return score, 1, 1, float(router.routed_scaling_factor)
        case "GroupedTopKRouter" if router.e_score_correction_bias is not None:  # else a group is worth its best alone
            groups, kept = router.num_expert_group, router.topk_group
            if groups <= _route.MAX_GROUPS and groups < count and count % groups == 0:
                return score, groups, kept, float(router.routed_scaling_factor)
    return None


def _forward(
    runner: Any, rule: tuple[int, int, int, float], x: Tensor, logits: Tensor, shared_input: Tensor | None, *_: Any
) -> Tensor | tuple[Tensor, Tensor]:
    layer, gate, router, shared = runner.routed_experts, runner.gate, runner.router, runner.shared_experts
    flags = layer.quant_method.flags
    # Outside the compiled graph, the shared expert's kernels form no chain, and vLLM's second stream hides them.
    may_overlap = shared is not None and not torch.compiler.is_compiling()
    is_overlapped = may_overlap and shared.maybe_forward_async(shared_input)
    if gate is not None:
        result = _options.FLOAT_RESULT if getattr(gate, "out_dtype", None) is torch.float32 else 0
        logits = linear.multiply(gate, x, flags | result, gate.bias)
    score, groups, kept, scale = rule
    bias = getattr(router, "e_score_correction_bias", None)
    ids, weights = route(logits, router.top_k, flags, score, router.renormalize, bias, groups, kept, scale)
    routed: Tensor = layer.quant_method.apply(layer, x, weights, ids)
    if is_overlapped:
        shared.wait()
        return shared.output, routed
    return routed if shared is None else (shared._layer(shared_input), routed)
