import concurrent.futures

import pytest
import torch
from support import Operators, assert_same, reference, whole

import hotgemm
from hotgemm import _options


def plan(m=16, n=4096, k=4096, **arguments):
    x, weight = (torch.empty(rows, k, device="meta", dtype=torch.float16) for rows in (m, n))
    return hotgemm.explain(x, weight, card="H100", **arguments)


def test_options_nest_and_end_even_on_an_exception():
    def fail_inside_a_block():
        with hotgemm.options(portable=False):
            assert plan(m=4096)["family"] != "portable"
            assert plan(m=4096)["blocks"] <= 20
            raise KeyError

    with hotgemm.options(portable=True, sm_limit=20):
        with pytest.raises(KeyError):
            fail_inside_a_block()
        assert plan()["family"] == "portable"
    assert plan(m=4096)["blocks"] > 20


def test_options_belong_to_one_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool, hotgemm.options(portable=True):
        assert pool.submit(plan).result()["family"] != "portable"


def test_backward_keeps_the_options_of_its_forward_call_but_not_constant_weight(kernels):
    x = whole(8, 8, device=kernels).requires_grad_()
    with hotgemm.options(portable=True):
        y = hotgemm.linear(x, x, constant_weight=True)
    with Operators() as called:
        y.sum().backward()
    assert called.flags == [_options.PORTABLE] * 2


@pytest.mark.parametrize("options", [{"portable": True}, {"sm_limit": 1}, {"sm_limit": 7}, {"batch_invariant": True}])
def test_every_option_gives_the_right_product(options, kernels):
    for m in (3, 40, 270):
        x, weight = whole(m, 136, device=kernels), whole(200, 136, device=kernels)
        with hotgemm.options(**options):
            assert_same(hotgemm.linear(x, weight), reference(x, weight))


def test_batch_invariant_rows_keep_their_bits(gpu):
    x, weight = (torch.randn(rows, 4096, device=gpu, dtype=torch.float16) for rows in (700, 1024))
    with hotgemm.options(batch_invariant=True):
        together = hotgemm.linear(x, weight, out_dtype=torch.float32)
        for m in (1, 9, 64, 200):
            assert_same(hotgemm.linear(x[-m:], weight, out_dtype=torch.float32), together[-m:])


@pytest.mark.parametrize("wrong", [{"sm_limit": -1}, {"sm_limit": 0.5}, {"sm_limit": True}, {"portable": "no"}])
def test_a_wrong_option_is_named(wrong):
    ((name, value),) = wrong.items()
    with pytest.raises((TypeError, ValueError), match=f"{name}.*{value}"), hotgemm.options(**wrong):
        pass


@pytest.mark.parametrize(
    ("variable", "text", "same_as"),
    [
        ("HOTGEMM_PORTABLE", "1", {"portable": True}),
        ("HOTGEMM_PORTABLE", "Off", {}),
        ("HOTGEMM_BATCH_INVARIANT", " True\r", {"batch_invariant": True}),
        ("HOTGEMM_SM_LIMIT", " 100 ", {"sm_limit": 100}),
        ("HOTGEMM_SM_LIMIT", "", {}),
    ],
)
def test_variables_as_people_type_them(variable, text, same_as, monkeypatch):
    monkeypatch.setenv(variable, text)
    with hotgemm.options(**same_as):
        assert _options._flags_from_environment() == _options.flags(torch.float16)


@pytest.mark.parametrize("variable", ["HOTGEMM_PORTABLE", "HOTGEMM_BATCH_INVARIANT", "HOTGEMM_SM_LIMIT"])
def test_a_wrong_variable_is_named(variable, monkeypatch):
    monkeypatch.setenv(variable, "half")
    with pytest.raises(ValueError, match=f"{variable}.*half"):
        _options._flags_from_environment()
