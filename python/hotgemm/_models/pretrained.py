"""`from_pretrained`."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

from .._checkpoints import settings
from .._quantized.plain import Format
from .accelerate import accelerate, check_format

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_CONFIG_KEYS = ("quantization_config", "compression_config")


def from_pretrained(name_or_path: str | os.PathLike[str], *, quantize: Format | None = None, **arguments: Any) -> Any:
    """Opens a model with transformers, in 16 bits or in any format that `load_checkpoint` reads, and accelerates it.

    Args:
        name_or_path: A folder, or a name on the Hugging Face hub.
        quantize: As for `accelerate`.
        arguments: Those of transformers' `from_pretrained`, such as `device_map`, `dtype` and `revision`.
    """
    check_format(quantize)
    try:
        import transformers
    except ImportError:
        raise ImportError("hotgemm.from_pretrained needs transformers: pip install 'hotgemm[transformers]'") from None
    from .quantizer import HotgemmConfig

    name = os.path.expanduser(name_or_path)  # noqa: PTH111  (a Path would drop the ./ that tells it from a hub name)
    hub = {key: arguments[key] for key in _HUB_ARGUMENTS if key in arguments}
    config, arguments = _config(name, hub, arguments)
    if is_quantized := _is_quantized(name, hub):
        for holder in (config, config.get_text_config(decoder=True)):
            for key in _CONFIG_KEYS:
                vars(holder).pop(key, None)
        config.quantization_config = HotgemmConfig().to_dict()

    named = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    is_remote = arguments.get("trust_remote_code") and getattr(config, "auto_map", None)
    model_class: Any = transformers.AutoModelForCausalLM if named is None or is_remote else named
    model, loading = model_class.from_pretrained(name, config=config, **arguments | {"output_loading_info": True})
    if is_quantized and loading["missing_keys"]:  # transformers has filled them at random
        raise ValueError(f"hotgemm: the checkpoint lacks {', '.join(sorted(loading['missing_keys'])[:5])}")
    accelerate(model, quantize=quantize)
    return (model, loading) if arguments.get("output_loading_info") else model


def _config(name: str, hub: dict[str, Any], arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The configuration with the caller's changes to it, and the arguments that remain for the model."""
    from transformers import AutoConfig, PreTrainedConfig

    rest = dict(arguments)
    given = rest.pop("config", name)
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given), rest
    config = AutoConfig.from_pretrained(given or name, trust_remote_code=rest.get("trust_remote_code"), **hub)
    for key in rest.keys() - {"dtype", "torch_dtype", "quantization_config"}:
        if hasattr(config, key):
            setattr(config, key, rest.pop(key))
    return config, rest


def _is_quantized(name: str, hub: dict[str, Any]) -> bool:
    from transformers.utils.hub import cached_file

    for file in settings.OLDER_FILES:  # brings those that exist into the same folder
        cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
    folder = Path(str(cached_file(name, "config.json", **hub))).parent
    return settings.of_quantization(settings.of_model(folder), folder) is not None
