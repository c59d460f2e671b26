"""Other low-bit kernels. Each function readies one copy of a weight in its library's own layout."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import hotgemm

from .._quantized.plain import BLOCK, split_fields

_FEWEST_INT8_TOKENS = 32  # torch._int_mm refuses 16 or fewer


class Product(NamedTuple):
    run: Callable[[], Tensor]  # what is timed
    finish: Callable[[Tensor], Tensor] = lambda result: result  # what the check needs after that


Rival = Callable[[Tensor, hotgemm.QuantizedWeight], Product]


def available(format_name: str) -> dict[str, Rival]:
    """PyTorch's operator for this format, and the libraries that are installed."""
    if format_name == "int4":
        own: dict[str, Rival] = {"torch int4": _pytorch_int4}
    else:
        own = {"torch fp8": _pytorch_fp8} if format_name.startswith("fp8") else {"torch int8": _pytorch_int8}
    libraries = {"humming": _humming, "gemlite": _gemlite}
    return own | {name: rival for name, rival in libraries.items() if importlib.util.find_spec(name)}


def _pytorch_int4(x: Tensor, weight: hotgemm.QuantizedWeight) -> Product:
    """It takes bf16 alone, a byte's first code in the high half, and computes (code - 8) * scale + offset."""
    plain, x = weight.state_dict(), x.bfloat16()
    packed = torch._convert_weight_to_int4pack(plain["codes"] << 4 | plain["codes"] >> 4, 8)
    offsets = (8 - plain["zero_points"].float()) * plain["scales"]
    groups = torch.stack([plain["scales"].T, offsets.T], dim=2).bfloat16().contiguous()
    return Product(lambda: torch._weight_int4pack_mm(x, packed, weight.group_size or 0, groups))


def _pytorch_int8(x: Tensor, weight: hotgemm.QuantizedWeight) -> Product:
    """The integer sums alone. A ternary weight takes a byte too."""
    tokens = hotgemm.quantize(F.pad(x, (0, 0, 0, max(_FEWEST_INT8_TOKENS - len(x), 0))), "int8").state_dict()
    rows = hotgemm.quantize(weight.dequantize(), "int8").state_dict()
    a, b = tokens["codes"].view(torch.int8), rows["codes"].view(torch.int8).T
    return Product(lambda: torch._int_mm(a, b), lambda sums: (sums * tokens["scales"] * rows["scales"].T)[: len(x)])


def _pytorch_fp8(x: Tensor, weight: hotgemm.QuantizedWeight) -> Product:
    """The product alone, with x quantized beforehand."""
    plain, in_blocks = weight.state_dict(), weight.format == "fp8_block"
    padded = F.pad(x, (0, 0, 0, -len(x) % 4)) if in_blocks else x  # as cuBLAS wants for scales in blocks
    tokens = hotgemm.quantize(padded.reshape(-1, BLOCK) if in_blocks else padded, "fp8").state_dict()
    a = tokens["codes"].view(torch.float8_e4m3fn).view(padded.shape)
    b = plain["codes"].view(torch.float8_e4m3fn).clone().T
    scales = tokens["scales"].view(len(padded), -1).T.contiguous().T, plain["scales"].T
    return Product(lambda: torch._scaled_mm(a, b, *scales, out_dtype=torch.bfloat16), lambda result: result[: len(x)])


def _humming(x: Tensor, weight: hotgemm.QuantizedWeight) -> Product:
    weight_config, input_config = {
        "int4": ({"dtype": "int4", "group_size": weight.group_size, "has_zero_point": True}, {}),
        "ternary": ({"dtype": "int2"}, {"dtype": "int8"}),
        "int8": ({"dtype": "int8"}, {"dtype": "int8"}),
        "fp8": ({"dtype": "float8e4m3"}, {"dtype": "float8e4m3"}),
        "fp8_block": (
            {"dtype": "float8e4m3", "group_size": BLOCK, "group_size_n": BLOCK},
            {"dtype": "float8e4m3", "group_size": BLOCK},
        ),
    }[weight.format]
    make = importlib.import_module("humming.layer").HummingLayer
    layer = make(*weight.shape, weight_config, input_config, torch_dtype=x.dtype).to(x.device)
    layer.load_from_unquantized(weight.dequantize())
    layer.transform()
    return Product(lambda: layer(x))


def _gemlite(x: Tensor, weight: hotgemm.QuantizedWeight) -> Product:
    helpers, plain = importlib.import_module("gemlite.helper"), weight.state_dict()
    where = {"device": x.device, "dtype": x.dtype}
    if weight.format == "int4":
        codes = split_fields(plain["codes"], 4)
        layer = helpers.A16W4_HQQ_INT(**where).from_weights(codes, plain["scales"], plain["zero_points"].float())
    elif weight.format == "ternary":  # it has one scale for the whole matrix
        layer = helpers.A8W158_INT_dynamic(**where).from_weights(weight.dequantize().sign(), plain["scales"].mean())
    else:
        make = helpers.A8W8_int8_dynamic if weight.format == "int8" else helpers.A8W8_fp8_dynamic
        layer = make(**where, block_quant=weight.format == "fp8_block").from_weights(weight.dequantize())
    return Product(lambda: layer(x))
