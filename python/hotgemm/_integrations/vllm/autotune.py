"""Leaves a product to vLLM's kernels at the numbers of tokens where they are faster than ours.

A product of the compiled graph is timed once it has its norm, activation and residual, since vLLM's side has to make up
for those. Any other is timed at its first call, for which vLLM's start brings the most tokens that it will ever get.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode, get_current_vllm_config_or_none

from ..._ops.binding import OPERATORS
from . import choices, race, their_kernels
from .race import Arguments


@dataclass
class Offer:
    """A layer whose calls may go to vLLM."""

    operator: Any
    weights_of: Callable[[Any], Arguments]  # from the layer, as the operator takes them
    is_replicated: bool = False  # on all tensor-parallel ranks, whose results must then agree to the bit
    remote_experts: int = 0
    signature: str = ""  # of the weights
    uncompiled: choices.Ranges | None = None


_WEIGHTS = ("weight", "packed", "n", "k", "kind", "gate_up", "gate_up_packing", "down", "down_packing")

_library = torch.library.Library("hotgemm_vllm", "FRAGMENT")
_offers: weakref.WeakKeyDictionary[nn.Module, Offer] = weakref.WeakKeyDictionary()


def _define_either(ours: Any) -> Any:
    """Our operator, with the key of its choice ahead of its arguments."""
    name = ours._opname

    def either(key: str, x: Tensor, *rest: Any) -> Tensor:
        if (ranges := choices.known.get(key)) is None:  # the graph is from the cache, or its layer is replicated
            given = dict(zip(_defaults(ours), (x, *rest), strict=False))
            ranges = _choose(ours, _arguments(ours, given), _tokens(x), key)
        result: Tensor = (getattr(their_kernels, name) if _covers(ranges, x) else ours)(x, *rest)
        return result

    _library.define(f"{name}(str key, {str(ours._schema).partition('(')[2]}")
    _library.impl(name, either, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hotgemm_vllm::{name}", lambda _, *arguments: ours(*arguments), lib=_library)
    return getattr(torch.ops.hotgemm_vllm, name).default


EITHER: dict[Any, Any] = {
    ours: _define_either(ours)
    for ours in (OPERATORS.linear.default, OPERATORS.quantized_linear.default, OPERATORS.experts.default)
}


def offer(layer: nn.Module, terms: Offer) -> None:
    terms.signature = _signature(terms.weights_of(layer))
    _offers.setdefault(layer, terms)  # new weights keep the choice for the old ones


def key_for_graph(operator: Any, arguments: Arguments, most_tokens: int) -> str | None:
    """The first argument of `EITHER[operator]`, or None if all tokens are ours. `arguments` has fake tensors."""
    if not (offers := _offers_for(arguments)):
        return None
    key = _key(arguments, most_tokens, offers)
    # Another rank may have its graph from the cache, so a replicated layer can only be settled when it runs.
    is_replicated = any(each.is_replicated for each in offers.values())
    return key if is_replicated or _choose(operator, arguments, most_tokens, key) else None


def their_result(layer: nn.Module, **given: Any) -> Tensor | None:
    """For a call outside the compiled graph, from the operator's arguments but the weights. None if it is ours."""
    if torch.compiler.is_compiling() or (terms := _offers.get(layer)) is None:
        return None
    if terms.uncompiled is None:
        arguments = _arguments(terms.operator, given | terms.weights_of(layer))
        is_starting = get_current_vllm_config_or_none() is not None  # a request must not wait for timings
        terms.uncompiled = _choose(terms.operator, arguments, _tokens(given["x"])) if is_starting else []
    if not _covers(terms.uncompiled, given["x"]):
        return None
    kernel = getattr(their_kernels, terms.operator._opname)
    result: Tensor = kernel(*_arguments(terms.operator, given | terms.weights_of(layer)).values())
    return result


def _choose(operator: Any, arguments: Arguments, most_tokens: int, key: str | None = None) -> choices.Ranges:
    if not (offers := _offers_for(arguments)):
        return []
    layers = [terms.weights_of(layer) for layer, terms in offers.items()]
    entry = race.Entry(operator, arguments, layers, _remote_experts(offers), _has_cuda_graphs())
    return choices.settle(
        key or _key(arguments, most_tokens, offers),
        race.name_in_the_log(arguments),
        lambda: race.their_ranges(entry, most_tokens),
        is_replicated=any(each.is_replicated for each in offers.values()),
    )


def _offers_for(arguments: Arguments) -> dict[nn.Module, Offer]:
    """The layers with weights like this call's."""
    if not their_kernels.can_compute(arguments):
        return {}
    signature = _signature({name: value for name, value in arguments.items() if name in _WEIGHTS})
    return {layer: terms for layer, terms in _offers.items() if terms.signature == signature}


def _key(arguments: Arguments, most_tokens: int, offers: dict[nn.Module, Offer]) -> str:
    return choices.key(_signature(arguments), most_tokens, _remote_experts(offers), _has_cuda_graphs())


def _signature(arguments: Arguments) -> str:
    """What a call's speed depends on, but for the number of its tokens."""

    def one(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return tuple(value) if isinstance(value, list) else value
        return value.dtype, *(value.shape[-1:] if name in race.PER_TOKEN else value.shape)

    return str({name: one(name, value) for name, value in arguments.items()})


def _remote_experts(offers: dict[nn.Module, Offer]) -> int:
    return max(each.remote_experts for each in offers.values())


def _has_cuda_graphs() -> bool:
    config = get_current_vllm_config_or_none()
    return config is None or config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE


def _arguments(operator: Any, given: Arguments) -> Arguments:
    return {name: given.get(name, default) for name, default in _defaults(operator).items()}


@functools.cache
def _defaults(operator: Any) -> Arguments:
    return {each.name: each.default_value for each in operator._schema.arguments}


def _tokens(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


def _covers(ranges: choices.Ranges, x: Tensor) -> bool:
    return bool(ranges) and any(first <= _tokens(x) <= last for first, last in ranges)
