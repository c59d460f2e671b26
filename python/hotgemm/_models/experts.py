"""What a module of transformers' experts interface becomes, in 16 bits.

Such a module holds all of a layer's experts in two stacks, has flags that describe them, and is called with x, the ids
of each token's experts and their weights. It dispatches on the name in its config, for which hotgemm registers one.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _activations
from .._experts import experts
from .._grouped import grouped_linear
from .._linear import Weight
from .._ops import checks, unfused
from . import classes, families, layers, writes
from .families import Norm

IMPLEMENTATION = "hotgemm"

_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
_FALLBACK = "hotgemm_replaced"  # the attribute in which a module keeps the implementation that its config named before


class Operands(NamedTuple):
    gate_up: Weight  # [E, 2I, H], or [E, I, H] without a gate
    down: Weight  # [E, H, I]
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


class Experts(writes.Promising, classes.Derived):
    """What dense and quantized experts share."""

    config: Any
    has_gate: bool
    has_bias: bool
    is_transposed: bool
    is_concatenated: bool

    def runs_our_kernels(self) -> bool:
        raise NotImplementedError

    def operands(self) -> Operands:
        raise NotImplementedError

    def multiply(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        *,
        rms_norm: Norm | None = None,
        residual: Tensor | None = None,
        constant_weight: bool = False,
    ) -> Tensor:
        gate_up, down, gate_up_bias, down_bias = self.operands()
        if weights.dtype is not x.dtype:
            weights = weights.float()
        if (function := activation(self)) is not None:
            return experts(
                x,
                gate_up,
                down,
                ids,
                weights,
                activation=function,
                gate_up_bias=gate_up_bias,
                down_bias=down_bias,
                rms_norm=rms_norm,
                residual=residual,
                constant_weight=constant_weight,
                interleaved=self.has_gate and not self.is_concatenated,
            )
        # The module's own activation needs the first product's result, so the slots are sorted by expert here.
        rows = x if rms_norm is None else _normed(x, *rms_norm)
        sorted_ids, order = ids.flatten().sort()
        last_ids = torch.arange(down.shape[0], device=ids.device, dtype=ids.dtype)
        offsets = torch.searchsorted(sorted_ids, last_ids, right=True, out_int32=True)
        rows = rows.reshape(-1, x.shape[-1]).index_select(0, order // ids.shape[-1])
        inner = grouped_linear(rows, gate_up, offsets, gate_up_bias, constant_weight=constant_weight)
        own: Any = self._apply_gate if self.has_gate else self.act_fn
        results = grouped_linear(own(inner), down, offsets, down_bias, constant_weight=constant_weight)
        slots = torch.empty_like(results).index_copy_(0, order, results).view(*ids.shape, x.shape[-1])
        y = (slots * weights[..., None]).sum(-2)
        return (y if residual is None else y + residual).to(x.dtype)

    def why_unchained(self) -> str | None:
        """Why `multiply` runs PyTorch's operators between its two products."""
        if activation(self) is None:
            return "hotgemm does not know their activation, which stays transformers' own"
        return None

    def __setstate__(self, values: dict[str, Any]) -> None:
        super().__setstate__(values)
        _register()


class HotgemmExperts(Experts):
    """Runs hotgemm's kernels on its own Parameters while they are in 16 bits on a Hopper GPU and need no gradient."""

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.original.forward(self, *arguments, **keywords)

    def runs_our_kernels(self) -> bool:
        return all(layers.runs_our_kernels(self._parameters.get(name)) for name in stack_names(self))

    def is_selected(self) -> bool:
        return bool(self.config._experts_implementation == IMPLEMENTATION)

    def weights(self) -> list[Tensor]:
        stacks = [self._parameters.get(name) for name in stack_names(self)]
        return [each for each in stacks if type(each) is nn.Parameter]

    def operands(self) -> Operands:
        first, second = self.weights()
        if self.is_transposed:
            first, second = first.mT, second.mT
        return Operands(first, second, *biases(self))

    def restore(self) -> None:
        vars(self).pop("settled", None)
        classes.change(self, self.original)


def is_experts(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in _FLAGS) and "config" in vars(module)


def obstacle(module: Any) -> str | None:
    """Why hotgemm cannot take a module for which `is_experts` holds."""
    kind = module.original if isinstance(module, Experts) else type(module)
    if not kind.__module__.startswith("transformers.models."):
        return f"a {kind.__name__}, which may compute something else than transformers' experts"
    if getattr(module, "has_post_expert_norm", False):
        return "a norm follows each expert"
    if {name for name, _ in module.named_parameters(recurse=False)} != set(parameter_names(module)):
        return "its weights are not the two stacks of transformers' experts interface"
    top_k = getattr(module.config, "num_experts_per_tok", None)
    if module.down_proj.shape[0] > checks.MAX_EXPERTS or (isinstance(top_k, int) and top_k > checks.MAX_TOP_K):
        return f"hotgemm takes at most {checks.MAX_EXPERTS} experts, and {checks.MAX_TOP_K} for each token"
    return None


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def parameter_names(module: Any) -> list[str]:
    return [name + suffix for name in stack_names(module) for suffix in ("", "_bias")[: 1 + module.has_bias]]


def biases(module: Any) -> tuple[Tensor | None, Tensor | None]:
    if not module.has_bias:
        return None, None
    first, second = stack_names(module)
    return getattr(module, f"{first}_bias"), getattr(module, f"{second}_bias")


def activation(module: Any) -> _activations.Activation | None:
    """None if hotgemm does not know it. The flags don't tell: many families have an `_apply_gate` of their own."""
    if "_apply_gate" in module.__dict__:
        return None
    gate = _gate_name(type(module))
    if gate == "GptOssExperts._apply_gate":
        return _activations.ClampedSwiGLU(module.limit, module.alpha, 1.0)
    function = module._modules.get("act_fn")
    if function is None or gate != "_default_apply_gate" or writes.has_hooks(function):
        return None
    return families.gated_activation(function) if module.has_gate else families.activation(function)


def _normed(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """PyTorch's own RMS norm is one kernel, but only if x and the gain have the same dtype."""
    return F.rms_norm(x, x.shape[-1:], gain, eps) if gain.dtype is x.dtype else unfused.rms_norm(x, gain, eps)


def _gate_name(kind: Any) -> str:
    return str(kind._apply_gate.__qualname__)


# Dynamo must call it: when PyTorch 2.11 traces a function's `__qualname__`, the class is missing from it.
_gate_name._dynamo_marked_constant = True  # type: ignore[attr-defined]


def take(module: nn.Module) -> None:
    _register()
    if not isinstance(module, Experts):
        classes.change(module, classes.derive(HotgemmExperts, type(module)))
    assert isinstance(module, Experts)
    module.settle()


def select(model: nn.Module) -> None:
    """Makes the configs of the experts that were taken name hotgemm. All experts with such a config then come here."""
    modules: list[Any] = list(filter(is_experts, model.modules()))
    configs = {id(each.config): each.config for each in modules if isinstance(each, HotgemmExperts)}
    for module in modules:
        if id(module.config) in configs and module.config._experts_implementation != IMPLEMENTATION:
            vars(module)[_FALLBACK] = module.config._experts_implementation
    for config in configs.values():
        config._experts_implementation_internal = IMPLEMENTATION  # the public name would set every sub-config too


def deselect(model: nn.Module) -> None:
    for module in filter(is_experts, model.modules()):
        config: Any = module.config
        if _FALLBACK in vars(module):
            replaced = vars(module).pop(_FALLBACK)
            if config._experts_implementation == IMPLEMENTATION:
                config._experts_implementation_internal = replaced


def _register() -> None:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    x, ids, weights = hidden_states, top_k_index, top_k_weights
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in (x, weights, *module.parameters()))
    is_ours = isinstance(module, HotgemmExperts) and module.runs_our_kernels()
    if is_ours and not needs_gradient and x.dtype is module.weights()[0].dtype:
        return module.multiply(x, ids, weights, constant_weight=module.may_promise())

    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    name = module.__dict__.get(_FALLBACK, "grouped_mm")
    if name == "grouped_mm" and x.is_cuda and not needs_gradient and ids.numel() <= module.down_proj.shape[0]:
        name = "batched_mm"  # as `generate` would have switched it for decoding, had it found that name
    if name in ("eager", None):
        kind: Any = module.original if isinstance(module, Experts) else type(module)
        return kind.forward.__wrapped__(module, x, ids, weights)
    return ALL_EXPERTS_FUNCTIONS[name](module, x, ids, weights)
