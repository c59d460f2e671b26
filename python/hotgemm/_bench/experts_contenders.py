"""Who computes a layer of experts, on which operands, and whether the answers agree."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import hotgemm

from .. import _activations
from .._linear import Weight
from .._quantized.formats import FORMATS
from . import contenders, timing
from .experts_case import ExpertsCase

Layer = Callable[[Tensor], Tensor]  # from a routing's ids to the result

# Relative errors of a whole result. Both products round a quantized x, and a misread weight would give 1 or more.
_ERROR, _ERROR_WITH_QUANTIZED_X = 0.02, 0.12


class Operands(NamedTuple):
    x: Tensor
    gate_up: Weight
    down: Weight
    weights: Tensor


class Opponent(NamedTuple):
    prepare: Callable[[ExpertsCase, Operands], Layer]  # gets x in bf16
    is_checked: bool = True  # if not, it makes up weights of the same sizes


@contextlib.contextmanager
def experts(case: ExpertsCase, device: str) -> Iterator[contenders.Field]:
    """A call's index picks a routing and a copy of the weights, such that it finds none of its experts in L2."""
    routings = list(case.routings().to(device))
    x, gate_up, down, weights = case.operands(device)
    copies = [
        Operands(x, _copy(gate_up, case), _copy(down, case), weights)
        for _ in range(timing.copies_for_experts(case.weight_bytes, len(routings)))
    ]
    del gate_up, down
    expected = _reference(case, copies[0], routings[0])
    allowed = _ERROR_WITH_QUANTIZED_X if case.format and FORMATS[case.format].x else _ERROR

    def is_right(result: Tensor) -> bool:
        return contenders.relative_error(result, expected) < allowed

    def in_turn(layers: list[Layer]) -> timing.Call:
        return lambda i: layers[i // len(routings)](routings[i % len(routings)])

    out = torch.empty_like(x)
    field = contenders.Field(len(copies) * len(routings), ours={}, opponents={}, notes=[])
    # The first check waits for the device, so the copies are complete before constant_weight says they are.
    for protocol in ("cold", "chain"):
        layers = [_ours(case, operands, out, constant_weight=protocol == "chain") for operands in copies]
        out.fill_(torch.nan)
        if not is_right(layers[0](routings[0])):
            raise contenders.WrongResultError("hotgemm's result differs from PyTorch's")
        field.ours[protocol] = in_turn(layers)

    for name, opponent in _opponents(case, field.notes).items():
        with contenders.noting_refusal(name, field.notes):
            layers = [opponent.prepare(case, operands._replace(x=x.bfloat16())) for operands in copies]
            result = layers[0](routings[0])
            if opponent.is_checked and not is_right(result):
                raise contenders.WrongResultError("its result differs from PyTorch's")
            field.opponents[name] = [in_turn(layers)]
    yield field


def _copy(stack: Tensor, case: ExpertsCase) -> Weight:
    return hotgemm.quantize(stack, case.format) if case.format else stack.clone()


def _dense(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def _reference(case: ExpertsCase, operands: Operands, ids: Tensor) -> Tensor:
    x, gate_up, down, weights = operands.x, _dense(operands.gate_up), _dense(operands.down), operands.weights
    result = torch.zeros_like(x, dtype=torch.float32)
    for expert in set(ids.flatten().tolist()):
        tokens, slots = torch.where(ids == expert)
        hidden = _activations.apply(case.activation, x[tokens] @ gate_up[expert].T)
        result[tokens] += weights[tokens, slots, None] * (hidden @ down[expert].T)
    return result


def _ours(case: ExpertsCase, operands: Operands, out: Tensor, constant_weight: bool) -> Layer:
    x, gate_up, down, weights = operands
    return lambda ids: hotgemm.experts(
        x, gate_up, down, ids, weights, activation=case.activation, out=out, constant_weight=constant_weight
    )


def _opponents(case: ExpertsCase, notes: list[str]) -> dict[str, Opponent]:
    found = {"PyTorch": Opponent(_pytorch)}
    if importlib.util.find_spec("vllm"):
        with contenders.noting_refusal("vLLM", notes):
            found |= importlib.import_module(".vllm_experts", __package__).opponents(case.format)
    return found


def _pytorch(case: ExpertsCase, operands: Operands) -> Layer:
    """Sorts the slots by expert, for two grouped products on 16-bit weights."""
    x, weights = operands.x, operands.weights.bfloat16()[:, None]
    if x.is_cuda and torch.cuda.get_device_capability()[0] not in (9, 10):
        raise RuntimeError("on this GPU its grouped product waits for the host, and cannot be captured")
    gate_up, down = (_dense(stack).bfloat16().mT for stack in (operands.gate_up, operands.down))
    next_ids = torch.arange(1, case.experts + 1, dtype=torch.int32, device=x.device)

    def layer(ids: Tensor) -> Tensor:
        sorted_ids, slots = ids.flatten().sort()
        product = functools.partial(
            torch.nn.functional.grouped_mm, offs=torch.searchsorted(sorted_ids, next_ids, out_int32=True)
        )
        rows = product(_activations.apply(case.activation, product(x[slots // case.top_k], gate_up)), down)
        by_slot = torch.empty_like(rows)
        by_slot[slots] = rows
        return (weights @ by_slot.view(case.m, case.top_k, -1)).squeeze(1)

    return layer
