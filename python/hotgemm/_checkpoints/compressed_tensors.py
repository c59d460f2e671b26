"""compressed-tensors: integer weights of 4 or 8 bits, fp8 and FP4. Each group of layers has its own scheme."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._quantized.fields import as_bytes, ceil_div, join_fields, split_fields
from .._quantized.formats import BLOCK
from .._quantized.plain import Plain
from . import activations, affine, eight_bit, fp4
from .layer import FLOATS, Decoded, StoredLayer
from .patterns import Patterns
from .settings import Settings

METHOD = "compressed-tensors"

_PACKED, _NVFP4, _MXFP4 = "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"
_FORMATS = (_PACKED, _NVFP4, _MXFP4, "float-quantized", "int-quantized", "naive-quantized")


class Reader:
    def __init__(self, settings: Settings) -> None:
        if settings.values.get("sparsity_config"):
            settings.section("sparsity_config").choice("format", "dense")
        settings.choice("moe_sparsity_config", None)
        self._settings = settings
        settings.choice("format", *_FORMATS, "mixed-precision", "dense")  # the last if only the KV cache is quantized
        self._groups = settings.section("config_groups")
        self._has_kv_cache = settings.has("kv_cache_scheme")
        groups = [self._groups.section(name) for name in self._groups.values]
        targets = [(target.strip(), group) for group in groups for target in group.names("targets")]
        targets = [(target, group) for target, group in targets if group.has("weights")]  # a KV cache's has none
        targets.sort(key=lambda pair: pair[0])  # how compressed-tensors settles a tie
        self._by_name = dict(reversed(targets))
        self._by_pattern = [(target[3:], group) for target, group in targets if target.startswith("re:")]
        self._patterns = Patterns(settings, "config_groups", (pattern for pattern, _ in self._by_pattern))

    def decode(self, layer: StoredLayer) -> Decoded:
        group = self._group_of(layer)
        is_cached = self._has_kv_cache and layer.name.endswith(("k_proj", "v_proj"))
        if group.has("output_activations") and not is_cached:
            group.refuse("output_activations", "null")
        stored_as = (group if group.has("format") else self._settings).choice("format", *_FORMATS)
        weights = group.section("weights")
        weights.choice(weights.first("sub_block_structure", "scale_block_structure"), None)
        weights.choice("dynamic", False, default=False)
        if stored_as in (_NVFP4, _MXFP4):
            plain = _fp4(layer, weights, stored_as)
        elif _is_eight_bit_product(group, stored_as):
            return Decoded(_eight_bit(layer, group, is_packed=stored_as == _PACKED))
        else:
            plain = _affine(layer, weights, is_packed=stored_as == _PACKED)
        activations.drop_scales(layer, activations.KEPT_IN_16_BITS)
        if group.has("input_activations"):
            layer.note(activations.KEPT_IN_16_BITS)
        return Decoded(plain)

    def _group_of(self, layer: StoredLayer) -> Settings:
        """The group whose target fits best: by the layer's name, then by a regular expression, then by its class."""
        fitting = [self._by_name[name] for name in layer.names if name in self._by_name]
        fitting += [self._by_pattern[index][1] for index in map(self._patterns.first, layer.names) if index is not None]
        fitting += [self._by_name["Linear"]] if "Linear" in self._by_name else []
        if not fitting:
            raise ValueError(f"hotgemm: {layer.name} is quantized, but is in none of {self._groups.prefix}*.targets")
        return fitting[0]


def is_from_llm_compressor(settings: Settings) -> bool:
    """AutoRound writes this format too, and says so."""
    return settings.says("quant_method", METHOD) and not settings.says("provider", "auto-round")


def _is_eight_bit_product(group: Settings, stored_as: str) -> bool:
    """Whether the scheme has one of the formats that quantize x. Every other integer scheme keeps x in 16 bits."""
    weights = group.section("weights")
    if weights.choice("type", "int", *([] if stored_as == _PACKED else ["float"]), default="int") == "float":
        return True
    return (
        weights.choice("num_bits", 4, 8, default=8) == 8
        and group.has("input_activations")
        and weights.flag("symmetric", default=True)
        and _strategy(weights, "group", "channel", "tensor") != "group"
    )


def _fp4(layer: StoredLayer, weights: Settings, stored_as: str) -> Plain:
    weights.choice("type", "float", default="float")
    weights.choice("symmetric", True, default=True)
    _drop_zero_points(layer)
    layer.parts.discard("weight_shape")  # the codes have no padding, so it says nothing more
    codes = fp4.take_codes(layer, "weight_packed")
    if stored_as == _MXFP4:
        return fp4.mxfp4(layer, codes, "weight_scale")
    return fp4.nvfp4(layer, codes, "weight_global_scale", divides=True)


def _affine(layer: StoredLayer, weights: Settings, *, is_packed: bool) -> Plain:
    bits = weights.choice("num_bits", 4, 8, default=8)
    if is_packed:
        codes, k = _take_packed(layer, bits)
    else:
        fields = _take_unpacked(layer, "weight", bits, [None, None])
        codes, k = join_fields(fields, bits), fields.shape[1]
    n = len(codes)
    strategy = _strategy(weights, "group", "channel", "tensor")
    size = affine.group_size(weights, k) if strategy == "group" else k
    groups = ceil_div(k, size)
    scales = layer.take_scales("weight_scale", [n, groups]) if groups > 1 else layer.take_row_scales("weight_scale", n)
    zero_points = None
    if weights.flag("symmetric", default=True):
        _drop_zero_points(layer)
    elif layer.holds_bytes("weight_zero_point"):
        shape = [1] if strategy == "tensor" else [n, groups]
        zero_points = _take_unpacked(layer, "weight_zero_point", bits, shape).expand(n, groups)
    else:
        words = layer.take("weight_zero_point", [torch.int32], [ceil_div(n * bits, 32), groups])
        zero_points = split_fields(words.T, bits).T[:n]

    order = None
    actorder = weights.choice("actorder", None, False, "weight", "static", True, "group", "dynamic")
    if "weight_g_idx" in layer.parts or (actorder in (True, "group", "dynamic") and groups > 1):
        indices = layer.take("weight_g_idx", [torch.int32, torch.int64], [k])
        if not (indices == -1).any():  # what it holds until calibration sets it
            order = affine.order_of(layer, "weight_g_idx", indices, size)
    return affine.plain(codes, bits, k, size, scales, zero_points, order)


def _eight_bit(layer: StoredLayer, group: Settings, *, is_packed: bool) -> Plain:
    weights = group.section("weights")
    weights.choice("num_bits", 8, default=8)
    weights.choice("symmetric", True, default=True)
    kind = weights.choice("type", "int", "float", default="int")
    strategy = _strategy(weights, "tensor", "channel", *(["block"] if kind == "float" else []))
    _drop_zero_points(layer)
    _note_activations(layer, group, kind, "group" if strategy == "block" else "token")
    if is_packed:
        offset_codes, k = _take_packed(layer, 8)
        codes = offset_codes[:, :k] ^ 0x80
    else:
        codes = eight_bit.take_codes(layer, torch.int8 if kind == "int" else torch.float8_e4m3fn)
    if strategy != "block":
        return eight_bit.with_row_scales(layer, "int8" if kind == "int" else "fp8", codes, "weight_scale")
    weights.choice("block_structure", [BLOCK, BLOCK], f"{BLOCK}x{BLOCK}")
    return eight_bit.with_block_scales(layer, codes, "weight_scale")


def _strategy(weights: Settings, *choices: str) -> str:
    size = weights.number("group_size", default=0)
    implied = "group" if size > 0 else "channel" if size == -1 else "tensor"
    return str(weights.choice("strategy", *choices, default=implied))


def _take_packed(layer: StoredLayer, bits: int) -> tuple[Tensor, int]:
    """Rows of bytes, which may end in padding, and K."""
    sizes = layer.take("weight_shape", [torch.int64, torch.int32], [None]).tolist()
    if len(sizes) not in (2, 3) or min(sizes) < 1:  # a stack's has E first
        layer.refuse("weight_shape", f"must hold N and K, but holds {sizes[:4]}")
    n, k = sizes[-2:]
    return as_bytes(layer.take("weight_packed", [torch.int32], [n, ceil_div(k * bits, 32)])), k


def _take_unpacked(layer: StoredLayer, part: str, bits: int, shape: Sequence[int | None]) -> Tensor:
    """Signed values, one in a byte, as the unsigned fields that packing would make of them."""
    fields = layer.take(part, [torch.int8], shape).view(torch.uint8) + affine.middle(bits)
    if bits < 8 and (fields >> bits).any():
        layer.refuse(part, f"holds a value that needs more than {bits} bits")
    return fields


def _drop_zero_points(layer: StoredLayer) -> None:
    """Older versions saved the zeros of a symmetric scheme."""
    dtypes = [torch.int8, torch.float8_e4m3fn, *FLOATS]
    if "weight_zero_point" in layer.parts and layer.take("weight_zero_point", dtypes).float().any():
        layer.refuse("weight_zero_point", "must be all zeros, since the scheme is symmetric")


def _note_activations(layer: StoredLayer, group: Settings, kind: str, our_strategy: str) -> None:
    activations.drop_scales(layer, activations.STATIC_SCALES)
    if not group.has("input_activations"):
        layer.note(activations.WEIGHTS_ALONE)
        return
    theirs = group.section("input_activations")
    theirs.choice("num_bits", 8, default=8)
    theirs.choice("type", kind, default="int")
    is_symmetric = theirs.flag("symmetric", default=True)
    if not theirs.flag("dynamic"):
        layer.note(activations.STATIC_SCALES)
    elif _strategy(theirs, "token", "tensor", "group") != our_strategy or not is_symmetric:
        layer.note(f"hotgemm uses symmetric per-token scales, and not those of {theirs.prefix[:-1]}.")
