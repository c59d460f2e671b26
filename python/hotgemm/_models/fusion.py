"""A decoder layer as four products around transformers' own attention, and the final norm folded into `lm_head`.

Each fused module keeps its children, and runs its original `forward` whenever the fused one could be told apart from
it: for a gradient, a hook, or a child that was replaced. No `forward` merges: another library may own the Parameters.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from . import devices, families, writes
from .layers import HotgemmLinear, Norm, Projection, QuantizedLinear
from .merged import Merged, give_own_memory, is_view, separate


class Fused(nn.Module):
    """The first base of a class that `fuse` makes. The second is `original`."""

    original: ClassVar[type[nn.Module]]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Pickle could not find a class that was made at run time.
        return _blank, (self.original,), self.__getstate__()  # type: ignore[no-untyped-call]


class FusedLayer(Fused):
    self_attn: Any
    mlp: Any
    merged: tuple[Merged, Merged] | None = None
    why_unmerged: str | None = None

    def forward(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        attention, mlp = self.self_attn, self.mlp
        if writes.has_pre_hooks(self) or writes.has_pre_hooks(attention) or writes.has_pre_hooks(mlp):
            self._suspect_writes()
        if arguments or not self._can_fuse(hidden_states, keywords):
            self._release_abandoned()
            return self.original.forward(self, hidden_states, *arguments, **keywords)
        assert self.merged is not None
        qkv, gate_up = self.merged

        q, k, v = qkv(hidden_states, _norm(self.input_layernorm)).split(qkv.widths, dim=-1)
        around_attention = _StandIn(
            attention,
            q_proj=lambda _: q,
            k_proj=lambda _: k,
            v_proj=lambda _: v,
            attn_sub_norm=_unchanged,
            o_proj=lambda y: attention.o_proj.fused(
                y, rms_norm=_sub_norm(attention, "attn_sub_norm"), residual=hidden_states
            ),
        )
        x, _ = type(attention).forward(around_attention, hidden_states, **{"attention_mask": None, **keywords})
        inner = gate_up(x, _norm(self.post_attention_layernorm), families.gated_activation(mlp.act_fn))
        return mlp.down_proj.fused(inner, rms_norm=_sub_norm(mlp, "ffn_sub_norm"), residual=x)

    def merge(self) -> None:
        """Makes the merged weights stand for the projections, if they no longer do."""
        self.why_unmerged = layer_obstacle(self)
        if self.why_unmerged is None and self._is_merged(projections(self)):
            return
        self.merged = None
        if self.why_unmerged is None and all(each.runs_our_kernels() for each in projections(self)):
            try:
                q, k, v, _, gate, up, _ = projections(self)
                self.merged = Merged([q, k, v]), Merged([gate, up])
            except ValueError as error:
                self.why_unmerged = str(error)
                self.separate()

    def separate(self) -> None:
        self.merged = None
        for module in self.modules():
            if isinstance(module, nn.Linear) and not writes.is_under_fsdp(module):
                separate(module)

    def _is_merged(self, linears: list[Projection]) -> bool:
        q, k, v, _, gate, up, _ = linears
        merged = self.merged
        return merged is not None and merged[0].stands_for([q, k, v]) and merged[1].stands_for([gate, up])

    def _can_fuse(self, x: Tensor, keywords: dict[str, Any]) -> bool:
        if self.merged is None or _needs_gradient(self, x) or devices.needs_narrowing(x) or writes.has_global_hooks():
            return False
        if layer_obstacle(self) is not None or _is_asked_for("output_attentions", self.self_attn, keywords):
            return False
        linears = projections(self)
        return all(each.runs_our_kernels() for each in linears) and self._is_merged(linears)

    def _suspect_writes(self) -> None:
        """A hook may write a weight through its `data`, which leaves no trace."""
        if not torch.compiler.is_compiling():
            for module in self.modules():
                if isinstance(module, (HotgemmLinear, QuantizedLinear)) and module.settled is not None:
                    module.settled.suspect()

    def _release_abandoned(self) -> None:
        """Sharding and offloading would save no memory while the merged weights stayed."""
        if not torch.compiler.is_compiling() and any(each.is_abandoned() for each in self.merged or ()):
            self.merged = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> FusedLayer:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.merge()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "merged": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, values: dict[str, Any]) -> None:
        super().__setstate__(values)  # type: ignore[no-untyped-call]
        for module in self.modules():
            if isinstance(module, (HotgemmLinear, QuantizedLinear)):
                give_own_memory(module, is_view)  # older pickles hold merged projections as views
        self.merge()


class FusedHead(Fused):
    model: Any
    lm_head: Any

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        records = any(_is_asked_for(name, self, keywords) for name in ("output_hidden_states", "output_attentions"))
        if records or not self.can_fuse():
            return self.original.forward(self, *arguments, **keywords)
        without_norm = functools.partial(type(self.model).forward, _StandIn(self.model, norm=_unchanged))
        return self.original.forward(_StandIn(self, model=without_norm, lm_head=self.logits), *arguments, **keywords)

    def logits(self, x: Tensor) -> Any:
        """From the last layer's output."""
        if devices.needs_narrowing(x):
            return self.lm_head(self.model.norm(x))
        return self.lm_head.fused(x, rms_norm=_norm(self.model.norm))

    def can_fuse(self) -> bool:
        is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in self.parameters())
        if is_trained or writes.has_global_hooks():
            return False
        return head_obstacle(self) is None and self.lm_head.runs_our_kernels()


def layer_obstacle(layer: Any) -> str | None:
    attention, mlp = layer.self_attn, layer.mlp
    if families.role(attention) != "Attention" or families.role(mlp) != "MLP":
        return "its attention or its MLP was replaced"
    if families.gated_activation(mlp.act_fn) is None:
        return "hotgemm has no gated form of its activation"
    if _is_watched(attention):
        return "its attention has a hook"
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    if "ffn_sub_norm" in mlp._modules:
        norms += [attention.attn_sub_norm, mlp.ffn_sub_norm]
    return _obstacle(projections(layer), norms, [mlp, mlp.act_fn])


def head_obstacle(model: Any) -> str | None:
    if families.role(model.model) != "Model":
        return "its base model was replaced"
    return _obstacle([model.lm_head], [model.model.norm], [model.model])


def projections(layer: Any) -> list[Projection]:
    # Every eager call asks for these, and Module.__getattr__ takes a microsecond for each.
    attention, mlp = layer._modules["self_attn"]._modules, layer._modules["mlp"]._modules
    q, k, v, o = attention["q_proj"], attention["k_proj"], attention["v_proj"], attention["o_proj"]
    return [q, k, v, o, mlp["gate_proj"], mlp["up_proj"], mlp["down_proj"]]


def fuse(module: Any) -> None:
    """Takes a decoder layer or a causal language model of a known family."""
    if not isinstance(module, Fused):
        module.__class__ = _fused_class(module.__class__)
        if isinstance(module, FusedLayer):
            module.register_load_state_dict_post_hook(_merge_after_loading)  # type: ignore[no-untyped-call]
    if isinstance(module, FusedLayer):
        module.merge()


def unfuse(module: Fused) -> None:
    if isinstance(module, FusedLayer):
        module.separate()
        vars(module).pop("merged", None)
        vars(module).pop("why_unmerged", None)
        hooks = module._load_state_dict_post_hooks
        for key in [key for key, hook in hooks.items() if hook is _merge_after_loading]:
            del hooks[key]
    module.__class__ = module.original  # type: ignore[assignment]


class _StandIn:
    """A module with some children replaced, on which its class's own `forward` can run without changing the module."""

    def __init__(self, module: nn.Module, **children: Callable[..., Any]) -> None:
        self._module, self._children = module, children

    def __getattr__(self, name: str) -> Any:
        return self._children[name] if name in self._children else getattr(self._module, name)


@functools.cache
def _fused_class(original: type[nn.Module]) -> type[nn.Module]:
    """transformers goes by a class's name and module, and by the signature of `forward`, so all three are kept."""
    base = FusedLayer if original.__name__.endswith("DecoderLayer") else FusedHead

    @functools.wraps(original.forward)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        # A hook that has kept this method may call it after `restore`.
        return (base if isinstance(self, base) else original).forward(self, *arguments, **keywords)

    members = {"original": original, "forward": forward, "__module__": original.__module__, "__doc__": original.__doc__}
    return type(original.__name__, (base, original), members)


def _blank(original: Any) -> nn.Module:
    return object.__new__(_fused_class(original))


def _merge_after_loading(layer: FusedLayer, incompatible_keys: object) -> None:
    layer.merge()


def _obstacle(linears: list[Any], norms: list[nn.Module], others: list[nn.Module]) -> str | None:
    """Why these modules must be called one by one."""
    for each in linears:
        if type(each) is not HotgemmLinear and type(each) is not QuantizedLinear:
            return "a projection is left as it was"
        if type(each) is QuantizedLinear and each.rms_norm is not None:
            return "a projection has a norm of its own"
        if writes.is_under_fsdp(each):
            return "FSDP manages its weights"
    if any(families.role(each) != "RMSNorm" for each in norms):
        return "a norm was replaced"
    if any(writes.has_hooks(each) for each in linears + norms + others):
        return "a part of it has a hook"
    return None


def _is_watched(attention: nn.Module) -> bool:
    """The hook that transformers leaves after any `output_hidden_states` acts only under `output_attentions`."""
    foreign = any(
        getattr(hook, "__name__", "") != "output_capturing_hook" for hook in attention._forward_hooks.values()
    )
    return foreign or writes.has_pre_hooks(attention)


def _is_asked_for(output: str, module: Any, keywords: dict[str, Any]) -> bool:
    asked = keywords.get(output)
    return (asked is not None and asked is not False) or bool(getattr(module.config, output, False))


def _needs_gradient(module: nn.Module, x: Tensor) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or any(each.requires_grad for each in module.parameters()))


def _norm(module: Any) -> Norm:
    return module.weight, module.variance_epsilon


def _sub_norm(module: nn.Module, name: str) -> Norm | None:
    return _norm(getattr(module, name)) if name in module._modules else None


def _unchanged(x: Tensor) -> Tensor:
    return x
