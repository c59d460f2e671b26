"""The tensors that vLLM has loaded and sharded for one quantized matrix, as a plain weight.

They are as in the checkpoint, since vLLM has not yet repacked them for its own kernels. An expert's tensors have the
names and shapes of a linear layer's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.utils import quant_utils

from ..._checkpoints import affine, awq
from ..._quantized.fields import as_bytes, join_fields, split_fields
from ..._quantized.formats import BLOCK, GROUP_SIZES
from ..._quantized.plain import Header, Plain

# Scales of x, which hotgemm finds for each token, and what the other tensors already say.
UNUSED_PARTS = frozenset({"input_scale", "input_global_scale", "weight_shape", "w_zp", "qzeros"})


class NotTakenError(Exception):
    """Its message is the reason why a layer is left to vLLM."""


class Shape(NamedTuple):
    widths: Sequence[int]  # the rows of each fused projection
    k: int

    @property
    def n(self) -> int:
        return sum(self.widths)


class Layout(NamedTuple):
    name: str
    parts: tuple[str, ...]
    decode: Callable[..., Plain]  # from a Shape and the parts


def of(layer: nn.Module, shapes: Sequence[Shape]) -> Layout:
    """Goes by the exact class of the layer's method, since a subclass may compute something else."""
    method: Any = layer.quant_method
    if type(method).__name__ == "CompressedTensorsLinearMethod":
        method = layer.scheme
    match type(method).__name__:
        case "AutoGPTQLinearMethod" | "AutoGPTQMoEMethod":
            bits, size = method.quant_config.weight_bits, method.quant_config.group_size
            return _affine(_gptq, ("qweight", "scales"), bits, size, shapes)
        case "AutoAWQMarlinLinearMethod" | "AutoAWQLinearMethod" | "AutoAWQMoEMethod" if method.quant_config.zero_point:
            bits, size = method.quant_config.weight_bits, method.quant_config.group_size
            return _affine(_awq, ("qweight", "scales", "qzeros"), bits, size, shapes)
        case "CompressedTensorsWNA16" | "CompressedTensorsWNA16MoEMethod":
            parts = ("weight_packed", "weight_scale", *([] if method.symmetric else ["weight_zero_point"]))
            return _affine(_pack_quantized, parts, method.num_bits, method.group_size, shapes)
        case "Fp8LinearMethod" | "Fp8MoEMethod":
            blocks = getattr(method, "moe_block_shape", method.weight_block_size)
            return _fp8("weight_scale_inv" if blocks else "weight_scale", blocks, shapes)
        case "CompressedTensorsW8A8Fp8" | "CompressedTensorsW8A8Fp8MoEMethod":
            return _fp8("weight_scale", method.weight_block_size, shapes)
        case "ModelOptFp8MoEMethod":
            return _fp8("weight_scale", None, shapes)
        case "CompressedTensorsW8A8Int8" | "CompressedTensorsW8A8Int8MoEMethod" if _has_symmetric_x(method):
            return Layout("int8", ("weight", "weight_scale"), partial(_with_row_scales, "int8"))
        case "CompressedTensorsW4A4Fp4" | "CompressedTensorsW4A4Nvfp4MoEMethod":
            parts = ("weight_packed", "weight_scale", "weight_global_scale")
            return Layout("nvfp4", parts, partial(_nvfp4, divides=True))
        case "ModelOptNvFp4FusedMoE" if method.quant_config.group_size == 16:
            return _MODELOPT_NVFP4
        case "ModelOptLinearMethod" if type(method.fmt).__name__ in ("FormatScheme", "_DropInputScale"):
            return _modelopt(method, shapes)
        case "CompressedTensorsW4A4Mxfp4" | "CompressedTensorsW4A4Mxfp4MoEMethod":
            return Layout("mxfp4", ("weight_packed", "weight_scale"), _mxfp4)
        case "GptOssMxfp4MoEMethod" | "Mxfp4MoEMethod":
            return Layout("mxfp4", ("weight", "weight_scale"), _mxfp4)
    raise NotTakenError(f"unknown scheme {type(method).__name__}")


def _has_symmetric_x(method: Any) -> bool:
    return bool(method.input_quant.symmetric if hasattr(method, "input_quant") else method.input_symmetric)


def _affine(
    decode: Callable[..., Plain], parts: tuple[str, ...], bits: int, size: int, shapes: Sequence[Shape]
) -> Layout:
    if bits not in (4, 8):
        raise NotTakenError(f"{bits}-bit weights")
    if size != -1 and (size % min(GROUP_SIZES) or any(shape.k % size for shape in shapes)):
        raise NotTakenError(f"groups of {size}")
    return Layout(f"{bits}-bit groups of {size}", parts, partial(decode, bits))


def _gptq(bits: int, shape: Shape, words: Tensor, scales: Tensor) -> Plain:
    """vLLM takes only symmetric checkpoints with their columns in order."""
    return _grouped(bits, shape, as_bytes(words.T), scales.T, None)


def _awq(bits: int, shape: Shape, words: Tensor, scales: Tensor, zero_words: Tensor) -> Plain:
    return _grouped(bits, shape, join_fields(awq.by_row(words), bits), scales.T, awq.by_row(zero_words))


def _pack_quantized(bits: int, shape: Shape, words: Tensor, scales: Tensor, zero_words: Tensor | None = None) -> Plain:
    zero_points = None if zero_words is None else split_fields(zero_words.T, bits).T[: shape.n]
    return _grouped(bits, shape, as_bytes(words), scales, zero_points)


def _grouped(bits: int, shape: Shape, codes: Tensor, scales: Tensor, zero_points: Tensor | None) -> Plain:
    return affine.plain(codes, bits, shape.k, shape.k // scales.shape[1], scales.float(), zero_points)


def _fp8(scales: str, blocks: Sequence[int] | None, shapes: Sequence[Shape]) -> Layout:
    if blocks is None:
        return Layout("fp8", ("weight", scales), partial(_with_row_scales, "fp8"))
    if list(blocks) != [BLOCK, BLOCK] or any(width % BLOCK for shape in shapes for width in shape.widths[:-1]):
        raise NotTakenError(f"fp8 that is not in whole blocks of {BLOCK} by {BLOCK}")
    return Layout("fp8_block", ("weight", scales), _with_block_scales)


def _with_row_scales(name: str, shape: Shape, codes: Tensor, scales: Tensor) -> Plain:
    return Plain(Header(name, shape.n, shape.k), codes=codes.view(torch.uint8), scales=_row_scales(shape, scales))


def _with_block_scales(shape: Shape, codes: Tensor, scales: Tensor) -> Plain:
    return Plain(Header("fp8_block", shape.n, shape.k), codes=codes.view(torch.uint8), scales=scales.float())


def _row_scales(shape: Shape, scales: Tensor) -> Tensor:
    """From one for each row or for each projection. vLLM would round the projections again to give them one scale."""
    scales = scales.float().reshape(-1, 1)
    if len(scales) == shape.n:
        return scales
    return torch.cat([scale.expand(width, 1) for scale, width in zip(scales, shape.widths, strict=True)])


def _nvfp4(shape: Shape, codes: Tensor, block_scales: Tensor, scales: Tensor, *, divides: bool = False) -> Plain:
    rows = _row_scales(shape, 1 / scales if divides else scales)
    return Plain(
        Header("nvfp4", shape.n, shape.k), codes=codes, block_scales=block_scales.view(torch.uint8), scales=rows
    )


def _mxfp4(shape: Shape, codes: Tensor, block_scales: Tensor) -> Plain:
    """Cuts off the zeros with which vLLM pads a layer of experts."""
    n, k = shape.n, shape.k
    return Plain(Header("mxfp4", n, k), codes=codes[:n, : k // 2], block_scales=block_scales[:n, : k // 32])


_MODELOPT_NVFP4 = Layout("nvfp4", ("weight", "weight_scale", "weight_scale_2"), _nvfp4)


def _modelopt(method: Any, shapes: Sequence[Shape]) -> Layout:
    weight = method.spec.weight
    if weight == quant_utils.kNvfp4Static and method.ctx.group_size == 16:
        return _MODELOPT_NVFP4
    if weight in (quant_utils.kFp8StaticTensorSym, quant_utils.kFp8StaticTokenSym) and method.spec.activation:
        return _fp8("weight_scale", None, shapes)
    raise NotTakenError(f"unknown scheme of ModelOpt, {weight}")
