"""Finds the numbers of tokens at which vLLM's kernels are faster than a product of ours, and leaves those to them.

The graph pass asks once a product has its norm, activation and residual, since vLLM's side has to make up for those.
The answer becomes an argument in the graph, so vLLM's compile cache keeps it, and a later start times nothing.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from ... import _options
from ..._bench import timing
from ..._ops.binding import OPERATORS
from . import logger, their_kernels

Arguments = dict[str, Any]

_MARGIN = 1.03  # two timings of one kernel differ by less
_TOLERANCE = 0.1  # each side rounds x to 8 bits in its own way
_MOST_COPIES = 12
_PER_TOKEN = ("x", "ids", "weights", "residual")

_library = torch.library.Library("hotgemm_vllm", "FRAGMENT")
_offered: weakref.WeakKeyDictionary[nn.Module, Callable[[Any], Arguments]] = weakref.WeakKeyDictionary()
_answers: dict[str, list[int]] = {}


def _define_either(name: str) -> Any:
    """Our operator, with `theirs` ahead of its arguments: the first and last of each range of tokens left to vLLM."""
    ours = getattr(OPERATORS, name).default

    def either(theirs: list[int], x: Tensor, *rest: Any) -> Tensor:
        tokens = x.numel() // x.shape[-1]
        is_theirs = any(first <= tokens <= last for first, last in zip(theirs[::2], theirs[1::2], strict=True))
        result: Tensor = (getattr(their_kernels, name) if is_theirs else ours)(x, *rest)
        return result

    _library.define(f"{name}(int[] theirs, {str(ours._schema).partition('(')[2]}")
    _library.impl(name, either, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hotgemm_vllm::{name}", lambda _, *arguments: ours(*arguments), lib=_library)
    return getattr(torch.ops.hotgemm_vllm, name).default


EITHER = {getattr(OPERATORS, name).default: _define_either(name) for name in ("linear", "quantized_linear", "experts")}


def offer(layer: nn.Module, weights_of: Callable[[Any], Arguments]) -> None:
    """Lets calls like this layer's go to vLLM. `weights_of(layer)` gives its weights as the operator takes them."""
    _offered[layer] = weights_of


def their_ranges(operator: Any, arguments: Arguments, most_tokens: int) -> list[int]:
    """`arguments` are a call's, with fake tensors."""
    # Other flags ask for what only our kernels do, such as batch invariance.
    if arguments["flags"] != _options.CONSTANT_WEIGHT or not their_kernels.can_compute(arguments):
        return []
    offers = (weights_of(layer) for layer, weights_of in _offered.items())
    layers = [each for each in offers if _signature(each) == _signature(arguments, each)]
    if not layers:
        return []
    key = f"{_signature(arguments)} {most_tokens}"
    if key not in _answers:
        with _disable_current_modes(), torch.no_grad():
            _answers[key] = _race(operator, arguments, layers[:_MOST_COPIES], most_tokens)
    return _answers[key]


def _signature(arguments: Arguments, only: Arguments | None = None) -> str:
    """What a call's speed depends on, but for the number of its tokens."""

    def one(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return tuple(value) if isinstance(value, list) else value
        return value.device, value.dtype, *(value.shape[-1:] if name in _PER_TOKEN else value.shape)

    return str({name: one(name, arguments.get(name)) for name in only or arguments})


def _race(operator: Any, arguments: Arguments, layers: list[Arguments], most_tokens: int) -> list[int]:
    """Times the powers of two. The numbers between two of them go to vLLM if it wins at both."""
    counts = sorted({most_tokens, *(2**power for power in range(most_tokens.bit_length()))})
    rival = getattr(their_kernels, operator._opname)
    product = _name_in_the_log(arguments)
    try:
        wins = {tokens: _is_faster(rival, operator, _sample(arguments, layers[0], tokens), layers) for tokens in counts}
    except Exception as error:  # a build of vLLM may lack a kernel, or refuse a size
        logger.info("hotgemm keeps %s, since vLLM's kernel cannot run it: %s", product, error)
        return []
    runs = [list(run) for won, run in itertools.groupby(counts, wins.get) if won]
    if runs:
        spans = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)
        logger.info("hotgemm leaves %s to vLLM's faster kernel at %s tokens.", product, spans)
    return [end for run in runs for end in (run[0], run[-1])]


def _name_in_the_log(arguments: Arguments) -> str:
    inputs = arguments["x"].shape[-1]
    if "ids" in arguments:
        return f"experts with {inputs} inputs"
    return f"a linear layer of {arguments.get('n') or arguments['weight'].shape[0]} x {inputs}"


def _sample(arguments: Arguments, layer: Arguments, tokens: int) -> Arguments:
    """Real operands for so many tokens, which are spread evenly over any experts."""
    generator = torch.Generator(device := arguments["x"].device)

    def one(name: str, like: Tensor) -> Tensor:
        if name == "ids":
            experts = (layer["down_packing"] or layer["down"].shape)[0]
            scores = torch.rand(tokens, experts, generator=generator, device=device)
            return scores.topk(int(like.shape[-1])).indices.to(like.dtype)
        shape = (tokens, *like.shape[-1:]) if name in _PER_TOKEN else like.shape
        noise = torch.randn([*map(int, shape)], generator=generator, dtype=like.dtype, device=device)
        return noise.zero_() if name.endswith("bias") or name == "residual" else noise  # these would hide an error

    others = {name: like for name, like in arguments.items() if isinstance(like, Tensor) and name not in layer}
    return arguments | {name: one(name, like) for name, like in others.items()}


def _is_faster(theirs: Callable[..., Tensor], ours: Any, sample: Arguments, layers: list[Arguments]) -> bool:
    """The calls go through the layers as the model does, so their weights come from DRAM."""

    def call(function: Callable[..., Tensor], index: int) -> Tensor:
        return function(*(sample | layers[index]).values())

    calls = {"theirs": functools.partial(call, theirs), "ours": functools.partial(call, ours)}
    for _ in range(2):  # other work on the GPU can spoil one timing
        times = timing.chain(calls, len(layers), rounds=3)
        torch.cuda.empty_cache()  # the graphs hold their memory until then
        if times["theirs"] * _MARGIN >= times["ours"]:
            return False
    expected = call(ours, 0)
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    return bool(norm(call(theirs, 0).sub_(expected)) <= _TOLERANCE * norm(expected))
