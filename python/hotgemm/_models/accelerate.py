"""`accelerate` and `restore`."""

from __future__ import annotations

import sys
from collections import Counter

import torch
from torch import Tensor, nn

from .. import _routing
from .._quantized import weight as quantized
from .._quantized.formats import FORMATS, Format
from .._quantized.plain import Header
from . import devices, families, fusion, writes
from .layers import HotgemmLinear, QuantizedLinear
from .report import Report

_LINEAR_KINDS = ("Linear", "Linear4bit", "Linear8bitLt", "Conv1D")  # others that the report should mention
_TIED = "a weight is tied to another"


def accelerate(model: nn.Module, *, quantize: Format | None = None) -> Report:
    """Moves a model's `nn.Linear` layers to hotgemm, in place, and returns a printable report.

    In transformers' Llama, Mistral, Qwen2, Qwen3 and BitNet it also merges projections and fuses norms, activations
    and residuals. Call it again after giving a layer another weight.

    Args:
        model: Any module. A second call takes up what has changed since the first.
        quantize: A format of `hotgemm.quantize`, for all but `lm_head` and tied weights. It cannot be undone.
    """
    _check_model(model)
    check_format(quantize)
    report, tied, heads = Report(), _tied_modules(model), _heads(model)
    read_directly = _read_directly(model)

    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear) and not type(module).__name__.endswith(_LINEAR_KINDS):
            continue
        if obstacle := _linear_obstacle(module, read_directly):
            report.left[name] = obstacle
            continue
        assert isinstance(module, nn.Linear)
        if type(module) is nn.Linear:
            module.__class__ = HotgemmLinear
        kept_because = None
        if quantize is not None and isinstance(module, HotgemmLinear):
            kept_because = _quantize(module, quantize, is_head=module in heads, is_tied=module in tied)
        if isinstance(module, HotgemmLinear):
            module.settle()
        _describe_linear(report, name, module, kept_because)

    for name, module in model.named_modules():
        if families.role(module) == "DecoderLayer":
            _fuse_layer(report, name, module, tied)
        elif families.role(module) == "ForCausalLM":
            _fuse_head(report, name, module)

    if "transformers.modeling_utils" in sys.modules and any(isinstance(m, QuantizedLinear) for m in model.modules()):
        from . import quantizer

        quantizer.mark_quantized(model)
    for device in {parameter.device for parameter in model.parameters()}:
        devices.finish_writes(device)
    return report


def restore(model: nn.Module) -> Report:
    """Undoes `accelerate`, in place, and returns a printable report. Quantized layers stay quantized."""
    _check_model(model)
    report = Report()
    for name, module in model.named_modules():
        if isinstance(module, fusion.Fused) and "original" not in vars(type(module)):
            report.left[name] = "another library, such as FSDP, has derived its class from ours"
        elif isinstance(module, fusion.Fused):
            fusion.unfuse(module)
            report.changed[name] = "no longer fused"
        elif type(module) is HotgemmLinear:
            module.restore()
            report.changed[name] = "nn.Linear again"
        elif isinstance(module, QuantizedLinear):
            report.left[name] = "quantized, and the original weight is gone"
    return report


def check_format(quantize: object) -> None:
    if quantize is not None and (not isinstance(quantize, str) or quantize not in FORMATS):
        raise ValueError(f"hotgemm: quantize must be None or one of {', '.join(FORMATS)}, but is {quantize!r}")


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"hotgemm: model must be a torch.nn.Module, but is {type(model).__name__}")


def _tied_modules(model: nn.Module) -> set[nn.Module]:
    def identity(parameter: Tensor) -> object:
        has_address = type(parameter) is nn.Parameter and not parameter.is_meta
        return (parameter.device, parameter.data_ptr()) if has_address else id(parameter)

    uses = Counter(identity(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return {m for m in model.modules() if any(uses[identity(each)] > 1 for each in m.parameters(recurse=False))}


def _heads(model: nn.Module) -> set[nn.Module]:
    named = {module for name, module in model.named_modules() if name.rpartition(".")[2] == "lm_head"}
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    return named | {getter() for getter in getters if getter is not None}


def _read_directly(model: nn.Module) -> dict[nn.Module, str]:
    """The layers whose parents use their weights, each with the reason to leave it."""
    reasons: dict[nn.Module, str] = {}
    for parent in model.modules():
        if isinstance(parent, (nn.TransformerEncoderLayer, nn.MultiheadAttention)):
            reasons |= dict.fromkeys(parent.children(), f"nn.{type(parent).__name__} reads its weight directly")
        elif hasattr(parent, "base_layer"):
            reasons |= dict.fromkeys(parent.modules(), "part of an adapter, such as LoRA")
    return reasons


def _linear_obstacle(module: nn.Module, read_directly: dict[nn.Module, str]) -> str | None:
    if isinstance(module, QuantizedLinear):
        return None
    if module in read_directly:
        return read_directly[module]
    if type(module) not in (nn.Linear, HotgemmLinear):
        return f"a {type(module).__name__}, not a plain nn.Linear"
    if writes.has_hooks(module):
        return "has a hook, as for offloading or a device_map over several devices"
    if writes.is_under_fsdp(module):
        return "FSDP manages its weight"
    if type(module.weight) is not nn.Parameter:
        return f"its weight is a {type(module.weight).__name__}"
    return None


def _quantize(layer: nn.Linear, format_name: Format, *, is_head: bool, is_tied: bool) -> str | None:
    """None, or why the layer keeps its weight."""
    weight = layer.weight
    if is_head or is_tied:
        return "it is the output layer" if is_head else _TIED
    if weight.is_meta or weight.dtype not in _routing.KERNEL_DTYPES:
        return "its weight is on the meta device" if weight.is_meta else f"its weight is {weight.dtype}"
    try:
        Header(format_name, *weight.shape).check()
    except ValueError as error:
        return str(error)
    with torch.inference_mode(False):
        QuantizedLinear.replacing(layer, quantized.quantize(weight, format_name))
    return None


def _describe_linear(report: Report, name: str, layer: nn.Linear, kept_because: str | None) -> None:
    if isinstance(layer, QuantizedLinear):
        report.changed[name] = f"runs hotgemm in {layer.stored.format}"
        return
    kept = f"; not quantized, as {kept_because}" if kept_because else ""
    if devices.is_faster_for(layer.weight):
        report.changed[name] = f"runs hotgemm{kept}"
    else:
        where = f"{str(layer.weight.dtype).removeprefix('torch.')} on {layer.weight.device}"
        report.left[name] = f"in {where}, so PyTorch runs it until it is in 16 bits on a Hopper GPU{kept}"


def _fuse_layer(report: Report, name: str, layer: nn.Module, tied: set[nn.Module]) -> None:
    obstacle = "it has a forward of its own" if "forward" in vars(layer) else fusion.layer_obstacle(layer)
    if obstacle is None and tied.intersection(fusion.projections(layer)):
        obstacle = _TIED
    if obstacle is None:
        fusion.fuse(layer)
        assert isinstance(layer, fusion.FusedLayer)
        if layer.merged is not None:
            report.changed[name] = "fused into four products"
            return
        obstacle = layer.why_unmerged or "PyTorch runs its projections"
    elif isinstance(layer, fusion.Fused):
        fusion.unfuse(layer)
    report.left[name] = f"not fused, as {obstacle}"


def _fuse_head(report: Report, name: str, model: nn.Module) -> None:
    norm = f"{name}.model.norm".removeprefix(".")
    obstacle = "the model has a forward of its own" if "forward" in vars(model) else fusion.head_obstacle(model)
    if obstacle is None:
        fusion.fuse(model)
        assert isinstance(model, fusion.FusedHead)
        if model.lm_head.runs_our_kernels():
            report.changed[norm] = "folded into lm_head"
            return
    report.left[norm] = f"not fused, as {obstacle or 'PyTorch runs lm_head'}"
