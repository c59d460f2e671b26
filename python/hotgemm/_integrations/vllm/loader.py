"""A model loader is the one extension point that sees a whole model before its weights are loaded."""

from __future__ import annotations

import functools
import logging
from typing import Any, get_args

from torch import nn
from vllm.config import LoadConfig
from vllm.model_executor import model_loader

from . import adoption, fusion, logger


class _Adopting:
    """Goes before one of vLLM's loaders in the bases of a class."""

    _report = "hotgemm takes nothing: this load format builds the model in its own way."

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        fusion.install(vllm_config.compilation_config)  # first, since a model copies its compiler's settings
        model: nn.Module = super().create_model(vllm_config, model_config, prefix)  # type: ignore[misc]
        self._report = adoption.adopt(model, vllm_config, is_draft=model_config is not vllm_config.model_config)
        return model

    def load_model(self, *arguments: Any, **keywords: Any) -> Any:
        model = super().load_model(*arguments, **keywords)  # type: ignore[misc]
        logger.info("%s", self._report)
        return model


@functools.cache
def register() -> None:
    registry_logger = logging.getLogger(model_loader.__name__)
    was_disabled, registry_logger.disabled = registry_logger.disabled, True  # it would log two lines for each format
    for name in get_args(model_loader.LoadFormats):
        theirs = model_loader.get_model_loader_cls(LoadConfig(load_format=name))
        model_loader.register_model_loader(name)(type(theirs.__name__, (_Adopting, theirs), {}))
    registry_logger.disabled = was_disabled
