"""Decoder layers that run their halves as sublayers, and the final norm folded into `lm_head`.

Each fused module keeps its children, and calls them whenever the fused way could be told apart from that: for a
gradient, a hook, or a child that was replaced. No `forward` merges: another library may own the Parameters.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._linear import linear
from . import classes, devices, families, writes
from .layers import HotgemmLinear, QuantizedLinear
from .merged import Merged, give_own_memory, is_view, separate
from .mixture import Mixture
from .snapshot import Snapshot
from .stored import Storing
from .sublayers import Attention, FeedForward, Half, Sublayer

_RECORDED_IN_A_LAYER = ("output_attentions", "output_router_logits")


class _Plan(NamedTuple):
    """A layer's two halves, and the sublayer for each that has one."""

    halves: tuple[Half, Half]
    attention: Sublayer | None
    feed_forward: Sublayer | None
    config: Any
    has_more_steps: bool

    def sublayers(self) -> list[Sublayer]:
        return [each for each in (self.attention, self.feed_forward) if each is not None]

    def has_four_products(self) -> bool:
        """Latent and linear attention have more."""
        children = self.parts()[0]._modules
        return self.halves[0].block == "self_attn" and "kv_b_proj" not in children

    def parts(self) -> list[nn.Module]:
        return [part for sublayer in self.sublayers() for _, part in sublayer.parts]


class _Verdict(NamedTuple):
    """The sublayers that a call may use, and whether it may promise `constant_weight`."""

    attention: Sublayer | None
    feed_forward: Sublayer | None
    is_constant: bool
    may_be_recorded: bool  # whether transformers has left a hook on a part, to record its output on request


_UNFUSED = _Verdict(None, None, False, False)


class FusedLayer(classes.Derived):
    plan: _Plan | None = None
    why_unfused: Sequence[str] = ()  # for each half, or step of one, that is transformers' own
    _last: tuple[Snapshot, _Verdict] | None = None  # holds for as long as its snapshot does

    def forward(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        attention, feed_forward, is_constant, _ = self._decide(hidden_states, arguments, keywords)
        if attention is None and feed_forward is None:
            return self.original.forward(self, hidden_states, *arguments, **keywords)
        assert self.plan is not None
        if self.plan.has_more_steps:
            children: dict[str, Any] = {}
            for sublayer in (attention, feed_forward):
                children |= {} if sublayer is None else sublayer.stand_ins(is_constant)
            return self.original.forward(classes.StandIn(self, children), hidden_states, *arguments, **keywords)
        first, second = self.plan.halves
        keywords = _for_attention(first, keywords)
        # A gain that has to be computed would otherwise come between two of our kernels.
        second_norm = None if feed_forward is None else feed_forward.norm()
        if attention is None:
            x = first(self, hidden_states, keywords)
        else:
            x = attention(self, hidden_states, attention.norm(), keywords, is_constant)
        return second(self, x, None) if feed_forward is None else feed_forward(self, x, second_norm, None, is_constant)

    @property
    def merged(self) -> list[Merged] | None:
        if self.plan is None:
            return None
        return [merged for sublayer in self.plan.sublayers() for _, merged in sublayer.merged]

    def merge(self) -> None:
        """Makes the sublayers anew, for the modules and weights that the layer has now."""
        family, known = families.of(self.original), self.merged or []
        first = Half(self, ("self_attn", "linear_attn"), family.attention)
        second = Half(self, ("mlp", "block_sparse_moe"), family.feed_forward)
        has_experts = "experts" in getattr(self._modules.get(second.block), "_modules", ())
        self.release()
        reasons: list[str] = []

        def attempt(kind: Callable[..., Sublayer], half: Half) -> Sublayer | None:
            try:
                sublayer = kind(self, half, known)
            except ValueError as error:
                reasons.append(f"{half.block}: {error}")
                return None
            reasons.extend(f"{half.block}: {note}" for note in sublayer.notes)
            return sublayer

        config = next((vars(each)["config"] for each in self.modules() if "config" in vars(each)), None)
        attention, feed_forward = attempt(Attention, first), attempt(Mixture if has_experts else FeedForward, second)
        plan = _Plan((first, second), attention, feed_forward, config, family.has_more_steps)
        self.plan, self.why_unfused = plan if plan.sublayers() else None, reasons
        in_use = {projection for each in self.merged or () for projection in each.projections}
        for module in self.modules():  # called alone, each would compute the whole merged product
            is_merged = isinstance(module, QuantizedLinear) and module.is_merged
            if is_merged and module not in in_use and not writes.is_under_fsdp(module):
                separate(module)

    def release(self) -> None:
        """Lets go of all weights, so that those which are replaced can be freed."""
        self.plan = self._last = None

    def separate(self) -> None:
        self.release()
        for module in self.modules():
            if isinstance(module, nn.Linear) and not writes.is_under_fsdp(module):
                separate(module)

    def _decide(self, x: Tensor, arguments: Sequence[Any], keywords: dict[str, Any]) -> _Verdict:
        is_eager = not torch.compiler.is_compiling()
        if is_eager and writes.has_pre_hooks(self):
            self._last = None
        last = self._last if is_eager else None
        if last is not None and not last[0].holds_for(self):
            last = self._last = None
        may_remember = last is None and is_eager and self._look_over(x.device)
        plan = self.plan
        if plan is None or (arguments and not plan.has_more_steps):
            return _UNFUSED
        if _needs_gradient(self, x) or devices.needs_narrowing(x) or writes.has_global_hooks():
            return _UNFUSED
        if (last is None or last[1].may_be_recorded) and _is_asked_for(_RECORDED_IN_A_LAYER, plan.config, keywords):
            return _UNFUSED
        return self._examine(plan, may_remember) if last is None else last[1]

    def _look_over(self, device: torch.device) -> bool:
        """Deals with what other libraries have done to the layer, and tells whether a verdict can outlast the call."""
        moved = [each.follow_buffers(device) for each in self.modules() if isinstance(each, Storing)]
        if any(moved):
            self.merge()
        if self.plan is not None and (
            any(map(writes.is_under_fsdp, self.plan.parts())) or any(each.is_abandoned() for each in self.merged or ())
        ):
            self.release()  # sharding and offloading would save no memory while the merged weights stayed
        if any(map(writes.has_pre_hooks, [self, *self.children()])):
            for module in self.modules():  # a hook may write a weight through its `data`, which leaves no trace
                if isinstance(module, writes.Promising):
                    module.suspect()
            return False
        return True

    def _examine(self, plan: _Plan, may_remember: bool) -> _Verdict:
        both = (plan.attention, plan.feed_forward)
        attention, feed_forward = [each if each is not None and each.stands_for(self) else None for each in both]
        usable = [each for each in (attention, feed_forward) if each is not None]
        is_constant = all([each.is_constant() for each in usable])  # noqa: C419  (each must see its write)
        if may_remember and (snapshot := Snapshot.of(self, plan.parts())):
            # A write holds back only the first call after it, so later calls get a second answer.
            stays_constant = all(each.is_constant() for each in usable)
            may_be_recorded = any(part._forward_hooks for part in plan.parts())
            self._last = snapshot, _Verdict(attention, feed_forward, stays_constant, may_be_recorded)
        return _Verdict(attention, feed_forward, is_constant, False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> FusedLayer:
        self._last = None
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.merge()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "plan": None, "_last": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, values: dict[str, Any]) -> None:
        older = ("merged", "why_unmerged")
        super().__setstate__({key: values[key] for key in values if key not in older})  # type: ignore[no-untyped-call]
        for module in self.modules():
            if isinstance(module, (HotgemmLinear, QuantizedLinear)):
                give_own_memory(module, is_view)  # older pickles hold merged projections as views
        self.merge()


class FusedHead(classes.Derived):
    model: Any
    lm_head: Any

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if _is_asked_for(("output_hidden_states", *_RECORDED_IN_A_LAYER), self.config, keywords) or not self.can_fuse():
            return self.original.forward(self, *arguments, **keywords)
        base = classes.StandIn(self.model, {"norm": classes.unchanged})
        children: dict[str, Any] = {"model": functools.partial(type(self.model).forward, base), "lm_head": self.logits}
        return self.original.forward(classes.StandIn(self, children), *arguments, **keywords)

    def logits(self, x: Tensor) -> Any:
        """The final norm and `lm_head` as one product."""
        head, norm = self.lm_head, self.model.norm
        if devices.needs_narrowing(x) or (isinstance(head, QuantizedLinear) and head.stored.device != x.device):
            return head(norm(x))
        return linear(x, *head.operands(), rms_norm=families.rms_norm(norm), constant_weight=head.is_constant())

    def can_fuse(self) -> bool:
        is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in self.parameters())
        if is_trained or writes.has_global_hooks():
            return False
        return head_obstacle(self) is None and self.lm_head.runs_our_kernels()


def head_obstacle(model: Any) -> str | None:
    base, head = model.model, model.lm_head
    if not families.is_a(base, "Model") or not families.is_a(base.norm, "RMSNorm"):
        return "the model's last norm is no RMS norm that hotgemm knows"
    if type(head) is not HotgemmLinear and (type(head) is not QuantizedLinear or head.rms_norm is not None):
        return "lm_head is left as it was, or has a norm of its own"
    if writes.is_under_fsdp(head):
        return "FSDP manages its weights"
    # A device_map's hooks count too, since the last layer may be on another device than lm_head.
    if any(writes.has_hooks(each) or "forward" in each.__dict__ for each in (base, base.norm, head)):
        return "a part of the model has a hook"
    return None


def fuse(module: Any) -> None:
    """Takes a decoder layer or a causal language model of a known family."""
    if not isinstance(module, classes.Derived):
        classes.change(module, classes.derive(_ours(type(module)), type(module)))
        if isinstance(module, FusedLayer):
            module.register_load_state_dict_post_hook(_merge_after_loading)  # type: ignore[no-untyped-call]
    if isinstance(module, FusedLayer):
        module.merge()


def unfuse(module: FusedLayer | FusedHead) -> None:
    if isinstance(module, FusedLayer):
        module.separate()
        for name in ("plan", "why_unfused", "_last"):
            vars(module).pop(name, None)
        hooks = module._load_state_dict_post_hooks
        for key in [key for key, hook in hooks.items() if hook is _merge_after_loading]:
            del hooks[key]
    classes.change(module, module.original)


def _ours(original: type[nn.Module]) -> type[classes.Derived]:
    return FusedLayer if original.__name__.endswith("DecoderLayer") else FusedHead


def _blank(original: Any) -> nn.Module:
    """Pickles of version 0.1 name it."""
    return classes.blank(_ours(original), original)


def _merge_after_loading(layer: FusedLayer, incompatible_keys: object) -> None:
    layer.merge()


def _for_attention(half: Half, keywords: dict[str, Any]) -> dict[str, Any]:
    """What transformers' layer would pass on."""
    if half.block == "self_attn":
        return {"attention_mask": None, **keywords}
    passed = {key: value for key, value in keywords.items() if key not in ("position_embeddings", "position_ids")}
    if "past_key_values" in passed:
        passed["cache_params"] = passed.pop("past_key_values")
    return passed


def _is_asked_for(outputs: Sequence[str], config: Any, keywords: dict[str, Any]) -> bool:
    for output in outputs:
        asked = keywords.get(output)
        if (asked is not None and asked is not False) or getattr(config, output, False):
            return True
    return False


def _needs_gradient(module: nn.Module, x: Tensor) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or any(each.requires_grad for each in module.parameters()))
