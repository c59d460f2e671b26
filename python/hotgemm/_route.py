"""`route`."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from . import _options, _routing
from ._ops import binding, checks, nested

SCORES = {"softmax": 0, "sigmoid": 1}  # as in the C API
MAX_GROUPS = 32


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: tuple[int, int] | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's experts: the `top_k` largest of `score(logits) + bias`, best first, the lower id in a tie.

    Args:
        logits: `[..., E]`, of a floating-point dtype, with any strides. E is at most 1024.
        top_k: At most 32.
        score: Computed in fp32.
        renormalize: Divide a token's weights by their sum.
        bias: `[E]`. It sways the choice, and is no part of the weights.
        groups: `(count, kept)`, DeepSeek-V3's rule: the experts form `count` equal groups, at most 32, each worth the
            sum of its two best, and only the best `kept` groups compete.
        scale: Multiplies the weights last.

    Returns:
        The `ids` and `weights` for `experts`: `[..., top_k]`, in int32 and float32. A token's ids are distinct and in
        range, even for NaN.
    """
    if not isinstance(logits, Tensor):
        checks.tensors(logits=logits)
    if logits.is_nested:
        nested.refuse("logits")
    if not isinstance(score, str) or score not in SCORES:
        raise ValueError(f"hotgemm: score must be {' or '.join(SCORES)}, but is {score!r}")
    if not isinstance(top_k, int):
        raise TypeError(f"hotgemm: top_k must be an integer, but is {type(top_k).__name__}")
    if not isinstance(scale, (float, int)):
        raise TypeError(f"hotgemm: scale must be a number, but is {type(scale).__name__}")
    count, kept = (1, 1) if groups is None else _split_groups(groups)

    if _routing.is_on_gpu(logits) and logits.dtype in _routing.KERNEL_DTYPES and not _routing.needs_gradient(logits):
        if isinstance(bias, Tensor) and bias.requires_grad:
            bias = bias.detach()  # it has no gradient, since it only sways the choice
        flags = _options.flags(logits.dtype)
        return binding.route(logits, top_k, flags, SCORES[score], bool(renormalize), bias, count, kept, scale)

    _check(logits, top_k, bias, count, kept)
    scores = logits.float().softmax(-1) if score == "softmax" else logits.float().sigmoid()
    ids = _choose(scores.detach() if bias is None else (scores + bias).detach(), top_k, count, kept)
    weights = scores.gather(-1, ids)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)  # every sigmoid may have underflowed
    return ids.int(), weights * scale


def _split_groups(groups: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(groups, (tuple, list)) or len(groups) != 2 or not all(isinstance(each, int) for each in groups):
        raise TypeError(f"hotgemm: groups must be (count, kept), two integers, but is {groups!r}")
    count, kept = groups
    if not 1 <= kept <= count <= MAX_GROUPS:
        raise ValueError(f"hotgemm: groups must have 1 <= kept <= count <= {MAX_GROUPS}, but is {groups!r}")
    return count, kept


def _check(logits: Tensor, top_k: int, bias: Tensor | None, count: int, kept: int) -> None:
    checks.optional_tensors(bias=bias)
    checks.floating("logits", logits)
    if logits.dim() == 0:
        raise RuntimeError("hotgemm: logits must have shape [..., E], but has shape []")
    experts = logits.shape[-1]
    checks.expert_count("logits", experts)
    if experts % count:
        raise RuntimeError(f"hotgemm: {experts} experts do not form {count} equal groups")
    most = min(checks.MAX_TOP_K, experts // count * kept)
    if not 1 <= top_k <= most:
        raise RuntimeError(f"hotgemm: top_k must be between 1 and {most}, but is {top_k}")
    if bias is not None:
        checks.same_device("bias", bias, "logits", logits)
        checks.floating("bias", bias)
        checks.shape("bias", bias, (experts,))


def _choose(merits: Tensor, top_k: int, count: int, kept: int) -> Tensor:
    if kept == count:
        return _best(merits, top_k)
    size = merits.shape[-1] // count
    worths = merits.unflatten(-1, (count, size)).topk(min(2, size)).values.sum(-1)
    first_ids = _best(worths, kept).sort().values * size
    candidates = (first_ids.unsqueeze(-1) + torch.arange(size, device=merits.device)).flatten(-2)
    return candidates.gather(-1, _best(merits.gather(-1, candidates), top_k))


def _best(values: Tensor, count: int) -> Tensor:
    """Unlike `topk`, a stable sort settles ties. A NaN comes last."""
    return values.where(~values.isnan(), -torch.inf).sort(descending=True, stable=True).indices[..., :count]
