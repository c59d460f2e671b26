"""Quantized stacks of experts, apart from products. Each expert is what it would be alone."""

import io
from typing import get_args

import pytest
import torch
from support import assert_same

import hotgemm
from hotgemm._quantized import plain
from hotgemm._quantized.formats import Format
from hotgemm._quantized.weight import as_stack, concatenate, stack

every_format = pytest.mark.parametrize("name", get_args(Format))


def matrices(device, count=3, n=131, k=70):
    """Of sizes far apart, with K on the middle axis."""
    return (torch.randn(count, k, n, device=device) * 4 ** torch.arange(count, device=device).view(-1, 1, 1)).half().mT


@every_format
def test_a_stack_is_its_experts(device, name, monkeypatch):
    monkeypatch.setattr(plain, "_CHUNK_WEIGHTS", 2 * 131 * 70)
    dense = matrices(device)
    weight, alone = hotgemm.quantize(dense, name), [hotgemm.quantize(each, name) for each in dense]
    assert (weight.shape, weight.dtype, weight.device) == (dense.shape, dense.dtype, dense.device)
    assert_same(weight.dequantize(), torch.stack([each.dequantize() for each in alone]))
    assert_same([each.state_dict() for each in weight], [each.state_dict() for each in alone])
    assert_same(weight[-1].state_dict(), alone[-1].state_dict())
    assert_same(stack(alone).state_dict(), weight.state_dict())
    assert_same(weight[::2].state_dict(), stack(alone[::2]).state_dict())
    assert_same(as_stack(alone[1]).state_dict(), weight[1:2].state_dict())


@every_format
def test_a_stack_is_saved_and_moved(device, name):
    weight, file = hotgemm.quantize(matrices(device), name), io.BytesIO()
    torch.save(weight, file)
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=True).state_dict(), weight.state_dict())
    assert_same(weight.cpu().to(device).state_dict(), weight.state_dict())
    assert weight.to("meta").dequantize().shape == weight.shape


def test_version_2_of_the_plain_form_is_read_and_written_as_documented(device):
    state = {
        "header": torch.tensor([2, 1, 1, 3, 0, 3, 2]),
        "codes": torch.tensor([[[0xF1, 0x08]]] * 2, device=device).byte(),
        "scales": torch.tensor([[[0.5]], [[1]]], device=device),
        "zero_points": torch.tensor([[[8]], [[1]]], device=device).byte(),
        "order": torch.tensor([[0, 1, 2], [2, 0, 1]], device=device).int(),
    }
    weight = hotgemm.QuantizedWeight(state)
    assert weight.dequantize().tolist() == [[[-3.5, 3.5, 0]], [[14, 7, 0]]]
    assert_same(weight.state_dict(), state)
    state["order"][1, 0] = 0
    with pytest.raises(ValueError, match="order must hold each column"):
        hotgemm.QuantizedWeight(state)


def test_the_rows_of_stacks_merge(device):
    halves = [hotgemm.quantize(matrices(device, n=5), "int4") for _ in range(2)]
    assert_same(concatenate(halves).dequantize(), torch.cat([each.dequantize() for each in halves], 1))


def test_mistakes_with_stacks_are_named(device):
    weight = hotgemm.quantize(matrices(device), "int8")
    for mistake, cause in [
        (lambda: weight[3], "no expert 3 among 3"),
        (lambda: weight[2:1], "an expert at least"),
        (lambda: weight[0][0], "only a stack"),
        (lambda: hotgemm.linear(weight.dequantize()[0], weight), r"must have shape \[N, K\]"),
        (lambda: hotgemm.quantize(torch.ones(0, 2, 2), "int8"), "E > 0"),
        (lambda: hotgemm.quantize(torch.ones(1, 1, 2, 2), "int8"), r"\[E, N, K\]"),
        (lambda: stack([weight[0], hotgemm.quantize(weight.dequantize()[0], "fp8")]), "of one kind"),
    ]:
        with pytest.raises((IndexError, TypeError, ValueError, RuntimeError), match=cause):
            mistake()
