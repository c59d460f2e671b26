"""`accelerate` and `restore`."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from .._quantized.formats import Format
from . import classes, devices, experts, families, fusion, inventory, layers, quantization, writes
from .experts import Experts, HotgemmExperts
from .fusion import FusedHead, FusedLayer
from .layers import DenseLayer, Layer, QuantizedLinear
from .mixture import Mixture
from .quantization import DEFAULT_GROUP_SIZE, Recipe
from .quantized_experts import QuantizedExperts
from .report import Report
from .stored import Storing

_LINEAR_KINDS = ("Linear", "Linear4bit", "Linear8bitLt", "Conv1D")  # others that the report should mention


def accelerate(
    model: nn.Module,
    *,
    quantize: Format | None = None,
    group_size: int | None = DEFAULT_GROUP_SIZE,
    skip: Iterable[str] | None = None,
) -> Report:
    """Moves a model's linear layers and experts to hotgemm, in place, and returns a printable report.

    In the families of transformers that docs/models.md lists, it also merges projections and fuses norms, activations,
    routers and residuals. Call it again after giving a layer another weight.

    Args:
        model: Any module. A second call takes up what has changed since the first.
        quantize: A format of `hotgemm.quantize`, for all but output layers, routers and tied weights. It cannot be
            undone.
        group_size: As for `hotgemm.quantize`.
        skip: Modules that are not to be quantized, by any part of their names: `["down_proj", "layers.0", "vis*"]`.
    """
    _check_model(model)
    return apply(model, Recipe.checked(quantize, group_size, skip))


def apply(model: nn.Module, recipe: Recipe | None) -> Report:
    report = Report(bytes_before=inventory.total(list(inventory.items(model))))
    taken = takeable(model, report)
    kept = {} if recipe is None else _quantize(model, list(taken.values()), recipe)
    for module in taken.values():
        (experts.take if experts.is_experts(module) else layers.take)(module)
    experts.select(model)
    for name, module in taken.items():
        _describe(report, name, module, kept.get(module))

    tied = quantization.tied_modules(model)
    for name, module in model.named_modules():
        if families.is_a(module, "DecoderLayer"):
            _fuse_layer(report, name, module, tied)
        elif families.is_a(module, "ForCausalLM"):
            _fuse_head(report, name, module)
        elif families.is_any_layer(module):
            report.left[name] = f"not fused, as hotgemm does not know {type(module).__name__}"

    if "transformers.modeling_utils" in sys.modules and any(isinstance(each, Storing) for each in model.modules()):
        from . import quantizer

        quantizer.mark_quantized(model)
    for device in {parameter.device for parameter in model.parameters()}:
        devices.finish_writes(device)
    _count(report, model)
    return report


def restore(model: nn.Module) -> Report:
    """Undoes `accelerate`, in place, and returns a printable report. Quantized layers stay quantized."""
    _check_model(model)
    report = Report(bytes_before=inventory.total(list(inventory.items(model))))
    for name, module in model.named_modules():
        if isinstance(module, Storing):
            report.left[name] = "quantized, and the original weight is gone"
        elif isinstance(module, classes.Derived) and classes.is_derived_further(module):
            report.left[name] = "another library, such as FSDP, has derived its class from ours"
        elif isinstance(module, (FusedLayer, FusedHead)):
            fusion.unfuse(module)
            report.changed[name] = "no longer fused"
        elif isinstance(module, HotgemmExperts):
            module.restore()
            report.changed[name] = "transformers' experts again"
        elif isinstance(module, DenseLayer) and layers.is_linear(module):
            kind = module.original
            module.restore()
            report.changed[name] = f"{'nn.Linear' if kind is nn.Linear else kind.__name__} again"
    experts.deselect(model)
    report.bytes_after, report.share = _shares(model, list(inventory.items(model)))
    return report


def takeable(model: nn.Module, report: Report) -> dict[str, nn.Module]:
    """The linear layers and experts that hotgemm can run, by name. The others are entered in the report."""
    read_directly, found = _read_directly(model), {}
    for name, module in model.named_modules():
        is_layer = isinstance(module, nn.Linear) or type(module).__name__.endswith(_LINEAR_KINDS)
        if (is_layer and not hasattr(module, "base_layer")) or experts.is_experts(module):
            obstacle = None if isinstance(module, Storing) else read_directly.get(module) or _obstacle(module)
            if obstacle is None:
                found[name] = module
            else:
                report.left[name] = obstacle
    return found


def share_left(model: nn.Module) -> float:
    """The share of the matrices' bytes that PyTorch runs. Our layers on the CPU don't count: they may yet be moved."""
    matrices = [each for each in inventory.items(model) if each.is_matrix and not each.is_table]
    ours = _running(model)
    ours |= {each for each in model.modules() if isinstance(each, (Layer, Experts)) and each.weights()[0].is_cpu}
    return inventory.total([each for each in matrices if each.module not in ours]) / max(inventory.total(matrices), 1)


def _running(model: nn.Module) -> set[nn.Module]:
    """The modules whose weights hotgemm runs."""
    modules = {each for each in model.modules() if isinstance(each, (Layer, Experts)) and each.runs_our_kernels()}
    plans = (each.plan for each in model.modules() if isinstance(each, FusedLayer) and each.plan is not None)
    return modules | {plan.feed_forward.router for plan in plans if isinstance(plan.feed_forward, Mixture)}


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"hotgemm: model must be a torch.nn.Module, but is {type(model).__name__}")


def _read_directly(model: nn.Module) -> dict[nn.Module, str]:
    """The modules whose parents use their weights, each with the reason to leave it."""
    reasons: dict[nn.Module, str] = {}
    for parent in model.modules():
        if isinstance(parent, (nn.TransformerEncoderLayer, nn.MultiheadAttention)):
            reasons |= dict.fromkeys(parent.children(), f"nn.{type(parent).__name__} reads its weight directly")
        elif isinstance(base := getattr(parent, "base_layer", None), nn.Module):
            own = (each for child in parent.children() if child is not base for each in child.modules())
            reasons |= dict.fromkeys(own, "an adapter's own matrix, such as LoRA's")
            if experts.is_experts(base):
                reasons[base] = "an adapter, such as LoRA, adds to its stacks"
    return reasons


def _obstacle(module: nn.Module) -> str | None:
    if experts.is_experts(module):
        if obstacle := experts.obstacle(module):
            return obstacle
    elif not layers.is_linear(module):
        return f"a {type(module).__name__}, not a plain nn.Linear"
    if writes.has_hooks(module):
        return "has a hook, as for offloading"
    if writes.is_under_fsdp(module):
        return "FSDP manages its weight"
    for name in quantization.weight_names(module):
        if type(weight := getattr(module, name)) is not nn.Parameter:
            return f"its weight is a {type(weight).__name__}"
    return None


def _quantize(model: nn.Module, modules: list[nn.Module], recipe: Recipe) -> dict[nn.Module, str]:
    """Quantizes those of the modules that the recipe allows, and returns why each other one keeps its weight."""
    kept, chosen = recipe.exempt(model), []
    for module in modules:
        if isinstance(module, Storing) or module in kept:
            continue
        is_meta = any(each.is_meta for each in module.parameters())
        if obstacle := "its weight is on the meta device" if is_meta else recipe.obstacle(module):
            kept[module] = obstacle
        else:
            chosen.append(module)
    if not chosen:
        return kept
    first = quantization.weight_names(chosen[0])[0]
    recipe.warn_of_ruin(chosen[0], first, getattr(chosen[0], first))
    for layer in model.modules():
        if isinstance(layer, FusedLayer):
            layer.release()
    for module in chosen:
        names = quantization.weight_names(module)
        quantization.install(module, {name: recipe.round(module, name, getattr(module, name)) for name in names})
    return kept


def _describe(report: Report, name: str, module: Any, kept_because: str | None) -> None:
    why = module.why_unchained() if isinstance(module, Experts) else None
    notes = f"; {why}" if why else ""
    if isinstance(module, (QuantizedLinear, QuantizedExperts)):
        formats = module.stored.format if isinstance(module, QuantizedLinear) else module.formats()
        report.changed[name] = f"runs hotgemm in {formats}{notes}"
        return
    kept = f"; not quantized, as {kept_because}" if kept_because else ""
    if module.runs_our_kernels():
        report.changed[name] = f"runs hotgemm{kept}{notes}"
    else:
        weight = module.weights()[0]
        where = f"{str(weight.dtype).removeprefix('torch.')} on {weight.device}"
        report.left[name] = f"in {where}, so PyTorch runs it until it is in 16 bits on a Hopper GPU{kept}"


def _fuse_layer(report: Report, name: str, layer: nn.Module, tied: set[nn.Module]) -> None:
    is_tied = any(isinstance(each, nn.Linear) and each in tied for each in layer.modules())
    if is_tied or writes.has_own_forward(layer):
        if isinstance(layer, FusedLayer):
            fusion.unfuse(layer)
        report.left[name] = f"not fused, as {quantization.TIED if is_tied else 'it has a forward of its own'}"
        return
    fusion.fuse(layer)
    assert isinstance(layer, FusedLayer)
    reasons = "; ".join(layer.why_unfused)
    if layer.plan is None:
        report.left[name] = f"not fused ({reasons})"
    elif reasons:
        report.changed[name], report.left[name] = "partly fused", f"partly unfused ({reasons})"
    elif isinstance(layer.plan.feed_forward, Mixture):
        report.changed[name] = "fused, with its router and experts"
    else:
        report.changed[name] = "fused into four products" if layer.plan.has_four_products() else "fused"


def _fuse_head(report: Report, name: str, model: nn.Module) -> None:
    norm = f"{name}.model.norm".removeprefix(".")
    obstacle = "the model has a forward of its own" if "forward" in vars(model) else fusion.head_obstacle(model)
    if obstacle is None:
        fusion.fuse(model)
        assert isinstance(model, FusedHead)
        if model.lm_head.runs_our_kernels():
            report.changed[norm] = "folded into lm_head"
            return
    report.left[norm] = f"not fused, as {obstacle or 'PyTorch runs lm_head'}"


def _count(report: Report, model: nn.Module) -> None:
    """Adds the figures, and the large matrices that the report does not mention yet."""
    items, ours = list(inventory.items(model)), _running(model)
    report.bytes_after, report.share = _shares(model, items)
    run = {id(each.parameter) for each in items if each.module in ours}
    for item in items:
        is_mentioned = id(item.parameter) in run or item.name.rpartition(".")[0] in report.left
        if not is_mentioned and item.module not in ours and inventory.is_large(item, report.bytes_after):
            report.left[item.name] = inventory.why_left(item)


def _shares(model: nn.Module, items: list[inventory.Item]) -> tuple[int, float]:
    """All bytes, and the share of them that hotgemm runs."""
    ours, total = _running(model), inventory.total(items)
    return total, inventory.total([each for each in items if each.module in ours]) / max(total, 1)
