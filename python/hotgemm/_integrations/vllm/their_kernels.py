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
from vllm.triton_utils import tl

from ... import _activations, _options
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
    """Of a weight, with a leading dimension for the experts."""

    codes: Tensor
    scales: Tensor | None  # None in 16 bits
    has_blocks: bool


def can_compute(arguments: dict[str, Any]) -> bool:
    packings = arguments.get("gate_up_packing"), arguments.get("down_packing")
    kinds = {arguments.get("kind"), *(packing[-1] for packing in packings if packing)} - {None}
    # Other flags ask for what only our kernels do, such as batch invariance, or 32 bits from a quantized weight.
    flags = arguments["flags"] & ~(_options.FLOAT_RESULT if "weight" in arguments else 0)
    return flags == _options.CONSTANT_WEIGHT and len(kinds) <= 1 and kinds <= _CODES.keys()


def linear(x: Tensor, weight: Tensor, flags: int, *rest: Any) -> Tensor:
    given = Rest(*rest)
    if flags & _options.FLOAT_RESULT:
        y = torch.mm(_normed(x, given), weight.T, out_dtype=torch.float32)
        y = y if given.bias is None else y.add_(given.bias)
    else:
        y = F.linear(_normed(x, given), weight, given.bias)
    return _finished(y, given).view(*x.shape[:-1], -1)


def quantized_linear(x: Tensor, packed: Tensor, n: int, k: int, kind: int, flags: int, *rest: Any) -> Tensor:
    given, weight = Rest(*rest), views(packed, 1, n, k, kind)
    assert weight.scales is not None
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
    first, second = (
        Views(stack, None, False) if packing is None else views(stack, *packing)
        for stack, packing in ((gate_up, gate_up_packing), (down, down_packing))
    )
    y = _triton_experts(_normed(x, layer), first, second, layer).view(x.shape)
    return y if layer.residual is None else y.add_(layer.residual)


def _triton_experts(x: Tensor, gate_up: Views, down: Views, layer: Layer) -> Tensor:
    """`fused_experts` runs these kernels too, but takes no clamp, and needs a map to skip other ranks' experts."""
    weights, ids = (_by_token(each) for each in (layer.weights, layer.ids))
    (tokens, top_k), blocks = ids.shape, [BLOCK, BLOCK] if down.has_blocks else None
    codes = None if down.scales is None else down.codes.dtype
    by_rows = codes is not None and not blocks
    name = FusedMoEQuantConfig.make(codes, block_shape=blocks).config_name(x.dtype)
    tiles = fused_moe.try_get_optimal_moe_config(gate_up.codes.shape, down.codes.shape, top_k, name, tokens, blocks)
    order = fused_moe._prepare_expert_assignment(ids, tiles, tokens, top_k, len(down.codes), None)

    def product(rows: Tensor, stack: Views, bias: Tensor | None, *, is_down: bool) -> Tensor:
        y = x.new_empty(tokens, top_k, stack.codes.shape[1])
        rows, row_scales = fused_moe.moe_kernel_quantize_input(rows, None, codes, by_rows, blocks)
        fused_moe.invoke_fused_moe_triton_kernel(
            *(rows, stack.codes, y, row_scales, stack.scales, weights, *order),
            mul_routed_weight=is_down,
            top_k=1 if is_down else top_k,
            config=tiles,
            compute_type=tl.bfloat16 if x.dtype is torch.bfloat16 else tl.float16,
            use_fp8_w8a8=codes is torch.float8_e4m3fn,
            use_int8_w8a8=codes is torch.int8,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=by_rows,
            block_shape=blocks,
            B_bias=bias,
        )
        return y

    hidden = _activated(product(x, gate_up, layer.gate_up_bias, is_down=False).flatten(end_dim=1), layer)
    y = torch.empty_like(x)
    _custom_ops.moe_sum(product(hidden, down, layer.down_bias, is_down=True), y, ids)  # skips the slots with id -1
    return y


def views(packed: Tensor, count: int, n: int, k: int, kind: int) -> Views:
    """As src/formats/packed_layout.h has them."""
    has_blocks, blocks = kind == FORMATS["fp8_block"].code, ceil_div(k, BLOCK)
    rows, columns = (ceil_div(n, BLOCK), blocks) if has_blocks else (n, 1)
    matrices, code_bytes = packed.view(count, -1), n * blocks * BLOCK
    codes = matrices[:, :code_bytes].view(_CODES[kind]).unflatten(1, (n, -1))[..., :k]
    scales = matrices[:, 256 * ceil_div(code_bytes, 256) :].view(torch.float32)[:, : rows * columns]
    return Views(codes, scales.unflatten(1, (rows, columns)), has_blocks)


def _by_token(operand: Tensor) -> Tensor:
    return operand.reshape(-1, operand.shape[-1]).contiguous()


def _normed(x: Tensor, given: Rest | Layer) -> Tensor:
    x = _by_token(x)
    if given.gain is None:
        return x
    if given.gain.dtype is not x.dtype:
        return unfused.rms_norm(x, given.gain, given.eps)
    return F.rms_norm(x, x.shape[-1:], given.gain, given.eps)


def _activated(y: Tensor, given: Rest | Layer) -> Tensor:
    if given.clamp is None and given.activation not in _BY_CODE:  # vLLM's models leave these to PyTorch too
        return _activations.apply(_activations.decode(given.activation, None), y)
    result = y.new_empty(len(y), _activations.columns(given.activation, y.shape[1]))
    if given.clamp is None:
        activation.apply_moe_activation(_BY_CODE[given.activation], result, y)
    else:
        torch.ops._C.silu_and_mul_with_clamp(result, y, *given.clamp)
    return result


def _finished(y: Tensor, given: Rest) -> Tensor:
    y = _activated(y, given) if given.activation else y
    return y if given.residual is None else y.add_(given.residual.reshape(y.shape))
