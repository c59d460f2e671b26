"""The quantizer through which transformers hands over each 16-bit weight as it loads it, to be rounded at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.integrations.accelerate import get_device
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._quantized.formats import Format
from .._quantized.weight import QuantizedWeight
from . import quantization
from .accelerate import takeable
from .quantization import Recipe
from .quantizer import check_shapes
from .report import Report

_METHOD = "hotgemm_rounding"  # it lasts only while a model loads, and is never saved


@register_quantization_config(_METHOD)
class RoundingConfig(QuantizationConfigMixin):
    def __init__(self, format: Format, group_size: int | None, skip: Sequence[str], **ignored: object) -> None:  # noqa: A002
        self.quant_method: Any = _METHOD
        self.format, self.group_size, self.skip = format, group_size, skip


@register_quantizer(_METHOD)
class RoundingQuantizer(HfQuantizer):
    """A module keeps its class until the end. Meanwhile each of its weights is one number, expanded to its shape."""

    requires_calibration = False

    @property
    def is_trainable(self) -> bool:
        return True

    def is_serializable(self, **ignored: object) -> bool:
        return True

    def validate_environment(self, *arguments: Any, device_map: Any = None, **ignored: Any) -> None:
        """Called again once a map such as "auto" has been worked out."""
        self._device_map = device_map

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **ignored: Any) -> None:
        config: Any = self.quantization_config
        self._recipe = recipe = Recipe(config.format, config.group_size, tuple(config.skip))
        exempt = recipe.exempt(model)
        tied = {key.rpartition(".")[0] for tie in model.all_tied_weights_keys.items() for key in tie}
        self._owners = {
            f"{name}.{weight}": module
            for name, module in takeable(model, Report()).items()
            if module not in exempt and name not in tied and recipe.obstacle(module) is None
            for weight in quantization.weight_names(module)
        }
        self._shapes = {key: tensor.shape for key, tensor in model.named_parameters()}
        self._usual = {key for key, tensor in model.named_parameters() if tensor.dtype is model.config.dtype}
        self._rounded: dict[nn.Module, dict[str, QuantizedWeight]] = {}

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        if param_name not in self._owners:
            return param.element_size()
        weight = self._recipe.round(self._owners[param_name], param_name.rpartition(".")[2], param.to("meta"))
        return weight.nbytes / param.numel()

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **ignored: Any) -> bool:
        # A rule may split a tensor, of whose parts only the first is asked about, so nearly all come here. But
        # transformers casts those to the model's dtype, even if the model has given them another.
        return param_name in self._owners or param_name in self._usual

    def get_quantize_ops(self) -> ConversionOps:
        return _Round(self)

    def round(self, key: str, tensor: Tensor) -> Tensor:
        if key not in self._owners or tensor.shape != self._shapes[key] or self._is_offloaded(key):
            return tensor
        module, name = self._owners[key], key.rpartition(".")[2]
        if not self._rounded:
            self._recipe.warn_of_ruin(module, name, tensor)
        self._rounded.setdefault(module, {})[name] = self._recipe.round(module, name, tensor)
        return tensor.new_zeros(()).expand(tensor.shape)

    def _is_offloaded(self, key: str) -> bool:
        places = {str(each) for each in (self._device_map or {}).values()}
        place = str(get_device(self._device_map, key)) if places else "cpu"
        return place == "disk" or (place == "cpu" and bool(places - {"cpu", "disk"}))

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **ignored: Any) -> None:
        check_shapes(model, self._shapes)
        for module, weights in self._rounded.items():
            if len(weights) == len(quantization.weight_names(module)):  # otherwise the caller refuses a missing key
                quantization.install(module, weights)
        # The model is now as `accelerate` would have left it, with no trace of this quantizer.
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(model).pop(name, None)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                for name in ("quantization_config", "_is_quantized"):
                    vars(module.config).pop(name, None)


class _Round(ConversionOps):
    def __init__(self, quantizer: RoundingQuantizer) -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *arguments: Any, **ignored: Any) -> dict[str, Any]:
        tensors = {key: each[0] if isinstance(each, list) else each for key, each in input_dict.items()}
        return {key: self._quantizer.round(key, tensor) for key, tensor in tensors.items()}
