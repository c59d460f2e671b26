"""The quantizer through which transformers loads and saves a model with hotgemm's layers."""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._checkpoints import native
from .._checkpoints.checkpoint import Checkpoint
from .layers import QuantizedLinear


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
        self._checkpoint = checkpoint = Checkpoint(Path(loading["checkpoint_files"][0]))
        self._places = {name: _place_of(model, name) for name in checkpoint.layers}
        for name, place in self._places.items():
            model.set_submodule(place, _Vacancy(model.get_submodule(place), checkpoint.nbytes(name)))
        ours = {rf"(^|\.){re.escape(name)}\." for name in {*self._places, *self._places.values()}}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **ignored: Any) -> None:
        for name, place in logging.tqdm(self._places.items(), desc="Loading quantized layers"):
            vacancy = model.get_submodule(place)
            assert isinstance(vacancy, _Vacancy)
            model.set_submodule(place, vacancy.filled(self._checkpoint, name).eval())
        for note in self._checkpoint.notes:
            warnings.warn(f"hotgemm: {note}", stacklevel=2)
        del self._checkpoint, self._places  # open files would keep the model from being copied
        mark_quantized(model)


def mark_quantized(model: nn.Module) -> None:
    """Makes `save_pretrained` write a configuration by which the model can be read again."""
    for module in model.modules():
        if not isinstance(module, PreTrainedModel):
            continue
        if layers := [each for each in module.modules() if isinstance(each, QuantizedLinear)]:
            eps = next((each.rms_norm.eps for each in layers if each.rms_norm is not None), None)
            module.config.quantization_config = HotgemmConfig(eps)


class _Vacancy(nn.Module):
    """Where a quantized layer will be. Its buffer makes a `device_map` count its bytes and choose its device."""

    room: torch.Tensor

    def __init__(self, layer: Any, nbytes: int) -> None:
        super().__init__()
        self.shape, self.has_bias, self.dtype = list(layer.weight.shape), layer.bias is not None, layer.weight.dtype
        self.register_buffer("room", torch.empty(nbytes, dtype=torch.uint8, device="meta"), persistent=False)

    def filled(self, checkpoint: Checkpoint, name: str) -> QuantizedLinear:
        device = self.room.device
        if getattr(getattr(self, "_hf_hook", None), "offload", False):
            raise ValueError(f"hotgemm: quantized layers cannot be offloaded, but the device_map offloads {name}")
        del self.room
        weight, bias, norm = checkpoint.layer(name, device)
        if list(weight.shape) != self.shape:
            raise ValueError(
                f"hotgemm: the checkpoint's layer {name} must have shape {self.shape} by config.json, "
                f"but has {list(weight.shape)}"
            )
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


def _place_of(model: PreTrainedModel, name: str) -> str:
    """The name in the model of a checkpoint's layer. One of the two may have been saved without its head."""
    prefix = f"{model.base_model_prefix}."
    for place in (name, prefix + name, name.removeprefix(prefix)):
        try:
            if isinstance(model.get_submodule(place), nn.Linear):
                return place
        except AttributeError:  # noqa: PERF203
            continue
    raise ValueError(f"hotgemm: the checkpoint's quantized layer {name} is no nn.Linear of {type(model).__name__}")
