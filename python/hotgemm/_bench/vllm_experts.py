"""vLLM's kernels for experts, called as its engine calls them. They are private to vLLM, and this follows 0.35."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe import config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.scalar_type import scalar_types

from .._quantized.fields import ceil_div
from .._quantized.formats import FORMATS, WeightFormat
from .experts_case import ExpertsCase
from .experts_contenders import Layer, Operands, Opponent

_MARLIN_TYPES = {"int4": "uint4b8", "int8_weight_only": "uint8b128", "mxfp4": "float4_e2m1f", "nvfp4": "float4_e2m1f"}
_MARLIN_GROUP = 128  # for the formats that let a weight choose, as `hotgemm.quantize` does by default


def opponents(format_name: str | None) -> dict[str, Opponent]:
    if format_name in (None, "fp8", "fp8_block"):
        return {"vLLM Triton": Opponent(_triton)}
    if format_name in _MARLIN_TYPES:
        return {"vLLM Marlin": Opponent(partial(_marlin, FORMATS[format_name]), is_checked=False)}
    return {}


def _activation(case: ExpertsCase) -> MoEActivation:
    return MoEActivation.SILU if case.gated else MoEActivation.RELU2_NO_MUL


def _triton(case: ExpertsCase, operands: Operands) -> Layer:
    x, activation = operands.x, _activation(case)
    if isinstance(operands.gate_up, Tensor) or isinstance(operands.down, Tensor):
        gate_up, down = (stack.to(x.dtype) for stack in (operands.gate_up, operands.down))
        quantization = config.FUSED_MOE_UNQUANTIZED_CONFIG
    else:
        plain = operands.gate_up.state_dict(), operands.down.state_dict()
        gate_up, down = (each["codes"].view(torch.float8_e4m3fn) for each in plain)
        block = FORMATS[operands.down.format].scales.columns
        quantization = config.fp8_w8a8_moe_quant_config(
            *(each["scales"] for each in plain),
            **({"block_shape": [block, block]} if block else {"per_act_token_quant": True, "per_out_ch_quant": True}),
        )
    sizes = config.FusedMoEConfig(
        **dict.fromkeys(["num_experts", "num_local_experts", "num_logical_experts"], case.experts),
        experts_per_token=case.top_k,
        hidden_dim=case.hidden,
        intermediate_size=case.intermediate,
        activation=activation,
        in_dtype=x.dtype,
        device=x.device,
        routing_method=config.RoutingMethodType.Renormalize,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
    )
    kernels = TritonExperts(sizes, quantization)
    shapes = kernels.workspace_shapes(
        case.m, gate_up.shape[1], case.hidden, case.top_k, case.experts, case.experts, None, activation
    )

    def layer(ids: Tensor) -> Tensor:
        workspace13, workspace2, out = (x.new_empty(shape) for shape in shapes)
        tokens, token_scales = moe_kernel_quantize_input(
            x, None, quantization.quant_dtype, quantization.per_act_token_quant, quantization.block_shape
        )
        kernels.apply(
            output=out,
            hidden_states=tokens,
            w1=gate_up,
            w2=down,
            topk_weights=operands.weights,
            topk_ids=ids,
            activation=activation,
            global_num_experts=case.experts,
            a1q_scale=token_scales,
            workspace13=workspace13,
            workspace2=workspace2,
            apply_router_weight_on_input=False,
            **dict.fromkeys(["expert_map", "a2_scale", "expert_tokens_meta"]),
        )
        return out

    return layer


def _marlin(traits: WeightFormat, case: ExpertsCase, operands: Operands) -> Layer:
    """On random codes, which spares repacking ours. The sizes are padded as vLLM pads them."""
    hidden, intermediate = 256 * ceil_div(case.hidden, 256), 128 * ceil_div(case.intermediate, 128)
    x = F.pad(operands.x, (0, hidden - case.hidden))

    def stack(n: int, k: int) -> tuple[Tensor, Tensor]:
        row_bytes = 16 * n * traits.encoding.bits // 8  # Marlin's rows each hold 16 of K
        codes = torch.randint(256, (case.experts, k // 16, row_bytes), dtype=torch.uint8, device=x.device)
        scales = x.new_full((case.experts, k // (traits.scales.columns or _MARLIN_GROUP), n), 2**-6)
        return codes.view(torch.int32), scales.to(traits.scales.dtype if traits.scales.columns else x.dtype)

    (w1, w1_scale), (w2, w2_scale) = stack((1 + case.gated) * intermediate, hidden), stack(hidden, intermediate)
    # vLLM folds the difference between the exponents' biases into nvfp4's second scale.
    second_scale = torch.full((case.experts,), 2.0**119, device=x.device) if traits.scales.has_row_scales else None
    return partial(
        fused_marlin_moe,
        *(x, w1, w2, None, None, w1_scale, w2_scale, operands.weights),
        quant_type_id=getattr(scalar_types, _MARLIN_TYPES[traits.name]).id,
        activation=_activation(case),
        global_scale1=second_scale,
        global_scale2=second_scale,
        workspace=marlin_utils.marlin_make_workspace_new(x.device, marlin_utils.MARLIN_MAX_BLOCKS_PER_SM),
        moe_sum=_add_slots,
    )


def _add_slots(slots: Tensor, out: Tensor, *_: object) -> Tensor:
    _custom_ops.moe_sum(slots, out)
    return out
