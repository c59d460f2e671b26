"""Which tokens go back to vLLM. The clock is scripted here, and test_engine.py runs vLLM's real kernels."""

import functools
import itertools
import os
from typing import NamedTuple

import pytest
import torch
import vllm_checkpoints as checkpoints
import vllm_race
from ranks import on_each_rank
from vllm_worker import Worker, log

import hotgemm

TOKENS = len(checkpoints.TOKENS)
HEAD = "a linear layer of 512 x 256"


class Run(NamedTuple):
    log: list
    theirs: list  # the operators that vLLM computes in a step
    timings: list


def start(patch, folder, name, faster_at, speed_up=2, is_compiled=True, **arguments):
    """Checks a model on 12 tokens. A compiled one is timed for up to 24."""
    with pytest.MonkeyPatch.context() as inner:
        calls, timings = vllm_race.stand_in(inner), vllm_race.script(inner, faster_at, speed_up)
        patch(inner)
        worker = Worker(folder, **arguments)
        body = worker.compiled(worker.model.forward)[0] if is_compiled else None
        with log() as lines:
            worker.log_probabilities(body)
        calls.clear()
        found = worker.log_probabilities(body)
    assert checkpoints.distance(found, torch.load(folder / "exact.pt")) < checkpoints.tolerance(name)
    return Run(lines, calls, timings)


def write(folder, family, name="bf16"):
    torch.save(checkpoints.log_probabilities(checkpoints.write(folder, family, name)), folder / "exact.pt")


@pytest.fixture
def run(hopper, tmp_path):
    def run(family, faster_at, name="bf16", patch=lambda _: None, **settings):
        write(tmp_path, family, name)
        return start(patch, tmp_path, name, faster_at, **settings)

    return run


@pytest.mark.parametrize(
    ("family", "linear", "experts"),
    [("llama", 8, 0), ("qwen3_moe", 6, 2), ("gpt_oss", 6, 2)],  # the last has a clamp
)
def test_tokens_between_two_of_vllms_wins_go_to_vllm(run, family, linear, experts):
    lines, theirs, timings = run(family, faster_at={1, 8, 16})
    assert (theirs.count("linear"), theirs.count("experts")) == (linear, experts)
    assert all(line.endswith("to vLLM's faster kernel at 1, 8 to 16 tokens.") for line in lines[:-1])
    assert lines[-1].endswith("at 1, 8 tokens.")  # the head's first call has 12
    assert all(copies >= 2 for copies, _ in timings[:-9])  # every layer takes its turn; the last nine are the head's


def test_a_router_with_an_fp32_result_goes_back(run):
    from vllm.model_executor.models import qwen3_moe

    def widen(patch):
        patch.setattr(qwen3_moe, "GateLinear", functools.partial(qwen3_moe.GateLinear, out_dtype=torch.float32))

    assert run("qwen3_moe", faster_at={8, 16}, patch=widen).theirs.count("linear") == 6


def test_tokens_beside_one_win_stay_ours(run):
    lines, theirs, _ = run("llama", faster_at={8, 24})
    assert not theirs
    assert "hotgemm leaves a linear layer of 256 x 512 to vLLM's faster kernel at 8, 24 tokens." in lines


@pytest.mark.parametrize("family", ["llama", "qwen2"])  # the second's head is tied
def test_the_head_goes_back_but_no_weight_that_vllm_would_need_a_copy_of(run, family):
    lines, theirs, _ = run(family, faster_at={8, TOKENS, 16}, name="gptq")
    assert theirs == ["linear"]
    assert lines == [f"hotgemm leaves {HEAD} to vLLM's faster kernel at 8 to 12 tokens."]


def test_without_cuda_graphs_the_hosts_time_counts(run):
    _, theirs, timings = run("qwen3_moe", faster_at={8, TOKENS}, is_compiled=False, enforce_eager=True)
    assert (theirs.count("linear"), theirs.count("experts")) == (7, 2)
    assert {captured for _, captured in timings} == {False}


def test_a_model_that_vllm_never_compiles_goes_back_too(run):
    theirs = run("qwen3_5_moe_text", faster_at={8, TOKENS}, is_compiled=False).theirs
    assert (theirs.count("linear"), theirs.count("experts")) == (14, 2)


def test_a_layer_that_first_runs_for_a_request_is_not_timed(hopper, tmp_path, monkeypatch):
    timings = vllm_race.script(monkeypatch, {8, TOKENS})
    write(tmp_path, "llama")
    with torch.inference_mode():
        Worker(tmp_path).model.compute_logits(torch.ones(TOKENS, 256, dtype=torch.bfloat16, device=hopper))
    assert not timings


def test_a_win_within_the_noise_does_not_count(run):
    assert run("llama", faster_at={8, 16}, speed_up=1.02)[:2] == ([], [])


def test_a_win_that_does_not_repeat_does_not_count(run):
    class TwiceInThree:
        answers = itertools.cycle([True, True, False])

        def __contains__(self, tokens):
            return next(self.answers)

    assert run("llama", faster_at=TwiceInThree())[:2] == ([], [])


def test_batch_invariance_keeps_every_token(run):
    with hotgemm.options(batch_invariant=True):
        assert run("llama", faster_at={8, 16}) == ([], [], [])


def test_a_kernel_with_another_result_gets_nothing(run):
    from hotgemm._integrations.vllm import their_kernels

    def spoil(patch):
        linear = their_kernels.linear
        patch.setattr(their_kernels, "linear", lambda *arguments: 1.2 * linear(*arguments))

    assert run("llama", faster_at={8, 16}, patch=spoil)[:2] == ([], [])


def test_a_kernel_that_fails_gets_nothing(run):
    from hotgemm._integrations.vllm import their_kernels

    def fail(*_, **__):
        raise OSError("not built")

    def spoil(patch):
        patch.setattr(their_kernels.fused_moe, "invoke_fused_moe_triton_kernel", fail)

    lines, theirs, _ = run("qwen3_moe", faster_at={8, 16}, patch=spoil)
    assert set(theirs) == {"linear"}
    assert "hotgemm keeps experts with 256 inputs, since vLLM's kernel cannot run it: OSError('not built')" in lines


class TestLaterStarts:
    @pytest.fixture
    def first(self, run):
        first = run("llama", faster_at={8, TOKENS, 16})
        assert len(first.theirs) == 9
        return first

    def test_time_nothing_and_choose_the_same(self, run, first):
        assert run("llama", faster_at=()) == first._replace(timings=[])

    @pytest.mark.parametrize("text", ["", "[[1]]", "7"])
    def test_time_again_after_damage(self, run, first, tmp_path, text):
        for path in (tmp_path / "cache").rglob("*.json"):
            path.write_text(text)
        assert run("llama", faster_at={8, TOKENS, 16}) == first

    def test_time_again_with_the_cache_off(self, run, first, monkeypatch):
        monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
        assert not run("llama", faster_at=()).theirs


def test_a_cache_that_cannot_be_written_stops_nothing(run, tmp_path):
    (tmp_path / "cache").touch()
    assert len(run("llama", faster_at={8, TOKENS, 16}).theirs) == 9


def run_rank(rank, folder):
    """vLLM wins on the first rank alone."""
    os.environ["VLLM_CACHE_ROOT"] = str(folder / f"cache{rank}")  # as on two machines
    settings = {"rank": rank, "tensor_parallel_size": 2, "enable_expert_parallel": True}
    theirs = start(lambda _: None, folder, "bf16", () if rank else {8, TOKENS, 16}, **settings).theirs
    torch.save(theirs, folder / f"{rank}.pt")


def test_each_rank_chooses_for_its_shards_and_experts_but_all_agree_on_a_router(hopper, tmp_path):
    if hopper != "cpu":
        pytest.skip("two ranks run on the twin")
    write(tmp_path, "qwen3_moe")
    on_each_rank(run_rank, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert second in ([], ["linear"] * 2)  # whichever rank settled the routers
    assert (first.count("linear"), first.count("experts")) == (5 + len(second), 2)
