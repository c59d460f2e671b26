"""How the names in a checkpoint and those in a model correspond, by transformers' rules for renaming and tying."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NoReturn

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, WeightTransform, rename_source_key

from .._checkpoints import native
from .._checkpoints.stacks import StoredExperts
from . import experts, layers
from .conversion import Conversion

# How configs count the layers for multi-token prediction, which a checkpoint numbers on from the model's own.
_DRAFT_LAYER_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


class Names:
    """Finds a checkpoint's layers in a model. It must be made before any of the model's layers is replaced."""

    def __init__(self, model: PreTrainedModel, rules: Sequence[WeightTransform]) -> None:
        self._model = model
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._keys = model.state_dict()
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._ignored = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_unexpected or ()]

    def as_reported(self, key: str) -> list[str]:
        """What transformers calls a tensor for which the model has no place: several names, if a rule splits it."""
        renamed, pattern = rename_source_key(key, self._renamings, self._converters)
        targets = next((each.target_patterns for each in self._converters if pattern in each.source_patterns), [])
        return [renamed, *(renamed.replace(targets[0], each) for each in targets[1:])]

    def sources(self, stored: Iterable[str]) -> dict[str, str | Conversion]:
        """Where each quantized layer of the model comes from. Layers in parts that it does not build are left out."""
        sources: dict[str, str | Conversion] = {}
        conversions: dict[str, Conversion] = {}
        for layer in stored:
            key, pattern = self._in_model(f"{layer}.weight")
            source: str | Conversion = layer
            places = [key.removesuffix(".weight")]
            if key not in self._keys and (self._is_ignored(key) or self._is_in_unbuilt_part(places[0])):
                continue
            if key in self._keys and pattern is not None:
                rule = next(each for each in reversed(self._converters) if pattern in each.source_patterns)
                source = conversions.setdefault(key, Conversion(rule, key))
                if not source.moves_only_rows:
                    self._refuse(layer, f"stacks or reshapes it into {key}, as models do with their experts")
                source.sources[layer], places = pattern, source.places
            for place in places:
                if place not in self._modules or not _multiplies_by_its_weight(self._modules[place]):
                    model_name = type(self._model).__name__
                    raise ValueError(
                        f"hotgemm: the checkpoint's quantized layer {layer} is no nn.Linear of {model_name}"
                    )
                if sources.setdefault(place, source) is not source:
                    self._refuse(layer, f"has another of the checkpoint's layers as {place}")
        return sources

    def experts(self, stored: Mapping[str, StoredExperts]) -> dict[str, str | None]:
        """The model's module for each layer of experts that it stacks, or None if it does not build that part."""
        places: dict[str, str | None] = {}
        for prefix, each in stored.items():
            key, _ = self._in_model(each.down_key)
            place = key.rpartition(".")[0]
            module = self._modules.get(place)
            if module is not None and experts.is_experts(module):
                if obstacle := experts.obstacle(module):
                    self._refuse(prefix, f"has experts there that hotgemm cannot run: {obstacle}")
                places[prefix] = place
            elif key not in self._keys and (self._is_ignored(key) or self._is_in_unbuilt_part(place)):
                places[prefix] = None
            elif not each.layers:  # otherwise the model may have a linear layer for each
                self._refuse(prefix, "has no module of transformers' experts interface there")
        return places

    def activation_of(self, scales: str) -> str | None:
        """The model's name for the activation function with these scales. None if they are anything else."""
        renamed, prefix = self.as_reported(scales)[0].removesuffix(".scales"), f"{self._model.base_model_prefix}."
        for place in (renamed, prefix + renamed, renamed.removeprefix(prefix)):
            if f"{place}.scales" in self._keys:
                return None
            if place in self._modules:
                return place
        if self._is_ignored(f"{renamed}.scales") or self._is_in_unbuilt_part(renamed):
            return None
        raise ValueError(f"hotgemm: the checkpoint's tensor {scales} scales no module of {type(self._model).__name__}")

    def _in_model(self, key: str) -> tuple[str, str | None]:
        """The model's name for a key, and the pattern of the converter that matched it. A key may need no renaming."""
        prefix = self._model.base_model_prefix
        renamed, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self._keys)
        same, _ = rename_source_key(key, [], [], prefix, self._keys)
        return (same, None) if renamed not in self._keys and same in self._keys else (renamed, pattern)

    def _refuse(self, layer: str, what: str) -> NoReturn:
        raise ValueError(
            f"hotgemm: the checkpoint's layer {layer} is quantized, but {type(self._model).__name__} {what}"
        )

    def _is_ignored(self, key: str) -> bool:
        return any(pattern.search(key) for pattern in self._ignored)

    def _is_in_unbuilt_part(self, place: str) -> bool:
        """True in a part such as a draft head. A surplus layer or projection shows that config.json is wrong."""
        prefix = f"{self._model.base_model_prefix}."
        missing = min(map(self._missing_path, (place, prefix + place, place.removeprefix(prefix))), key=len)
        if missing and missing[0].isdigit():
            config = self._model.config.get_text_config()
            drafts = max(getattr(config, key, None) or 0 for key in _DRAFT_LAYER_KEYS)
            return int(missing[0]) - getattr(config, "num_hidden_layers", 0) in range(drafts)
        return len(missing) > 1

    def _missing_path(self, place: str) -> list[str]:
        """The end of a path, from the first module that the model lacks."""
        path = place.split(".")
        return next((path[i:] for i in range(len(path)) if ".".join(path[: i + 1]) not in self._modules), [])


def _multiplies_by_its_weight(module: nn.Module) -> bool:
    """Routers were linear layers until transformers 5, so some writers have quantized them."""
    is_router = type(module).__name__.endswith("Router") and "weight" in module._parameters
    return is_router or isinstance(module, nn.Linear) or layers.is_linear(module)


def untie(model: PreTrainedModel, places: Collection[str]) -> None:
    """A quantized layer has a weight of its own, even if the config ties it, as it may tie lm_head to the embedding."""
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            ours = {place.removeprefix(f"{name}.") for place in places if not name or place.startswith(f"{name}.")}
            own = module.get_expanded_tied_weights_keys()
            if (kept := _without(own, ours)) != own:
                module._tied_weights_keys = kept
            module.all_tied_weights_keys = _without(getattr(module, "all_tied_weights_keys", {}), ours)


def _without(ties: dict[str, str], places: Collection[str]) -> dict[str, str]:
    return dict(tie for tie in ties.items() if not any(key.rpartition(".")[0] in places for key in tie))


def keep_whole_when_saved(model: PreTrainedModel, places: Collection[str], *, has_experts: bool) -> None:
    """`save_pretrained` undoes the rules of loading. None is undone if one could tear a quantized weight apart."""
    rules = getattr(model, "_weight_conversions", None)
    rules = get_model_conversion_mapping(model, add_legacy=False) if rules is None else rules
    reverses = (rule.reverse_transform() for rule in rules)
    if has_experts or any(_tears(reverse, place) for reverse in reverses for place in places):
        vars(model)["_weight_conversions"] = []


def _tears(rule: WeightTransform, place: str) -> bool:
    header, matched = rule.rename_source_key(f"{place}.{native.PARTS['header']}")
    if matched is None:
        return False
    codes, _ = rule.rename_source_key(f"{place}.{native.PARTS['codes']}")
    return isinstance(rule, WeightConverter) or codes != f"{header.removesuffix('.weight')}.{native.PARTS['codes']}"
