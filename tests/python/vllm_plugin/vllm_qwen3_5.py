"""PyTorch in place of the Triton kernels that vLLM's Qwen3.5 calls between its products. For one sequence."""

import torch.nn.functional as F


def _add_and_norm(x, residual, gain, eps):
    total = x if residual is None else residual.add_(x)
    return F.rms_norm(total.float(), gain.shape, 1 + gain.float(), eps).to(x.dtype)


def _gated_norm(x, z, weight, out, eps, **_):
    heads = F.rms_norm(x.float().unflatten(-1, (-1, len(weight))), weight.shape, weight.float(), eps)
    out.copy_(heads.flatten(1) * F.silu(z.float()))


def _delta_rule(layer, mixed_qkv, b, a, core_attn_out):
    heads, size = core_attn_out.shape[1:]
    taps = layer.conv1d.weight.float()
    mixed = F.conv1d(F.pad(mixed_qkv.T.float(), (taps.shape[-1] - 1, 0)), taps, groups=len(taps))
    qk, values = F.silu(mixed.T).unflatten(-1, (-1, size)).tensor_split([-heads], 1)
    queries, keys = F.normalize(qk, dim=-1).repeat_interleave(2 * heads // qk.shape[1], 1).chunk(2, 1)
    decays, rates = (-layer.A_log.exp() * F.softplus(a.float() + layer.dt_bias)).exp(), b.float().sigmoid()
    state = mixed.new_zeros(heads, size, size)
    for out, q, k, v, decay, rate in zip(core_attn_out, queries, keys, values, decays, rates, strict=True):
        state *= decay[:, None, None]
        state += k[..., None] * (v[:, None] - k[:, None] @ state) * rate[:, None, None]
        out.copy_((q[:, None] @ state)[:, 0] / size**0.5)


def stand_in():
    """For the rest of the process."""
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as delta_net
    from vllm.model_executor.models import qwen3_next
    from vllm.models.qwen3_5.nvidia import model

    model.gemma_add_rms_norm, model.fused_gdn_gated_rms_norm = _add_and_norm, _gated_norm
    model.has_flashinfer = lambda: False
    delta_net.QwenGatedDeltaNetAttention._forward_core, delta_net.aux_stream = _delta_rule, lambda: None
    qwen3_next.fused_sigmoid_gate_mul = lambda x, gate: x * gate.sigmoid()
