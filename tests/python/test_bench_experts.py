"""The benchmark of a layer of experts."""

import sys

import pytest
import torch

import hotgemm
from hotgemm._bench import experts_contenders, measure, roofline, timing, workloads
from hotgemm._bench.experts_case import ROUTINGS, ExpertsCase
from hotgemm._quantized.formats import FORMATS

SMALL = (8, 2, 128, 64)
L2_BYTES = 60 * 2**20


@pytest.fixture
def two_copies(monkeypatch):
    monkeypatch.setattr(timing, "copies_for_experts", lambda *_: 2)
    monkeypatch.setitem(sys.modules, "vllm", None)


@pytest.mark.parametrize("typed", ["8x2x128x64", "8 x 2 x 128 x 64", "8,2,128,64", " 8X2X128X64 "])
def test_a_layer_as_people_type_it(typed):
    assert workloads.gather([], [3], [], [], experts=[typed]) == ([ExpertsCase(3, *SMALL)], [])


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("m", [1, 5, 4096])
@pytest.mark.parametrize("sizes", [(128, 8, 2048, 768), (8, 2, 4096, 14336), (16, 4, 512, 256)])
def test_a_chain_finds_no_expert_in_l2(sizes, m, routing):
    case = ExpertsCase(m, *sizes, routing=routing, format="int4")
    turns = case.routings()
    assert all(len(set(slots)) == case.top_k for slots in turns[0].tolist())
    assert [len(turn.unique()) for turn in turns] == [case.chosen] * len(turns)
    assert len(turns.unique()) == case.chosen * len(turns)
    assert 0 <= turns.min() <= turns.max() < case.experts
    assert timing.copies_for_experts(case.weight_bytes, len(turns)) * len(turns) * case.weight_bytes > 3 * L2_BYTES


def test_a_skewed_routing_gives_every_token_the_same_experts():
    skewed, uniform = (ExpertsCase(64, *SMALL, routing=routing) for routing in ("skewed", "uniform"))
    assert (skewed.chosen, uniform.chosen) == (2, 8)
    assert (skewed.routings() == skewed.routings()[:, :1]).all()


def test_the_roofline_is_the_longer_of_reading_and_multiplying(monkeypatch):
    monkeypatch.setattr(roofline, "_bytes_per_microsecond", lambda: 1000)
    monkeypatch.setattr(roofline, "_flops_per_microsecond", lambda: 10_000)
    # Two experts of 3 x 128 x 64 weights, and 128 values of x and of the result for each token.
    assert roofline.microseconds(ExpertsCase(1, *SMALL)) == (98304 + 512) / 1000
    assert roofline.microseconds(ExpertsCase(1, *SMALL, gated=False, format="int4")) == (16384 + 512) / 1000
    assert roofline.microseconds(ExpertsCase(1000, *SMALL, format="int4")) == 9830.4
    assert roofline.microseconds(ExpertsCase(1000, *SMALL, format="fp8")) == 9830.4 / 2


@pytest.mark.usefixtures("two_copies")
class TestContenders:
    @pytest.mark.parametrize("name", [None, *FORMATS])
    @pytest.mark.parametrize(("dtype", "gated"), [("fp16", True), ("bf16", False)])
    def test_hotgemm_and_pytorch_agree_with_the_reference(self, name, dtype, gated):
        with experts_contenders.experts(ExpertsCase(5, *SMALL, gated, dtype, format=name), "cpu") as field:
            assert (list(field.ours), list(field.opponents), field.notes) == (["cold", "chain"], ["PyTorch"], [])

    def test_every_call_of_a_chain_reads_other_experts(self, monkeypatch):
        with experts_contenders.experts(ExpertsCase(1, *SMALL), "cpu") as field:
            read = []
            monkeypatch.setattr(
                hotgemm, "experts", lambda x, w, _, ids, *a, **k: read.extend(w[e].data_ptr() for e in ids.flatten())
            )
            for index in range(field.copies):
                field.ours["chain"](index)
        assert len(set(read)) == len(read) == 2 * 8

    def test_a_wrong_result_is_not_timed(self, monkeypatch):
        right = hotgemm.experts
        monkeypatch.setattr(hotgemm, "experts", lambda x, a, b, ids, w, **k: right(x, a, b, ids.flip(1), w, **k))
        run = measure.Run()
        run.measure(ExpertsCase(5, *SMALL, format="fp8"), ["cold"], "cpu")
        assert not run.results
        assert "differs from PyTorch's" in run.failures[0]

    def test_a_wrong_opponent_is_left_out_with_a_note(self, monkeypatch):
        monkeypatch.setattr(experts_contenders, "_pytorch", lambda case, operands: lambda ids: operands.x)
        with experts_contenders.experts(ExpertsCase(5, *SMALL), "cpu") as field:
            assert not field.opponents
            assert field.notes == ["PyTorch is missing from some rows: its result differs from PyTorch's"]


def test_a_vllm_without_these_kernels_is_noted(tmp_path, monkeypatch):
    if "vllm" in sys.modules:
        pytest.skip("the real vLLM has been imported")
    (tmp_path / "vllm.py").write_text("raise ImportError('too old')")
    monkeypatch.syspath_prepend(tmp_path)
    notes = []
    assert list(experts_contenders._opponents(ExpertsCase(1, *SMALL), notes)) == ["PyTorch"]
    assert notes == ["vLLM is missing from some rows: too old"]


@pytest.mark.parametrize("name", [None, "int4", "fp8_block"])
def test_every_contender_is_timed_on_hopper(gpu, name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU, where PyTorch's grouped product can be captured")
    run = measure.Run()
    run.measure(ExpertsCase(4, 32, 4, 1024, 512, dtype="bf16", format=name), list(measure.PROTOCOLS))
    assert (run.notes, run.failures) == ([], [])
    assert [list(result.microseconds)[:2] for result in run.results] == [["hotgemm", "PyTorch"]] * 2
    assert all(result.roofline_microseconds > 0 for result in run.results)
