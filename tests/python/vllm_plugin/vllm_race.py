"""A race against vLLM without its kernels or a clock: PyTorch stands in for the first, and a script for the second."""

import torch
import vllm_platform  # noqa: F401

from hotgemm._bench import timing


def _swiglu(out, y, limit=torch.inf, alpha=1, offset=0):
    gate, up = y.chunk(2, -1)
    gate = gate.clamp(max=limit)
    out.copy_(gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + offset))


def _product(rows, stack, y, _row_scales, _scales, weights, ids, *, mul_routed_weight, top_k, B_bias, **_):  # noqa: N803
    rows = rows.repeat_interleave(top_k, 0).view(*ids.shape, -1)
    sums = torch.einsum("tsk,tsnk->tsn", rows, stack[ids]) + (0 if B_bias is None else B_bias[ids])
    y.copy_(sums * weights[..., None] if mul_routed_weight else sums)
    y[ids < 0] = torch.nan  # vLLM's kernel writes nothing there


def _sum(slots, y, ids):
    y.copy_(slots.where(ids[..., None] >= 0, 0).sum(1))


def stand_in(patch):
    """Returns a list that gets the operator's name for each call of vLLM's kernels."""
    from hotgemm._integrations.vllm import autotune, choices, their_kernels

    def spy(kernel):
        return lambda *arguments: calls.append(kernel.__name__) or kernel(*arguments)

    calls, mm = [], torch.mm
    patch.setattr(autotune, "_offers", {})  # earlier tests' models may still be alive
    patch.setattr(choices, "known", {})
    patch.setattr(their_kernels, "tl", torch)  # without a GPU, vLLM's Triton has no dtypes
    patch.setattr(their_kernels.fused_moe, "_prepare_expert_assignment", lambda ids, *_: [ids])
    patch.setattr(their_kernels.fused_moe, "invoke_fused_moe_triton_kernel", _product)
    patch.setattr(their_kernels._custom_ops, "moe_sum", _sum)
    patch.setattr(their_kernels.activation, "apply_moe_activation", lambda _, out, y: _swiglu(out, y))
    patch.setattr(torch.ops._C, "silu_and_mul_with_clamp", _swiglu, raising=False)
    patch.setattr(torch, "mm", lambda a, b, out_dtype=None: mm(a.to(out_dtype), b.to(out_dtype)))
    for kernel in ("linear", "experts"):
        patch.setattr(their_kernels, kernel, spy(getattr(their_kernels, kernel)))
    return calls


def script(patch, faster_at=(), speed_up=2):
    """vLLM wins at these numbers of tokens. Returns a list that gets each timing's copies, and if it was captured."""

    def chain(calls, copies, rounds, captured):
        timings.append((copies, captured))
        return {"ours": speed_up if faster_at and len(calls["theirs"](copies - 1)) in faster_at else 1, "theirs": 1}

    timings = []
    patch.setattr(timing, "chain", chain)
    return timings
