import pytest
import torch
from support import Operators, assert_same, reference, whole

import hotgemm


def check_sizes(m, n, k, **where):
    x, weight, bias = whole(m, k, **where), whole(n, k, **where), whole(n, **where)
    assert_same(hotgemm.linear(x, weight, bias), reference(x, weight, bias))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 64, 128), (5, 13, 40), (19, 70, 21), (3, 1, 515), (70, 24, 1)])
def test_small_sizes(m, n, k, device, dtype):
    check_sizes(m, n, k, device=device, dtype=dtype)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(("n", "k"), [(1536, 8968), (32003, 576), (1000, 2051), (7, 24), (136, 3)])
def test_sizes_that_leave_partial_tiles(n, k, portable, gpu, dtype):
    with hotgemm.options(portable=portable):
        for m in (1, 5, 23, 130, 777):
            check_sizes(m, n, k, device=gpu, dtype=dtype)


@pytest.mark.parametrize("k", [2056, 11016, 40008])
def test_every_term_of_a_long_sum_counts_once(k, gpu, dtype):
    x, weight = (torch.ones(rows, k, device=gpu, dtype=dtype) for rows in (3, 96))
    assert hotgemm.linear(x, weight, out_dtype=torch.float32).unique().tolist() == [k]


@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 32), (4, 0, 32), (4, 16, 0), (0, 0, 0)])
def test_a_size_of_zero(m, n, k, device, dtype):
    check_sizes(m, n, k, device=device, dtype=dtype)


LAYOUTS_OF_X = {
    "vector": ((48,), lambda x: x),
    "strided vector": ((48, 3), lambda x: x[:, 1]),
    "three leading dimensions": ((2, 3, 4, 48), lambda x: x),
    "empty leading dimension": ((2, 0, 4, 48), lambda x: x),
    "transposed column": ((48, 1), lambda x: x.T),
    "column-major": ((48, 10), lambda x: x.T),
    "padded rows": ((6, 64), lambda x: x[:, :48]),
    "odd address": ((6, 56), lambda x: x[:, 1:49]),
    "strided columns": ((6, 144), lambda x: x[:, ::3]),
    "repeated row": ((48,), lambda x: x.expand(9, 48)),
    "repeated column": ((9, 1), lambda x: x.expand(9, 48)),
    "last token": ((4, 5, 48), lambda x: x[:, -1:]),
    "all but the last token": ((2, 7, 48), lambda x: x[:, :-1]),
    "first two tokens": ((7, 5, 48), lambda x: x[:, :2]),
    "time-major": ((5, 3, 48), lambda x: x.transpose(0, 1)),
    "no two dimensions merge": ((3, 4, 5, 48), lambda x: x[:2, :3, :4]),
}


@pytest.mark.parametrize("layout", LAYOUTS_OF_X)
def test_any_view_as_x(layout, device, dtype):
    shape, view = LAYOUTS_OF_X[layout]
    x = view(whole(*shape, device=device, dtype=dtype))
    weight, bias = whole(40, 48, device=device, dtype=dtype), whole(81, device=device, dtype=dtype)[1::2]
    assert_same(hotgemm.linear(x, weight, bias), reference(x, weight, bias))


@pytest.mark.parametrize("layout", [name for name, (shape, _) in LAYOUTS_OF_X.items() if len(shape) == 2][1:])
def test_any_view_as_weight(layout, device):
    shape, view = LAYOUTS_OF_X[layout]
    x, weight = whole(3, 48, device=device), view(whole(*shape, device=device))
    assert_same(hotgemm.linear(x, weight), reference(x, weight))


@pytest.mark.parametrize("layout", [name for name in LAYOUTS_OF_X if "repeated" not in name])
def test_any_view_as_out_and_nothing_beside_it_changes(layout, device):
    shape, view = LAYOUTS_OF_X[layout]
    arena = torch.full(shape, 0.5, device=device, dtype=torch.float16)
    expected, out = arena.clone(), view(arena)
    x, weight = whole(*out.shape[:-1], 32, device=device), whole(48, 32, device=device)
    view(expected).copy_(reference(x, weight))
    assert hotgemm.linear(x, weight, out=out) is out
    assert_same(arena, expected)


def test_out_may_lie_beside_x_in_one_buffer(device):
    buffer, weight = whole(6, 48, device=device), whole(16, 32, device=device)
    assert_same(hotgemm.linear(buffer[:, :32], weight, out=buffer[:, 32:]), reference(buffer[:, :32], weight))


@pytest.mark.parametrize("m", [2, 48, 270])
def test_nan_around_the_operands_is_not_read_and_nan_in_a_row_stays_there(m, kernels):
    def island(rows):
        inner = torch.full((rows + 16, 104), torch.nan, device=kernels, dtype=torch.float16)[8:-8, 16:-16]
        return inner.copy_(whole(rows, 72, device=kernels))

    x, weight = island(m), island(24)
    x[1, 5] = torch.nan
    assert_same(hotgemm.linear(x, weight), reference(x, weight))


def test_a_float32_result_is_not_rounded_on_the_way(device, dtype):
    x, weight = whole(4, 256, device=device, dtype=dtype) * 5, whole(16, 256, device=device, dtype=dtype) * 31
    expected = reference(x, weight, dtype=torch.float32)
    assert not torch.equal(expected, expected.half().float())
    assert_same(hotgemm.linear(x, weight, out_dtype=torch.float32), expected)
    assert_same(hotgemm.linear(x, weight, out=torch.empty_like(expected)), expected)


@pytest.mark.parametrize("shape", [(), (1,), (16,)])
def test_a_bias_may_be_float32_and_may_broadcast(shape, device):
    x, weight = whole(4, 32, device=device), whole(16, 32, device=device)
    bias = whole(*shape, device=device, dtype=torch.float32) + 0.25
    assert_same(hotgemm.linear(x, weight, bias), reference(x, weight, bias))


def test_offsets_beyond_32_bits(gpu):
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GB of free GPU memory")
    x, weight = whole(33000, 64, device=gpu), whole(66000, 64, device=gpu)
    assert_same(hotgemm.linear(x, weight)[::997], reference(x[::997], weight))


@pytest.mark.parametrize("other", [torch.float64, torch.complex64])
def test_dtypes_without_a_kernel_go_to_pytorch(other, kernels):
    x, weight = whole(4, 32, device=kernels).to(other), whole(16, 32, device=kernels).to(other)
    with Operators() as called:
        y = hotgemm.linear(x, weight)
    assert_same(y, x @ weight.T)
    assert not called.flags


def test_meta_tensors_give_the_shape():
    x, weight = torch.empty(2, 5, 32, device="meta"), torch.empty(16, 32, device="meta")
    assert hotgemm.linear(x, weight, activation="swiglu").shape == (2, 5, 8)


def test_inference_mode_and_parameters_take_the_bare_operator(kernels):
    x, weight = whole(4, 32, device=kernels), torch.nn.Parameter(whole(16, 32, device=kernels))
    with torch.inference_mode():
        out = x.new_empty(4, 16)
        with Operators() as called:
            hotgemm.linear(x, weight, out=out)
        assert_same(out, reference(x, weight))
    assert called.names == ["hotgemm::linear_out"]


@pytest.mark.parametrize("m", [4, 300])
def test_a_transposed_tf32_weight_is_read_where_it_lies(m, kernels, precision):
    precision("high")
    x, weight = (torch.randint(-9, 10, shape, device=kernels).float() for shape in ((m, 136), (136, 200)))
    assert hotgemm.explain(x, weight.T, card="H100")["scratch_bytes"] == 0
    assert torch.equal(hotgemm.linear(x, weight.T).double(), x.double() @ weight.double())
