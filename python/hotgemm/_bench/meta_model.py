"""The products of a model's layers, read off the model that transformers builds on the meta device."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from . import models, spelling
from .models import Products

# Projections of one input, which inference engines fuse. A model may lack some of a set.
_FUSED = {
    "qkv": {"q", "k", "v", "query", "key", "value"},
    "qkv_a": {"q_a", "kv_a"},
    "gate_up": {"gate", "up", "w1", "w3", "wi_0", "wi_1"},
}
_USUAL_NAME = re.compile(r"^([qkvo]|qkv|(?:q|kv)_[ab]|gate|up|gate_up|down)_proj(?:_with_mqa)?$")
_SIZE_KEY = re.compile(r"(^(n|num|d)_.*|.*_(size|dim|rank))$")


def products(settings: Mapping[str, Any]) -> Products:
    """Those of every kind of layer in the language model. Where transformers cannot build it, they are guessed."""
    if "model_type" not in settings:
        return models.products(settings)
    try:
        model = _build(_with_whole_sizes(settings))
    except Exception as error:  # its validators and constructors raise classes of their own
        note = f"The shapes are guessed from the config's keys, since transformers cannot build the model: {error}"
        return models.products(settings)._replace(notes=[" ".join(note.split())])

    # Only what lies within a numbered layer, which leaves out the embedding and the head.
    modules = {path: module for path, module in model.named_modules() if re.search(r"\.\d+(\.|$)", path)}
    linear = (product for path, module in modules.items() for product in _linear_children(path, module))
    stacks = {type(each).__name__: _experts(each, model.config) for each in modules.values() if _has_experts(each)}
    return Products(
        list(dict.fromkeys(linear)),
        [experts for experts in stacks.values() if experts],
        [f"Left out {name}, whose layout the benchmark does not know." for name in stacks if not stacks[name]],
    )


def _with_whole_sizes(settings: Mapping[str, Any]) -> dict[str, Any]:
    def cleaned(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _with_whole_sizes(value)
        is_size = _SIZE_KEY.match(str(key)) and re.fullmatch(r"\s*[1-9][\d,_]*(\.0)?\s*", str(value))
        return spelling.stored_size(value, key) if is_size else value

    return {key: cleaned(key, value) for key, value in settings.items() if key != "quantization_config"}


def _build(settings: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING, MODEL_MAPPING, AutoModel

    if (kind := str(settings["model_type"])) not in CONFIG_MAPPING:
        raise ValueError(f"it has no model_type {kind!r}")
    whole = CONFIG_MAPPING[kind].from_dict(settings)
    text = whole.get_text_config() if settings.get("text_config") else whole
    with torch.device("meta"):
        if type(text) in MODEL_MAPPING:
            return AutoModel.from_config(text)
        return AutoModel.from_config(whole).get_decoder()


def _linear_children(path: str, parent: nn.Module) -> Iterator[tuple[str, tuple[int, int]]]:
    shapes = {
        _USUAL_NAME.sub(r"\1", name): shape for name, child in parent.named_children() if (shape := _n_and_k(child))
    }
    prefix = "shared " if "shared_" in path else ""
    for name, (n, k) in shapes.items():
        for label, members in _FUSED.items():
            rows = [rows for other, (rows, columns) in shapes.items() if other in members and columns == k]
            if name in members and len(rows) > 1:
                yield prefix + label, (sum(rows), k)
                break
        else:
            yield prefix + ("router" if name == "gate" and hasattr(parent, "experts") else name), (n, k)


def _n_and_k(module: nn.Module) -> tuple[int, int] | None:
    weight = getattr(module, "weight", None)
    if not isinstance(weight, nn.Parameter) or weight.dim() != 2 or "Norm" in type(module).__name__:
        return None
    n, k = reversed(weight.shape) if type(module).__name__ == "Conv1D" else weight.shape
    return None if isinstance(module, nn.Embedding) else (n, k)


def _has_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts") and not isinstance(module, nn.ModuleDict)


def _experts(module: nn.Module, config: Any) -> models.Experts | None:
    stacks = dict(module.named_parameters(recurse=False))
    first, down = stacks.get("gate_up_proj", stacks.get("up_proj")), stacks.get("down_proj")
    top_k = models.top_k(config.to_dict())
    if first is None or down is None or not top_k:
        return None
    count, hidden, intermediate = down.shape
    if getattr(module, "is_transposed", hidden != config.hidden_size):
        hidden, intermediate = intermediate, hidden
    return models.Experts(count, top_k, hidden, intermediate, gated=first[0].numel() > down[0].numel())
