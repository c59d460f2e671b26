"""Which weights `quantize=` rounds, and how a module then comes to hold them."""

from __future__ import annotations

import fnmatch
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import _routing
from .._quantized.formats import FORMATS, Format
from .._quantized.weight import QuantizedWeight, quantize
from . import devices, experts, layers
from .layers import QuantizedLinear
from .quantized_experts import QuantizedExperts, straightened

DEFAULT_GROUP_SIZE = 128
TIED = "a weight is tied to another"
SKIPPED = "skip names it"

_HEADS = {"classification_head", "classifier", "pre_classifier", "qa_outputs", "score", "v_head"}
_ROUTERS = {"gate", "router", "shared_expert_gate"}
_LARGEST_TERNARY_ERROR = 0.05  # weights that are ternary already have none, and normal ones 44%


@dataclass(frozen=True)
class Recipe:
    format: Format
    group_size: int | None
    skip: tuple[str, ...]

    @staticmethod
    def checked(format_name: Format | None, group_size: int | None, skip: Iterable[str] | None) -> Recipe | None:
        """From the arguments of `accelerate` and `from_pretrained`."""
        patterns = _patterns(skip)
        if format_name is None:
            if patterns or group_size != DEFAULT_GROUP_SIZE:
                raise ValueError(f"hotgemm: {'skip' if patterns else 'group_size'} goes with quantize, which is None")
            return None
        if not isinstance(format_name, str) or format_name not in FORMATS:
            raise ValueError(f"hotgemm: quantize must be None or one of {', '.join(FORMATS)}, but is {format_name!r}")
        quantize(torch.empty(1, DEFAULT_GROUP_SIZE, device="meta"), format_name, group_size=group_size)
        return Recipe(format_name, group_size, patterns)

    def exempt(self, model: nn.Module) -> dict[nn.Module, str]:
        """The modules that keep their weights, each with the reason. A pattern that names no module is refused."""
        modules = list(model.named_modules(remove_duplicate=False))
        reasons = dict.fromkeys(tied_modules(model), TIED)
        for name, module in modules:
            reasons |= dict.fromkeys(_kept_in_fp32(module), "the model keeps it in fp32")
            children = {key: child for key, child in module._modules.items() if child is not None}
            for key in children.keys() & _HEADS:
                reasons |= dict.fromkeys(children[key].modules(), "it is a classifier's head")
            for key in children.keys() & _ROUTERS:
                if key == "router" or any("expert" in each for each in children):
                    reasons |= dict.fromkeys(children[key].modules(), "it is a router")
            getter = getattr(module, "get_output_embeddings", lambda: None)
            if isinstance(head := module if name.rpartition(".")[2] == "lm_head" else getter(), nn.Module):
                reasons |= dict.fromkeys(head.modules(), "it is the output layer")
        for pattern in self.skip:
            if not (named := [module for name, module in modules if matches(name, pattern)]):
                raise ValueError(f"hotgemm: skip has {pattern!r}, which names no module of {type(model).__name__}")
            reasons |= dict.fromkeys(named, SKIPPED)
        return reasons

    def obstacle(self, module: nn.Module) -> str | None:
        """Why this format cannot hold a module's weights."""
        for name in weight_names(module):
            weight = getattr(module, name)
            if weight.dtype not in _routing.KERNEL_DTYPES:
                return f"its weight is {weight.dtype}"
            try:
                self.round(module, name, torch.empty_like(weight, device="meta"))
            except ValueError as error:
                return str(error).removeprefix("hotgemm: ")
        return None

    def round(self, module: nn.Module, name: str, weight: Tensor) -> QuantizedWeight:
        """`weight` is laid out as the module's Parameter of that name."""
        with torch.inference_mode(False):
            return quantize(_as_rows(module, name, weight), self.format, group_size=self.group_size)

    def warn_of_ruin(self, module: nn.Module, name: str, weight: Tensor) -> None:
        """To be called with the first weight, before any is replaced."""
        if self.format != "ternary":
            return
        sample = _as_rows(module, name, weight).flatten(0, -2)[:64].detach().float()
        if (
            error := (quantize(sample, "ternary").dequantize() - sample).norm() / sample.norm()
        ) > _LARGEST_TERNARY_ERROR:
            warnings.warn(
                f'hotgemm: quantize="ternary" changes these weights by {error:.0%}, which ruins a model that was not '
                'trained to be ternary. "int4" is the smallest format for other models.',
                stacklevel=5,
            )


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """The names of the Parameters that are quantized in a linear layer or in a layer of experts."""
    return experts.stack_names(module) if experts.is_experts(module) else ("weight",)


def install(module: Any, weights: Mapping[str, QuantizedWeight]) -> None:
    """Replaces the Parameters of these names."""
    with torch.inference_mode(False):
        if not experts.is_experts(module):
            QuantizedLinear.replacing(module, weights["weight"])
            return
        (first, second), (first_bias, second_bias) = experts.stack_names(module), experts.biases(module)
        if first_bias is not None and not module.is_concatenated:
            first_bias = nn.Parameter(straightened(module, first, first_bias), first_bias.requires_grad)
        QuantizedExperts.replacing(module, experts.Operands(weights[first], weights[second], first_bias, second_bias))


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern is some whole, consecutive parts of the dotted name."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def tied_modules(model: nn.Module) -> set[nn.Module]:
    def identity(parameter: Tensor) -> object:
        has_address = type(parameter) is nn.Parameter and not parameter.is_meta
        return (parameter.device, parameter.data_ptr()) if has_address else id(parameter)

    uses = Counter(identity(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return {m for m in model.modules() if any(uses[identity(each)] > 1 for each in m.parameters(recurse=False))}


def _kept_in_fp32(model: nn.Module) -> list[nn.Module]:
    """The modules that transformers loads in fp32 within a 16-bit model, such as T5's `wo`, which overflows fp16."""
    dtype = getattr(vars(model).get("config"), "dtype", None)
    patterns: list[str] = []
    if dtype in devices.SIXTEEN_BITS:
        patterns += getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    if dtype is torch.float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    modules = model.named_modules() if patterns else ()
    return [module for name, module in modules if any(matches(f"{name}.weight", each) for each in patterns)]


def _as_rows(module: nn.Module, name: str, weight: Tensor) -> Tensor:
    if experts.is_experts(module):
        return straightened(module, name, weight)
    return weight.T if layers.is_transposed(module) else weight


def _patterns(skip: Any) -> tuple[str, ...]:
    entries = skip.split(",") if isinstance(skip, str) else list(skip) if isinstance(skip, Iterable) else [skip]
    if skip is not None and not all(isinstance(each, str) for each in entries):
        raise TypeError(f"hotgemm: skip must be a list of modules' names, but is {skip!r}")
    return tuple(each.strip().removesuffix(".weight").strip(".") for each in entries if each and each.strip())
