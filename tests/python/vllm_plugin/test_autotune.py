"""Which tokens go back to vLLM. The clock is scripted here, and test_engine.py runs vLLM's real kernels."""

import itertools

import pytest
import torch
import vllm_checkpoints as checkpoints
from support import Operators
from vllm_worker import Worker, log

import hotgemm
from hotgemm._bench import timing


@pytest.fixture
def their_kernels(monkeypatch):
    """With PyTorch in the place of those that need a GPU."""
    from hotgemm._integrations.vllm import their_kernels

    def swiglu(y):
        gate, up = y.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    def fused_experts(x, gate_up, down, weights, ids, **_):
        hidden = swiglu(torch.einsum("th,tknh->tkn", x, gate_up[ids]))
        return torch.einsum("tki,tkhi,tk->th", hidden, down[ids], weights.to(x.dtype)).contiguous()

    monkeypatch.setattr(their_kernels.fused_moe, "fused_experts", fused_experts)
    monkeypatch.setattr(their_kernels.activation, "apply_moe_activation", lambda _, out, y: out.copy_(swiglu(y)))
    return their_kernels


@pytest.fixture
def run(hopper, their_kernels, tmp_path, monkeypatch):
    """Compiles a model for up to 24 tokens and checks it on 12. Gives the log, and the operators that ran."""
    from hotgemm._integrations.vllm import autotune

    def run(family, faster_at, name="bf16", speed_up=2):
        def chain(calls, copies, rounds):
            assert copies >= 2  # every layer of the model takes its turn
            return {"ours": speed_up if len(calls["theirs"](copies - 1)) in faster_at else 1, "theirs": 1}

        def spy(kernel):
            return lambda x, *rest: ran.append((kernel.__name__, x.numel() // x.shape[-1])) or kernel(x, *rest)

        ran = []
        monkeypatch.setattr(timing, "chain", chain)
        monkeypatch.setattr(autotune, "_answers", {})
        for kernel in ("linear", "experts"):
            monkeypatch.setattr(their_kernels, kernel, spy(getattr(their_kernels, kernel)))
        exact = checkpoints.write(tmp_path, family, name)
        worker = Worker(tmp_path)
        with log() as lines:
            found = worker.log_probabilities(worker.compiled(worker.model.forward)[0])
        assert checkpoints.distance(found, checkpoints.log_probabilities(exact)) < checkpoints.tolerance(name)
        return lines, {kernel for kernel, tokens in ran if tokens == len(checkpoints.TOKENS)}

    return run


@pytest.mark.parametrize(("family", "expected"), [("llama", {"linear"}), ("qwen3_moe", {"linear", "experts"})])
def test_tokens_between_two_of_vllms_wins_go_to_vllm(run, family, expected):
    lines, theirs = run(family, faster_at={1, 8, 16})
    assert theirs == expected
    assert lines
    assert all(line.endswith("to vLLM's faster kernel at 1, 8 to 16 tokens.") for line in lines)


def test_tokens_beside_one_win_stay_ours(run):
    lines, theirs = run("llama", faster_at={8, 24})
    assert not theirs
    assert "hotgemm leaves a linear layer of 256 x 512 to vLLM's faster kernel at 8, 24 tokens." in lines


def test_a_win_within_the_noise_does_not_count(run):
    assert run("llama", faster_at={8, 16}, speed_up=1.02) == ([], set())


def test_a_win_that_does_not_repeat_does_not_count(run):
    class EveryOtherTime:
        answers = itertools.cycle([True, False])

        def __contains__(self, tokens):
            return next(self.answers)

    assert run("llama", faster_at=EveryOtherTime()) == ([], set())


def test_a_weight_that_vllm_would_need_a_copy_of_stays_ours(run):
    assert run("llama", faster_at={8, 16}, name="gptq") == ([], set())


def test_batch_invariance_keeps_every_token(run):
    with hotgemm.options(batch_invariant=True):
        assert run("llama", faster_at={8, 16}) == ([], set())


def test_a_kernel_with_another_result_gets_nothing(run, their_kernels, monkeypatch):
    linear = their_kernels.linear
    monkeypatch.setattr(their_kernels, "linear", lambda *arguments: 1.2 * linear(*arguments))
    assert run("llama", faster_at={8, 16}) == ([], set())


def test_a_kernel_that_fails_gets_nothing(run, their_kernels, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("not compiled")

    monkeypatch.setattr(their_kernels.fused_moe, "fused_experts", fail)
    lines, theirs = run("qwen3_moe", faster_at={8, 16})
    assert theirs == {"linear"}
    assert "hotgemm keeps experts with 256 inputs, since vLLM's kernel cannot run it: not compiled" in lines


@pytest.mark.parametrize("name", ["fp8", "fp8_block", "int8"])
@pytest.mark.parametrize("shape", [(131, 144), (3, 131, 384)])
def test_vllm_reads_a_packed_weight_where_it_lies(kernels, their_kernels, name, shape):
    weight = hotgemm.quantize(torch.randn(shape, dtype=torch.bfloat16, device=kernels), name)
    plain, packed = weight.state_dict(), weight._any_tensor()
    with Operators() as operators:
        codes, scales, _ = their_kernels.views(packed, len(plain["codes"]) if shape[2:] else 1, *weight._for_operators)
    assert not any("copy" in each or "clone" in each for each in operators.names)
    assert torch.equal(codes.view(torch.uint8).squeeze(0), plain["codes"])
    assert torch.equal(scales.squeeze(0), plain["scales"])
