"""Leaves a product to vLLM's kernels at the numbers of tokens where they are faster than ours.

A product of the compiled graph is timed once it has its norm, activation and residual, since vLLM's side has to make up
for those. Any other is timed at its first call, for which vLLM's start brings the most tokens that it will ever get.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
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
    signature: str = ""  # of the weights, kept because every product is compared with every layer
    ranges: race.Ranges | None = None  # for calls outside the compiled graph, from the first one on


_WEIGHTS = ("weight", "packed", "n", "k", "kind", "gate_up", "gate_up_packing", "down", "down_packing")

_library = torch.library.Library("hotgemm_vllm", "FRAGMENT")
_offers: weakref.WeakKeyDictionary[nn.Module, Offer] = weakref.WeakKeyDictionary()


def _define_either(ours: Any) -> Any:
    """Our operator, with the key of its choice ahead of its arguments."""
    name = ours._opname

    def either(key: str, x: Tensor, *rest: Any) -> Tensor:
        if (ranges := choices.known.get(key)) is None:  # the graph is from the cache, or its layer is replicated
            problem = _problem(ours, bind(ours, (x, *rest), {}), _tokens(x))
            ranges = [] if problem is None else choices.settle(key, problem)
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


def offer(layer: nn.Module, offered: Offer) -> None:
    offered.signature = _signature(offered.weights_of(layer))
    _offers.setdefault(layer, offered)  # new weights keep the choice for the old ones


def bind(operator: Any, positional: Sequence[Any], named: Mapping[str, Any]) -> Arguments:
    """All of a call's arguments by name, in the order of the operator's schema."""
    defaults = _defaults(operator)
    given = {**dict(zip(defaults, positional, strict=False)), **named}
    return {name: given.get(name, default) for name, default in defaults.items()}


def key_for_graph(operator: Any, arguments: Arguments, most_tokens: int) -> str | None:
    """The first argument of `EITHER[operator]`, or None if all tokens are ours. `arguments` has fake tensors."""
    if (problem := _problem(operator, arguments, most_tokens)) is None:
        return None
    key = _key(problem)
    # Another rank may have its graph from the cache, so a replicated layer's choice is made only when it runs.
    return key if problem.is_replicated or choices.settle(key, problem) else None


def their_result(layer: nn.Module, **given: Any) -> Tensor | None:
    """For a call outside the compiled graph, from the operator's arguments but the weights. None if it is ours."""
    if torch.compiler.is_compiling() or (offered := _offers.get(layer)) is None:
        return None
    x, operator = given["x"], offered.operator
    if offered.ranges is None:
        arguments = bind(operator, (), given | offered.weights_of(layer))
        is_starting = get_current_vllm_config_or_none() is not None  # a request must not wait for timings
        problem = _problem(operator, arguments, _tokens(x)) if is_starting else None
        offered.ranges = [] if problem is None else choices.settle(_key(problem), problem)
    if not _covers(offered.ranges, x):
        return None
    kernel = getattr(their_kernels, operator._opname)
    result: Tensor = kernel(*bind(operator, (), given | offered.weights_of(layer)).values())
    return result


def _problem(operator: Any, arguments: Arguments, most_tokens: int) -> race.Problem | None:
    """This call on all layers with weights like its own. None if vLLM cannot take it."""
    if not their_kernels.can_compute(arguments):
        return None
    signature = _signature({name: value for name, value in arguments.items() if name in _WEIGHTS})
    offers = {layer: offered for layer, offered in _offers.items() if offered.signature == signature}
    if not offers:
        return None
    config = get_current_vllm_config_or_none()
    return race.Problem(
        operator,
        arguments,
        most_tokens,
        layers=[offered.weights_of(layer) for layer, offered in offers.items()],
        remote_experts=max(each.remote_experts for each in offers.values()),
        is_replicated=any(each.is_replicated for each in offers.values()),
        has_cuda_graphs=config is None or config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE,
    )


def _key(problem: race.Problem) -> str:
    signature = _signature(problem.arguments)
    return choices.digest(signature, problem.most_tokens, problem.remote_experts, problem.has_cuda_graphs)


def _signature(arguments: Arguments) -> str:
    """What a call's speed depends on, but for the number of its tokens."""

    def one(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return tuple(value) if isinstance(value, list) else value
        return value.dtype, *(value.shape[-1:] if name in race.PER_TOKEN else value.shape)

    return str({name: one(name, value) for name, value in arguments.items()})


@functools.cache
def _defaults(operator: Any) -> Arguments:
    return {each.name: each.default_value for each in operator._schema.arguments}


def _tokens(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


def _covers(ranges: race.Ranges, x: Tensor) -> bool:
    return bool(ranges) and any(first <= _tokens(x) <= last for first, last in ranges)
