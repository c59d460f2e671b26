"""compressed-tensors: W4A16, and fp8 or int8 weights. Each group of layers has its own scheme."""

from __future__ import annotations

import torch
from torch import Tensor

from .._quantized.fields import as_bytes, ceil_div, split_fields
from .._quantized.formats import BLOCK
from .._quantized.plain import Plain
from . import eight_bit, four_bit
from .layer import FLOATS, Decoded, StoredLayer
from .patterns import Patterns
from .settings import Settings

_PACKED = "pack-quantized"
_FORMATS = (_PACKED, "float-quantized", "int-quantized", "naive-quantized")


class Reader:
    def __init__(self, settings: Settings) -> None:
        if settings.values.get("sparsity_config"):
            settings.section("sparsity_config").choice("format", "dense")
        settings.choice("moe_sparsity_config", None)
        self._format = settings.choice("format", *_FORMATS, "mixed-precision")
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
        stored_as = group.choice("format", *_FORMATS, default=self._format)
        weights = group.section("weights")
        weights.choice(weights.first("sub_block_structure", "scale_block_structure"), None)
        weights.choice("dynamic", False, default=False)
        if stored_as != _PACKED:
            weights.choice("num_bits", 8, default=8)
            return Decoded(_eight_bit(layer, group, is_packed=False))
        weights.choice("type", "int", default="int")
        if weights.choice("num_bits", 4, 8, default=8) == 8:
            return Decoded(_eight_bit(layer, group, is_packed=True))
        if group.has("input_activations"):
            group.refuse("input_activations", "null for 4-bit weights")
        return Decoded(_four_bit(layer, weights))

    def _group_of(self, layer: StoredLayer) -> Settings:
        """The group whose target fits best: by the layer's name, then by a regular expression, then by its class."""
        fitting = [self._by_name[name] for name in layer.names if name in self._by_name]
        fitting += [self._by_pattern[index][1] for index in map(self._patterns.first, layer.names) if index is not None]
        fitting += [self._by_name["Linear"]] if "Linear" in self._by_name else []
        if not fitting:
            raise ValueError(f"hotgemm: {layer.name} is quantized, but is in none of {self._groups.prefix}*.targets")
        return fitting[0]


def _four_bit(layer: StoredLayer, weights: Settings) -> Plain:
    codes, k = _take_packed(layer, 4)
    n = len(codes)
    strategy = _strategy(weights, "group", "channel", "tensor")
    size = four_bit.group_size(weights, k) if strategy == "group" else k
    groups = ceil_div(k, size)
    scales = layer.take_scales("weight_scale", [n, groups]) if groups > 1 else layer.take_row_scales("weight_scale", n)
    if weights.flag("symmetric", default=True):
        _drop_zero_points(layer)
        zero_points = torch.full_like(scales, four_bit.SYMMETRIC_ZERO_POINT, dtype=torch.uint8)
    else:
        zero_points = split_fields(layer.take("weight_zero_point", [torch.int32], [ceil_div(n, 8), groups]).T, 4).T[:n]

    order = None
    actorder = weights.choice("actorder", None, False, "weight", "static", True, "group", "dynamic")
    if "weight_g_idx" in layer.parts or (actorder in (True, "group", "dynamic") and groups > 1):
        indices = layer.take("weight_g_idx", [torch.int32, torch.int64], [k])
        if not (indices == -1).any():  # what it holds until calibration sets it
            order = four_bit.order_of(layer, "weight_g_idx", indices, size)
    return four_bit.plain(codes, scales, zero_points, k, size, order)


def _eight_bit(layer: StoredLayer, group: Settings, *, is_packed: bool) -> Plain:
    weights = group.section("weights")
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
    n, k = layer.take("weight_shape", [torch.int64, torch.int32], [2]).tolist()
    if min(n, k) < 1:
        layer.refuse("weight_shape", f"must hold N and K, but holds {[n, k]}")
    return as_bytes(layer.take("weight_packed", [torch.int32], [n, ceil_div(k * bits, 32)])), k


def _drop_zero_points(layer: StoredLayer) -> None:
    """Older versions saved the zeros of a symmetric scheme."""
    dtypes = [torch.int8, torch.float8_e4m3fn, *FLOATS]
    if "weight_zero_point" in layer.parts and layer.take("weight_zero_point", dtypes).float().any():
        layer.refuse("weight_zero_point", "must be all zeros, since the scheme is symmetric")


def _note_activations(layer: StoredLayer, group: Settings, kind: str, our_strategy: str) -> None:
    eight_bit.drop_activation_scales(layer)
    if not group.has("input_activations"):
        layer.note(eight_bit.WEIGHTS_ALONE)
        return
    activations = group.section("input_activations")
    activations.choice("num_bits", 8, default=8)
    activations.choice("type", kind, default="int")
    is_symmetric = activations.flag("symmetric", default=True)
    if not activations.flag("dynamic"):
        layer.note(eight_bit.STATIC_SCALES)
    elif _strategy(activations, "token", "tensor", "group") != our_strategy or not is_symmetric:
        layer.note(f"hotgemm uses symmetric per-token scales, and not those of {activations.prefix[:-1]}.")
