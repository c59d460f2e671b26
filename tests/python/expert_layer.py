"""A layer of experts: its operands, and its definition, slot by slot in fp64."""

import torch
import torch.nn.functional as F

import hotgemm


def operands(leading, *, device, dtype=torch.float16, experts=5, top_k=3, hidden=48, intermediate=40, gated=True):
    """By the names that `hotgemm.experts` gives them."""

    def normal(*shape, scale=1.0):
        return (torch.randn(shape, device=device) * scale).to(dtype)

    return {
        "x": normal(*leading, hidden),
        "gate_up": normal(experts, intermediate * (1 + gated), hidden, scale=hidden**-0.5),
        "down": normal(experts, hidden, intermediate, scale=intermediate**-0.5),
        "ids": torch.randint(experts, (*leading, top_k), device=device, dtype=torch.int32),
        "weights": torch.rand(*leading, top_k, device=device),
    }


def extras(layer):
    x, like = layer["x"], {"device": layer["x"].device, "dtype": layer["x"].dtype}
    return {
        "gate_up_bias": torch.randn(layer["gate_up"].shape[:2], **like),
        "down_bias": torch.randn(layer["down"].shape[:2], **like),
        "rms_norm": (torch.randn(x.shape[-1], **like), 0.3),
        "residual": torch.randn_like(x),
    }


def quantized(layer, name):
    return {each: hotgemm.quantize(layer[each], name) for each in ("gate_up", "down")}


def activate(activation, y):
    if activation == "relu2":
        return y.relu() ** 2
    gate, up = y.chunk(2, dim=-1)
    if activation == "swiglu":
        return F.silu(gate) * up
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.offset)


def exact(
    x, gate_up, down, ids, weights, activation="swiglu", gate_up_bias=None, down_bias=None, rms_norm=None, residual=None
):
    gate_up, down = (w.double() if torch.is_tensor(w) else w.dequantize(torch.float64) for w in (gate_up, down))
    x = x.double()
    if rms_norm is not None:
        x = x / (x.square().mean(-1, keepdim=True) + rms_norm[1]).sqrt() * rms_norm[0]
    result = torch.zeros_like(x) + (0 if residual is None else residual)
    for expert in set(ids.unique().tolist()) & set(range(len(down))):
        hidden = activate(activation, x @ gate_up[expert].T + (0 if gate_up_bias is None else gate_up_bias[expert]))
        y = hidden @ down[expert].T + (0 if down_bias is None else down_bias[expert])
        result = result + y * weights.double().where(ids == expert, 0).sum(-1, keepdim=True)
    return result
