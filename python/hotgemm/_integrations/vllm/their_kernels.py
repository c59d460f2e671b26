"""hotgemm's operators, computed by vLLM's kernels from the same bytes. They take the operators' own arguments."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe import activation, fused_moe
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.quantization.utils import fp8_utils

from ... import _activations
from ..._ops import unfused
from ..._ops.binding import Layer, Rest
from ..._quantized.fields import ceil_div
from ..._quantized.formats import BLOCK, FORMATS

# By vLLM's names, those that are the same function in both libraries.
ACTIVATIONS: dict[str, _activations.Activation] = {
    "silu": "swiglu",
    "gelu_tanh": "geglu",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2_no_mul": "relu2",
}
_BY_CODE = {_activations.encode(ours)[0]: activation.MoEActivation(theirs) for theirs, ours in ACTIVATIONS.items()}
# By `kind`, the formats whose packed codes lie as vLLM's kernels read them.
_CODES = {
    FORMATS["fp8"].code: torch.float8_e4m3fn,
    FORMATS["fp8_block"].code: torch.float8_e4m3fn,
    FORMATS["int8"].code: torch.int8,
}


class Views(NamedTuple):
    """Of packed matrices, with a leading dimension for the experts."""

    codes: Tensor
    scales: Tensor
    has_blocks: bool


def can_compute(arguments: dict[str, Any]) -> bool:
    packings = arguments.get("gate_up_packing"), arguments.get("down_packing")
    kinds = {arguments.get("kind"), *(packing[-1] for packing in packings if packing)} - {None}
    return arguments["activation"] in (0, *_BY_CODE) and len(kinds) <= 1 and kinds <= _CODES.keys()


def linear(x: Tensor, weight: Tensor, flags: int, *rest: Any) -> Tensor:
    given = Rest(*rest)
    return _finished(F.linear(_normed(x, given), weight, given.bias), given).view(*x.shape[:-1], -1)


def quantized_linear(x: Tensor, packed: Tensor, n: int, k: int, kind: int, flags: int, *rest: Any) -> Tensor:
    given, weight = Rest(*rest), views(packed, 1, n, k, kind)
    tokens, codes, scales = _normed(x, given), weight.codes[0].T, weight.scales[0].T
    if weight.has_blocks:
        tokens, token_scales = fp8_utils.per_token_group_quant_fp8(
            tokens, BLOCK, column_major_scales=True, use_ue8m0=False
        )
        y = _custom_ops.cutlass_scaled_mm(tokens, codes, token_scales, scales, x.dtype)
        y = y if given.bias is None else y.add_(given.bias)
    else:
        if codes.dtype is torch.int8:
            tokens, token_scales, _ = _custom_ops.scaled_int8_quant(tokens)
        else:
            tokens, token_scales = _custom_ops.scaled_fp8_quant(tokens, use_per_token_if_dynamic=True)
        y = _custom_ops.cutlass_scaled_mm(tokens, codes, token_scales, scales, x.dtype, given.bias)
    return _finished(y, given).view(*x.shape[:-1], -1)


def experts(x: Tensor, gate_up: Tensor, gate_up_packing: Any, down: Tensor, down_packing: Any, *rest: Any) -> Tensor:
    layer = Layer(x, gate_up, down, *rest)
    settings: dict[str, Any] = {"w1_bias": layer.gate_up_bias, "w2_bias": layer.down_bias}
    if gate_up_packing is not None:
        first, second = views(gate_up, *gate_up_packing), views(down, *down_packing)
        gate_up, down = first.codes, second.codes
        settings |= {"quant_dtype": down.dtype, "w1_scale": first.scales, "w2_scale": second.scales}
        by_rows = {"per_act_token_quant": True, "per_out_ch_quant": True}
        settings |= {"block_shape": [BLOCK, BLOCK]} if first.has_blocks else by_rows
    weights, ids = (each.flatten(end_dim=-2).contiguous() for each in (layer.weights, layer.ids))
    y: Tensor = fused_moe.fused_experts(
        *(_normed(x, layer), gate_up, down, weights, ids),
        activation=_BY_CODE[layer.activation],
        quant_config=FusedMoEQuantConfig.make(**settings),
    ).view(x.shape)
    return y if layer.residual is None else y.add_(layer.residual)


def views(packed: Tensor, count: int, n: int, k: int, kind: int) -> Views:
    """As src/formats/packed_layout.h has them."""
    has_blocks, blocks = kind == FORMATS["fp8_block"].code, ceil_div(k, BLOCK)
    rows, columns = (ceil_div(n, BLOCK), blocks) if has_blocks else (n, 1)
    matrices, code_bytes = packed.view(count, -1), n * blocks * BLOCK
    codes = matrices[:, :code_bytes].view(_CODES[kind]).unflatten(1, (n, -1))[..., :k]
    scales = matrices[:, 256 * ceil_div(code_bytes, 256) :].view(torch.float32)[:, : rows * columns]
    return Views(codes, scales.unflatten(1, (rows, columns)), has_blocks)


def _normed(x: Tensor, given: Rest | Layer) -> Tensor:
    """With the tokens in one dimension."""
    x = x.flatten(end_dim=-2).contiguous()
    if given.gain is None:
        return x
    if given.gain.dtype is not x.dtype:
        return unfused.rms_norm(x, given.gain, given.eps)
    return F.rms_norm(x, x.shape[-1:], given.gain, given.eps)


def _finished(y: Tensor, given: Rest) -> Tensor:
    if given.activation:
        result = y.new_empty(len(y), _activations.columns(given.activation, y.shape[1]))
        y = activation.apply_moe_activation(_BY_CODE[given.activation], result, y)
    return y if given.residual is None else y.add_(given.residual.reshape(y.shape))
