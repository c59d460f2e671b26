"""The quantizer through which transformers loads and saves a model with hotgemm's layers."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightTransform
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._checkpoints import native
from .._checkpoints.checkpoint import Checkpoint
from .._checkpoints.layer import key_of
from . import naming
from .conversion import Conversion
from .layers import QuantizedLinear
from .scaled_activation import ScaledActivation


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
        self._vacancies: dict[str, _Vacancy] = {}
        self._activations: dict[str, str] = {}
        self._shapes: dict[str, torch.Size] = {}

    def vacate(self, rules: list[WeightTransform]) -> None:
        model, checkpoint, names = self._model, self._checkpoint, naming.Names(self._model, rules)
        layers = names.sources(checkpoint.layers)
        for target, source in model.all_tied_weights_keys.items():  # a layer that two blocks share is stored once
            if source.endswith(".weight") and (shared := layers.get(source.removesuffix(".weight"))):
                layers.setdefault(target.removesuffix(".weight"), shared)
        self._activations = {place: key for key in checkpoint.activation_scales if (place := names.activation_of(key))}

        naming.untie(model, layers)
        for place, origin in layers.items():
            stored, parts = ([origin], 1) if isinstance(origin, str) else (origin.sources, len(origin.places))
            nbytes = sum(map(checkpoint.nbytes, stored)) // parts
            self._vacancies[place] = _Vacancy(model.get_submodule(place), origin, nbytes)
        for place, vacancy in self._vacancies.items():
            model.set_submodule(place, vacancy)
        self._shapes = {key: tensor.shape for key, tensor in model.named_parameters()}

        ours = [key_of(layer, part) for layer, parts in checkpoint.layers.items() for part in parts]
        ours += [*checkpoint.kv_cache_scales, *self._activations.values()]
        hidden = f"^(?:{'|'.join(re.escape(name) for key in ours for name in names.as_reported(key))})$"
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), hidden}

    def fill(self) -> None:
        model, checkpoint = self._model, self._checkpoint
        for key, tensor in model.named_parameters():  # transformers 5.17 checks no shape for a quantizer
            if tensor.shape != self._shapes.get(key, tensor.shape):
                raise wrong_shape(f"tensor {key}", self._shapes[key], tensor.shape)
        for place, key in self._activations.items():
            self._scale_activation(place, key)
        for place, vacancy in logging.tqdm(self._vacancies.items(), desc="Loading quantized layers"):
            model.set_submodule(place, vacancy.filled(place, model, checkpoint).eval())
        for note in checkpoint.notes:
            warnings.warn(f"hotgemm: {note}", stacklevel=3)

    def _scale_activation(self, place: str, key: str) -> None:
        mlp = self._model.get_submodule(place.rpartition(".")[0])
        if not (layers := [each for each in mlp.children() if isinstance(each, _Vacancy)]):
            raise ValueError(f"hotgemm: the checkpoint's tensor {key} scales an activation beside no quantized layer")
        scales = self._checkpoint.divisors(key, layers[-1].room.device)
        if list(scales.shape) not in [[size] for each in layers for size in each.shape]:
            raise wrong_shape(f"tensor {key}", layers[-1].shape[1:], scales.shape)
        self._model.set_submodule(place, ScaledActivation(self._model.get_submodule(place), scales).eval())


def wrong_shape(what: str, wanted: Sequence[int], found: Sequence[int]) -> ValueError:
    return ValueError(
        f"hotgemm: the checkpoint's {what} must have shape {list(wanted)} by config.json, but has {list(found)}"
    )


def mark_quantized(model: nn.Module) -> None:
    """Makes `save_pretrained` write a configuration by which the model can be read again."""
    for module in model.modules():
        if not isinstance(module, PreTrainedModel):
            continue
        if layers := {name: each for name, each in module.named_modules() if isinstance(each, QuantizedLinear)}:
            eps = next((each.rms_norm.eps for each in layers.values() if each.rms_norm is not None), None)
            module.config.quantization_config = HotgemmConfig(eps)
            naming.keep_whole_when_saved(module, layers)


class _Vacancy(nn.Module):
    """Where a quantized layer will be. Its buffer makes a `device_map` count its bytes and choose its device."""

    room: torch.Tensor

    def __init__(self, layer: Any, source: str | Conversion, nbytes: int) -> None:
        super().__init__()
        self.source, self.has_bias, self.dtype = source, layer.bias is not None, layer.weight.dtype
        self.shape = list(layer.weight.T.shape if isinstance(layer, Conv1D) else layer.weight.shape)
        self.out_features, self.in_features = self.shape
        # Some models initialize these from the parent module. They are on the meta device, and are no parameters.
        self.weight, self.bias = layer.weight.detach(), layer.bias.detach() if self.has_bias else None
        self.register_buffer("room", torch.empty(nbytes, dtype=torch.uint8, device="meta"), persistent=False)

    def filled(self, place: str, model: PreTrainedModel, checkpoint: Checkpoint) -> QuantizedLinear:
        source, device = self.source, self.room.device
        name = source if isinstance(source, str) else place
        if getattr(getattr(self, "_hf_hook", None), "offload", False):
            raise ValueError(f"hotgemm: quantized layers cannot be offloaded, but the device_map offloads {name}")
        del self.room
        weight, bias, norm = (
            checkpoint.layer(source, device, place)
            if isinstance(source, str)
            else source.layer(place, model, checkpoint, device)
        )
        if list(weight.shape) != self.shape:
            raise wrong_shape(f"layer {name}", self.shape, weight.shape)
        if bias is None and self.has_bias:
            raise ValueError(f"hotgemm: the checkpoint's tensor {name}.bias is missing")
        dense = nn.Linear(self.shape[1], self.shape[0], bias=False, device="meta")
        layer = QuantizedLinear.replacing(dense, weight.to(self.dtype))
        if bias is not None and (self.has_bias or bias.any()):  # AutoGPTQ gives every layer a bias, of zeros
            layer.bias = nn.Parameter(bias.to(self.dtype))
        if norm is not None:
            layer.rms_norm = nn.RMSNorm(self.shape[1], eps=norm[1], device="meta")
            layer.rms_norm.weight = nn.Parameter(norm[0].to(self.dtype))
        return layer
