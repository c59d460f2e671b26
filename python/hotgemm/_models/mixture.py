"""A layer's mixture of experts as one chain: the router's product, `route`, any shared expert, and `experts`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _routing
from .._experts import experts
from .._linear import Weight, linear
from .._quantized.weight import QuantizedWeight, as_stack
from .._route import route
from . import devices, families, writes
from .experts import Experts, HotgemmExperts
from .families import Norm
from .merged import Merged
from .sublayers import GatedMlp, Sublayer


class Mixture(Sublayer):
    def _plan(self, layer: Any, known: Sequence[Merged]) -> None:
        name = self.half.block
        block = self._take(layer, (name,), "MoeBlock", "MoE", "MLP")
        children = block._modules
        self._experts = children["experts"]
        self.router = self._take(layer, (name, "gate" if "gate" in children else "router"), "Router")
        if obstacle := self._obstacle():
            raise ValueError(obstacle)
        if vars(block).get("jitter_noise"):
            raise ValueError("it adds noise to its input in training")
        self._take(layer, (name, "experts"))
        if "act_fn" in self._experts._modules and self._experts.why_unchained() is None:
            self._take(layer, (name, "experts", "act_fn"))
        self._is_sigmoid = families.of(layer.original).score == "sigmoid"
        devices.finish_writes(self.router.weight.device)
        self._router_settled = writes.Settled(self.router.weight)

        shared = next((each for each in ("shared_expert", "shared_experts") if each in children), None)
        self._shared = None if shared is None else GatedMlp(self, layer, (name, shared), known)
        self._shared_gate = None
        self._stacks: list[tuple[QuantizedWeight, QuantizedWeight] | None] = [None, None]
        if self._shared is not None and "shared_expert_gate" in children:
            self._shared_gate = self._product(layer, [(name, "shared_expert_gate")])
            for index, weight in enumerate(self._shared_weights()):
                self._stacks[index] = (weight, as_stack(weight)) if isinstance(weight, QuantizedWeight) else None

        if why := self._experts.why_unchained():
            self.notes.append(why)
        if self.router.weight.dtype not in devices.SIXTEEN_BITS:
            self.notes.append("the router is in fp32, so PyTorch converts its input")

    def stands_for(self, layer: nn.Module) -> bool:
        if not super().stands_for(layer) or self._obstacle() is not None:
            return False
        if self._shared_gate is not None:
            for index, weight in enumerate(self._shared_weights()):
                pair = self._stacks[index]
                if isinstance(weight, QuantizedWeight) and (pair is None or pair[0] is not weight):
                    return False
        return True

    def is_constant(self) -> bool:
        is_constant: bool = self._experts.is_constant()
        return is_constant & self._router_settled.holds_for(self.router.weight) & super().is_constant()

    def _can_scale(self, scale: float) -> bool:
        return scale == 1 or self._shared is None

    def _run(
        self, x: Tensor, norm: Norm | None, residual: Tensor | None, scale: float, keywords: Any, is_constant: bool
    ) -> Tensor:
        if self._shared_gate is not None:
            residual = self._gated_shared_expert(x, norm, residual, is_constant)
        elif self._shared is not None:
            residual = self._shared(x, norm, residual, is_constant)
        ids, weights = self._route(self._logits(x, norm, is_constant), scale)
        y: Tensor = self._experts.multiply(
            x, ids, weights, rms_norm=norm, residual=residual, constant_weight=is_constant
        )
        return y

    def _logits(self, x: Tensor, norm: Norm | None, is_constant: bool) -> Tensor:
        weight, bias = self.router._parameters["weight"], self.router._parameters.get("bias")
        if weight.dtype is torch.float32:  # as DeepSeek-V3's may be, in a model of 16 bits
            x, norm = x.float(), None if norm is None else (norm[0].float(), norm[1])
        return linear(x, weight, bias, out_dtype=torch.float32, rms_norm=norm, constant_weight=is_constant)

    def _route(self, logits: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """A softmax over the chosen logits, as gpt-oss and Granite have it, equals a renormalized one over all."""
        router = self.router
        renormalize = router.__dict__.get("norm_topk_prob", True)
        if not self._is_sigmoid:
            return route(logits, router.top_k, renormalize=bool(renormalize), scale=scale)
        return route(
            logits,
            router.top_k,
            score="sigmoid",
            renormalize=bool(renormalize),
            bias=router.e_score_correction_bias,
            groups=(router.num_group, router.topk_group) if router.topk_group < router.num_group else None,
            scale=scale * router.routed_scaling_factor,
        )

    def _gated_shared_expert(self, x: Tensor, norm: Norm | None, residual: Tensor | None, is_constant: bool) -> Tensor:
        """Qwen weights it by a sigmoid, which makes it a mixture of one expert."""
        assert self._shared is not None and self._shared_gate is not None  # noqa: PT018
        gate = self._shared_gate.operands()
        logit = linear(x, *gate, out_dtype=torch.float32, rms_norm=norm, constant_weight=is_constant)
        gate_up, down = [self._as_stack(index, weight) for index, weight in enumerate(self._shared_weights())]
        return experts(
            x,
            gate_up,
            down,
            *route(logit, 1, score="sigmoid", renormalize=False),
            activation=self._shared.activation,
            rms_norm=norm,
            residual=residual,
            constant_weight=is_constant,
        )

    def _shared_weights(self) -> list[Weight]:
        assert self._shared is not None
        return [self._shared.gate_up.operands()[0], self._shared.down.operands()[0]]

    def _as_stack(self, index: int, weight: Weight) -> Weight:
        pair = self._stacks[index]
        return weight[None] if isinstance(weight, Tensor) or pair is None else pair[1]  # type: ignore[index]

    def _obstacle(self) -> str | None:
        module = self._experts
        if not isinstance(module, Experts):
            return (
                "its experts have an adapter" if hasattr(module, "base_layer") else "its experts are left as they were"
            )
        if writes.is_under_fsdp(module):
            return "FSDP manages its weights"
        if not module.runs_our_kernels() or (isinstance(module, HotgemmExperts) and not module.is_selected()):
            return "PyTorch runs its experts"
        weight = self.router._parameters.get("weight")
        if type(weight) is not nn.Parameter or weight.dtype not in _routing.KERNEL_DTYPES:
            return "its router's weight is no plain Parameter"
        return None
