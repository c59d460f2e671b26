"""The quantizer through which transformers loads and saves a model with hotgemm's layers."""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightTransform
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._checkpoints import native
from .._checkpoints.checkpoint import Checkpoint
from .._checkpoints.layer import key_of
from . import naming
from .layers import QuantizedLinear, is_linear
from .quantized_experts import QuantizedExperts
from .scaled_activation import ScaledActivation
from .vacancies import DenseVacancy, ExpertsVacancy, LayerVacancy, wrong_shape


@register_quantization_config(native.METHOD)
class HotgemmConfig(QuantizationConfigMixin):
    """Each layer's format is in its own tensors. Only the eps of layers with their own norms has to be said here."""

    def __init__(self, rms_norm_eps: float | None = None, **ignored: object) -> None:
        self.quant_method: Any = native.METHOD
        self.rms_norm_eps = rms_norm_eps


@register_quantizer(native.METHOD)
class HotgemmQuantizer(HfQuantizer):
    """Hides the quantized layers from transformers while it loads the rest, and then reads them one at a time."""

    requires_calibration = True  # it reads quantized checkpoints, and makes none

    @property
    def is_compileable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # adapters are

    def is_serializable(self, **ignored: object) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **loading: Any) -> None:
        self._loading: _Loading | None = _Loading(model, Checkpoint(Path(loading["checkpoint_files"][0])))

    def update_weight_conversions(self, weight_conversions: list[WeightTransform], *ignored: Any) -> Any:
        """The first hook that is shown the rules for renaming, the caller's `key_mapping` among them."""
        if self._loading is not None:
            self._loading.vacate(weight_conversions)
            self.pre_quantized = False  # or transformers would leave each tensor that it renames in the file's dtype
        return weight_conversions

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **ignored: Any) -> None:
        assert self._loading is not None
        self._loading.fill()
        self._loading, self.pre_quantized = None, True  # open files would keep the model from being copied
        mark_quantized(model)


class _Loading:
    """A model's quantized layers on their way from a checkpoint."""

    def __init__(self, model: PreTrainedModel, checkpoint: Checkpoint) -> None:
        self._model, self._checkpoint = model, checkpoint
        self._vacancies: dict[str, LayerVacancy | DenseVacancy | ExpertsVacancy] = {}
        self._activations: dict[str, str] = {}
        self._shapes: dict[str, torch.Size] = {}

    def vacate(self, rules: list[WeightTransform]) -> None:
        model, checkpoint, names = self._model, self._checkpoint, naming.Names(self._model, rules)
        stacked = names.experts(checkpoint.stored_experts)
        members = {layer for prefix in stacked for layer in checkpoint.stored_experts[prefix].layers}
        layers = names.sources(layer for layer in checkpoint.layers if layer not in members)
        for target, source in model.all_tied_weights_keys.items():  # a layer that two blocks share is stored once
            if source.endswith(".weight") and (shared := layers.get(source.removesuffix(".weight"))):
                layers.setdefault(target.removesuffix(".weight"), shared)
        self._activations = {place: key for key in checkpoint.activation_scales if (place := names.activation_of(key))}

        naming.untie(model, layers)
        modules = {place: model.get_submodule(place) for place in layers}
        for place, origin in layers.items():
            if not _is_only_a_product(modules[place]):
                self._vacancies[place] = DenseVacancy(modules[place], origin)
                continue
            stored, parts = ([origin], 1) if isinstance(origin, str) else (origin.sources, len(origin.places))
            vacancy = LayerVacancy(modules[place], origin, sum(map(checkpoint.nbytes, stored)) // parts)
            self._vacancies[place] = vacancy
            model.set_submodule(place, vacancy)
        for prefix, owner in stacked.items():
            if owner is not None:
                nbytes = checkpoint.experts_nbytes(prefix)
                self._vacancies[owner] = ExpertsVacancy(model.get_submodule(owner), prefix, nbytes)
        self._shapes = {key: tensor.shape for key, tensor in model.named_parameters()}

        ours = [
            key_of(name, part) for name, parts in checkpoint.layers.items() if name not in members for part in parts
        ]
        ours += [*checkpoint.kv_cache_scales, *self._activations.values()]
        ours += [key for prefix in stacked for key in checkpoint.stored_experts[prefix].keys]
        # A pattern for each expert's tensors would take minutes to match.
        owners = tuple(f"{owner}." for owner in stacked.values() if owner is not None)
        reported = {name for key in ours for name in names.as_reported(key) if not name.startswith(owners)}
        hidden = f"^(?:{'|'.join([*map(re.escape, reported), *(f'{re.escape(each)}.+' for each in owners)])})$"
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), hidden}

    def fill(self) -> None:
        model, checkpoint = self._model, self._checkpoint
        check_shapes(model, self._shapes)
        for place, key in self._activations.items():
            self._scale_activation(place, key)
        for place, vacancy in logging.tqdm(self._vacancies.items(), desc="Loading quantized layers"):
            vacancy.fill(place, model, checkpoint)
        for note in checkpoint.notes:
            warnings.warn(f"hotgemm: {note}", stacklevel=3)

    def _scale_activation(self, place: str, key: str) -> None:
        mlp = self._model.get_submodule(place.rpartition(".")[0])
        if not (layers := [each for each in mlp.children() if isinstance(each, LayerVacancy)]):
            raise ValueError(f"hotgemm: the checkpoint's tensor {key} scales an activation beside no quantized layer")
        scales = self._checkpoint.divisors(key, layers[-1].room.device)
        if list(scales.shape) not in [[size] for each in layers for size in each.shape]:
            raise wrong_shape(f"tensor {key}", layers[-1].shape[1:], scales.shape)
        self._model.set_submodule(place, ScaledActivation(self._model.get_submodule(place), scales).eval())


def _is_only_a_product(module: nn.Module) -> bool:
    return is_linear(module) or type(module).forward is nn.Linear.forward


def check_shapes(model: nn.Module, shapes: dict[str, torch.Size]) -> None:
    """transformers 5.17 checks none for a quantizer."""
    for key, tensor in model.named_parameters():
        if tensor.shape != shapes.get(key, tensor.shape):
            raise wrong_shape(f"tensor {key}", shapes[key], tensor.shape)


def mark_quantized(model: nn.Module) -> None:
    """Makes `save_pretrained` write a configuration by which the model can be read again."""
    for module in model.modules():
        if not isinstance(module, PreTrainedModel):
            continue
        layers = {name: each for name, each in module.named_modules() if isinstance(each, QuantizedLinear)}
        has_experts = any(isinstance(each, QuantizedExperts) for each in module.modules())
        if layers or has_experts:
            eps = next((each.rms_norm.eps for each in layers.values() if each.rms_norm is not None), None)
            module.config.quantization_config = HotgemmConfig(eps)
            naming.keep_whole_when_saved(module, layers, has_experts=has_experts)
