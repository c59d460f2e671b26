"""Other low-bit kernels. Each function readies one copy of a weight in its library's own layout."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import hotgemm

from .._quantized.fields import split_fields
from .._quantized.formats import E4M3, FORMATS, INT2, INT8, UINT4, Encoding

_FEWEST_INT8_TOKENS = 32  # torch._int_mm refuses 16 or fewer
_HUMMING_SCALES = {torch.float8_e8m0fnu: "float8e8m0", torch.float8_e4m3fn: "float8e4m3"}


class Product(NamedTuple):
    run: Callable[[], Tensor]  # what is timed
    finish: Callable[[Tensor], Tensor] = lambda result: result  # what the check needs after that


Rival = Callable[[Tensor, hotgemm.QuantizedWeight], Product]


def available(format_name: str) -> dict[str, Rival]:
    """PyTorch's operator for this format if it has one, and the libraries that are installed."""
    traits = FORMATS[format_name]
    operators: dict[tuple[Encoding, Encoding | None], dict[str, Rival]] = {  # by the encodings of the weight and x
        (UINT4, None): {"torch int4": _pytorch_int4},
        (INT2, INT8): {"torch int8": _pytorch_int8},
        (INT8, INT8): {"torch int8": _pytorch_int8},
        (E4M3, E4M3): {"torch fp8": _pytorch_fp8},
    }
    own = operators.get((traits.encoding, traits.x.encoding if traits.x else None), {})
    libraries = {"humming": _humming} | ({"gemlite": _gemlite} if own else {})  # gemlite has PyTorch's formats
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
    plain, block = weight.state_dict(), FORMATS[weight.format].scales.columns
    padded = F.pad(x, (0, 0, 0, -len(x) % 4)) if block else x  # as cuBLAS wants for scales in blocks
    tokens = hotgemm.quantize(padded.reshape(-1, block) if block else padded, "fp8").state_dict()
    a = tokens["codes"].view(torch.float8_e4m3fn).view(padded.shape)
    b = plain["codes"].view(torch.float8_e4m3fn).clone().T
    scales = tokens["scales"].view(len(padded), -1).T.contiguous().T, plain["scales"].T
    return Product(lambda: torch._scaled_mm(a, b, *scales, out_dtype=torch.bfloat16), lambda result: result[: len(x)])


def _humming(x: Tensor, weight: hotgemm.QuantizedWeight) -> Product:
    def config(encoding: Encoding, **options: int | None) -> dict[str, object]:
        dtype = f"int{encoding.bits}" if encoding.is_integer else f"float{encoding.bits}{encoding.name}"
        return {"dtype": dtype} | {key: value for key, value in options.items() if value}

    traits = FORMATS[weight.format]
    weight_config = config(
        traits.encoding,
        group_size=traits.scales.columns or weight.group_size,
        group_size_n=traits.scales.rows if traits.scales.rows > 1 else None,
        has_zero_point=traits.scales.largest_zero_point is not None,
    )
    if traits.scales.dtype in _HUMMING_SCALES:
        weight_config["scale_dtype"] = _HUMMING_SCALES[traits.scales.dtype]
    if traits.scales.has_row_scales:
        weight_config["scale_2_type"] = "tensor"
    input_config = config(traits.x.encoding, group_size=traits.x.columns) if traits.x else {}
    make = importlib.import_module("humming.layer").HummingLayer
    layer = make(*weight.shape, weight_config, input_config, torch_dtype=x.dtype).to(x.device)
    layer.load_from_unquantized(weight.dequantize())
    layer.transform()
    return Product(lambda: layer(x))


def _gemlite(x: Tensor, weight: hotgemm.QuantizedWeight) -> Product:
    helpers, plain = importlib.import_module("gemlite.helper"), weight.state_dict()
    where = {"device": x.device, "dtype": x.dtype}
    traits = FORMATS[weight.format]
    if traits.encoding is UINT4:
        codes = split_fields(plain["codes"], 4)
        layer = helpers.A16W4_HQQ_INT(**where).from_weights(codes, plain["scales"], plain["zero_points"].float())
    elif traits.encoding is INT2:  # it has one scale for the whole matrix
        layer = helpers.A8W158_INT_dynamic(**where).from_weights(weight.dequantize().sign(), plain["scales"].mean())
    else:
        make = helpers.A8W8_int8_dynamic if traits.encoding is INT8 else helpers.A8W8_fp8_dynamic
        layer = make(**where, block_quant=traits.scales.rows > 1).from_weights(weight.dequantize())
    return Product(lambda: layer(x))
