import pytest
import torch
from support import Operators, assert_same, reference, whole

from hotgemm import compat


@pytest.mark.parametrize("m", [0, 1, 21])
def test_run(m, kernels):
    a, b = whole(m, 80, device=kernels)[:, ::2], whole(40, 24, device=kernels).T
    assert_same(compat.run(a, b), reference(a, b))
    with torch.autocast(kernels, torch.bfloat16):
        assert_same(compat.run(a, b), reference(a, b))


def test_run_refuses_what_is_not_an_fp16_matrix(kernels):
    a = whole(8, 16, device=kernels)
    for wrong, message in [(a.float(), "B must be float16"), (a[None], "B must be 2-D"), (a.T, "agree on K")]:
        with pytest.raises(RuntimeError, match=message):
            compat.run(a, wrong)


def test_the_cuda_entry_points_refuse_cpu_tensors():
    a = whole(8, 8, device="cpu")
    with pytest.raises(RuntimeError, match="A must be a CUDA tensor"):
        compat.run(a, a)
    with pytest.raises(RuntimeError, match="a must be a CUDA tensor"):
        compat.gemm_lowbit_cuda(a, a, a.clone(), 8, 8, 8)


def test_gemm_lowbit_cuda(kernels):
    a, b, c = whole(5, 24, device=kernels), whole(24, 9, device=kernels), whole(9, 10, device=kernels).T[::2]
    with pytest.raises(RuntimeError, match=r"b must have shape \[K, N\] = \[24, 8\].*\[24, 9\]"):
        compat.gemm_lowbit_cuda(a, b, c, 5, 8, 24)
    assert compat.gemm_lowbit_cuda(a, b, c, 5, 9, 24) is None
    assert_same(c, reference(a, b.T))


def test_gemm_lowbit(device):
    a, b, c = whole(10, 20, device=device), whole(20, 30, device=device), whole(10, 30, device=device)
    assert compat.gemm_lowbit(a, b, c) is None
    assert_same(c, reference(a, b.T))
    compat.gemm_lowbit(a, b, c, 8.0, x_scale=torch.tensor(0.5))
    assert_same(c, reference(a, b.T) / 4)
    with pytest.raises(ValueError, match="w_scale"):
        compat.gemm_lowbit(a, b, c, 0.0)
    with pytest.raises(RuntimeError, match="c must be float16"):
        compat.gemm_lowbit(a, b, c.float())
    with pytest.raises(RuntimeError, match=r"c must have shape.*\[10, 30\]"):
        compat.gemm_lowbit(a, b, c.T)


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.float8_e5m2])
def test_matmul_always_gives_fp16(stored, device):
    a, b = whole(40, 12, device=device).T, whole(40, 9, device=device)
    assert_same(compat.matmul(a.to(stored), b.to(stored)), reference(a, b.T))
    with pytest.raises(RuntimeError, match="Incompatible dimensions"):
        compat.matmul(a, a)


@pytest.mark.parametrize("stored", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_an_8_bit_operand_meets_any_wider_one(stored, device, dtype):
    a, b = whole(5, 24, device=device), whole(24, 9, device=device)
    assert_same(compat.matmul(a.to(dtype), b.to(stored)), reference(a, b.T))
    assert_same(compat.matmul(a.to(stored), b.to(dtype)), reference(a, b.T))


@pytest.mark.parametrize(
    ("m", "transposed", "operator"),
    [(12, True, "quantized_linear_out"), (4096, False, "quantized_linear_out"), (12, False, "matmul_out")],
)
@pytest.mark.parametrize("stored", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_8_bit_operands_stay_in_8_bits_where_that_pays(stored, m, transposed, operator, kernels):
    a, b, c = whole(m, 40, device=kernels), whole(40, 9, device=kernels), whole(m, 9, device=kernels)
    a[0, 0] = b[0, 0] = -128
    codes = [(each.T.contiguous().T if transposed else each).to(stored) for each in (a, b)]
    with Operators() as called:
        compat.gemm_lowbit(*codes, c, 8.0, 0.5)
    assert called.names[-1] == f"hotgemm::{operator}"
    torch.testing.assert_close(c, reference(a, b.T / 4), rtol=0 if stored is torch.int8 else 2e-3, atol=0)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 8), (4, 0, 8), (4, 4, 0)])
def test_empty_8_bit_operands(m, n, k, kernels):
    a, b = whole(m, k, device=kernels), whole(n, k, device=kernels).T
    assert_same(compat.matmul(a.char(), b.char()), reference(a, b.T))
