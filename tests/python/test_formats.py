"""A format is its class and nothing more: one that the package has never seen works wherever PyTorch does the work."""

from typing import get_args

import pytest
import torch
from support import assert_same, error

import hotgemm
from hotgemm._quantized import formats
from hotgemm._quantized.weight import concatenate


class Invented(formats.WeightFormat):
    """int8 codes, a power of two in one byte for every 16 columns, and a second scale for each row."""

    name, code = "invented", 99
    encoding = formats.INT8
    scales = formats.ScaleLayout(torch.float8_e8m0fnu, columns=16, has_row_scales=True)
    x = None

    def round(self, groups, dtype):
        row_scales = groups.abs().amax((-2, -1), keepdim=True) / 127
        scales = (groups.abs().amax(-1, keepdim=True) / 127 / row_scales).log2().ceil().exp2()
        return {"codes": (groups / scales / row_scales).round().char(), "block_scales": scales, "scales": row_scales}


def test_the_type_and_the_registry_agree():
    assert get_args(formats.Format) == tuple(formats.FORMATS)
    assert len({each.code for each in formats.FORMATS.values()}) == len(formats.FORMATS)


def test_a_new_format_needs_only_its_class(monkeypatch):
    monkeypatch.setitem(formats.FORMATS, "invented", Invented())
    matrix, x = torch.randn(5, 40), torch.randn(3, 40)
    weight = hotgemm.quantize(matrix, "invented")
    state = weight.state_dict()
    assert (state["block_scales"].dtype, state["block_scales"].shape) == (torch.uint8, (5, 3))
    assert weight.nbytes == 5 * (40 + 3 + 4)
    assert error(hotgemm.linear(x, weight), x.double() @ matrix.double().T) < 0.02
    assert_same(concatenate([weight, hotgemm.QuantizedWeight(state)]).dequantize(), weight.dequantize().repeat(2, 1))
    with pytest.raises(ValueError, match="group_size"):
        hotgemm.quantize(matrix, "invented", group_size=32)
    matrix[2, 17] = torch.inf
    assert hotgemm.quantize(matrix, "invented").dequantize().isnan().sum(1).tolist() == [0, 0, 40, 0, 0]
