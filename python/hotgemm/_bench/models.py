"""The products of a transformer's layers, guessed from the keys of a Hugging Face config.json.

This serves where transformers is missing, or does not know the model.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from . import spelling

LLAMA_3_1_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}

Shapes = dict[str, tuple[int, int]]

_SYNONYMS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
}
_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_act", "hidden_activation", "activation_function", "activation")


class Experts(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    gated: bool = True


class Products(NamedTuple):
    """The projections of one input are fused, as inference engines fuse them."""

    linear: list[tuple[str, tuple[int, int]]]  # a name, and N and K
    experts: list[Experts]
    notes: list[str]


def products(config: Mapping[str, Any]) -> Products:
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    hidden = _size(config, "hidden_size")
    shapes = (_latent_attention if config.get("kv_lora_rank") else _attention)(config, hidden)
    experts = _experts(config, hidden)
    if not experts or config.get("first_k_dense_replace") or config.get("mlp_only_layers"):
        shapes |= _feed_forward(config, hidden)
    return Products(list(shapes.items()), experts, [])


def top_k(config: Mapping[str, Any]) -> int | None:
    for key in _TOP_K_KEYS:
        if value := config.get(key):
            return spelling.stored_size(value[0] if isinstance(value, list) else value, key)
    return None


def _experts(config: Mapping[str, Any], hidden: int) -> list[Experts]:
    chosen = top_k(config)
    if not chosen or not any(config.get(key) for key in ("num_experts", *_SYNONYMS["num_experts"])):
        return []
    inner = _size(config, "moe_intermediate_size" if config.get("moe_intermediate_size") else "intermediate_size")
    return [Experts(_size(config, "num_experts"), chosen, hidden, inner, _is_gated(config))]


def _attention(config: Mapping[str, Any], hidden: int) -> Shapes:
    heads = _size(config, "num_attention_heads")
    multi_query = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if multi_query else _size(config, "num_key_value_heads", default=heads)
    head_dim = _size(config, "head_dim", default=hidden // heads)
    return {"qkv": ((heads + 2 * kv_heads) * head_dim, hidden), "o": (hidden, heads * head_dim)}


def _latent_attention(config: Mapping[str, Any], hidden: int) -> Shapes:
    """DeepSeek's attention, which passes keys and values, and in the larger models queries, through a low rank."""
    keys = ("num_attention_heads", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
    heads, kv_rank, rotary, plain, value = (_size(config, key) for key in keys)
    queries = heads * (plain + rotary)
    if config.get("q_lora_rank"):
        q_rank = _size(config, "q_lora_rank")
        first = {"qkv_a": (q_rank + kv_rank + rotary, hidden), "q_b": (queries, q_rank)}
    else:
        first = {"q": (queries, hidden), "kv_a": (kv_rank + rotary, hidden)}
    return first | {"kv_b": (heads * (plain + value), kv_rank), "o": (hidden, heads * value)}


def _feed_forward(config: Mapping[str, Any], hidden: int) -> Shapes:
    inner = _size(config, "intermediate_size", default=4 * hidden if "n_embd" in config else 0)
    if not _is_gated(config):
        return {"up": (inner, hidden), "down": (hidden, inner)}
    return {"gate_up": (2 * inner, hidden), "down": (hidden, inner)}


def _is_gated(config: Mapping[str, Any]) -> bool:
    """No key says so. Models with RMSNorm or SiLU have a gate; GPT-2's kind, with LayerNorm and GELU, has none."""
    activation = str(next((config[key] for key in _ACTIVATION_KEYS if config.get(key)), "silu")).strip().lower()
    if activation == "relu2":
        return config.get("model_type") == "bitnet"
    return "rms_norm_eps" in config or activation in ("silu", "swish") or activation.endswith("glu")


def _size(config: Mapping[str, Any], key: str, default: int = 0) -> int:
    for name in (key, *_SYNONYMS.get(key, ())):
        if config.get(name) is not None:
            return spelling.stored_size(config[name], name)
    if not default:
        raise ValueError(f'expected a transformer\'s config.json, but it has no "{key}"')
    return default
