"""`from_pretrained`."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .. import _json_files
from .._checkpoints import native, settings
from .._checkpoints.checkpoint import reader_for
from .._checkpoints.shards import Shards
from .._quantized.formats import Format
from . import accelerate
from .quantization import DEFAULT_GROUP_SIZE, Recipe
from .report import grouped
from .stored import Storing

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_CONFIG_ARGUMENTS = ("code_revision", "gguf_file", "trust_remote_code")  # which reading the config needs too
_USUAL_FILES = ("model.safetensors", "model.safetensors.index.json")
# transformers takes one quantizer at a time, and with one it neither replaces misfits nor shards as it otherwise does.
_OTHER_WAYS_TO_LOAD = ("distributed_config", "gguf_file", "ignore_mismatched_sizes", "quantization_config", "tp_plan")
_CAUSAL = "AutoModelForCausalLM"
_MUCH = 0.2  # the share of the matrices' bytes that PyTorch may run without a warning
_CONFIG_KEYS = ("quantization_config", "compression_config")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    quantize: Format | None = None,
    group_size: int | None = DEFAULT_GROUP_SIZE,
    skip: Iterable[str] | None = None,
    **arguments: Any,
) -> Any:
    """Opens a model with transformers, in 16 bits or in any format that `load_checkpoint` reads, and accelerates it.

    It warns if hotgemm leaves much of the model, or if `quantize` finds nothing to round.

    Args:
        name_or_path: A folder, or a name on the Hugging Face hub.
        quantize: As for `accelerate`. Each weight is rounded as it is loaded, so the 16-bit model is never held whole.
        group_size: As for `accelerate`.
        skip: As for `accelerate`.
        arguments: Those of transformers' `from_pretrained`, such as `device_map`, `dtype` and `revision`.
    """
    recipe = Recipe.checked(quantize, group_size, skip)
    try:
        import transformers
    except ImportError:
        raise ImportError("hotgemm.from_pretrained needs transformers: pip install transformers accelerate") from None
    from .quantizer import HotgemmConfig
    from .rounding import RoundingConfig
    from .vacancies import wrong_shape

    name = os.path.expanduser(name_or_path)  # noqa: PTH111  (a Path would drop the ./ that tells it from a hub name)
    hub = {key: arguments[key] for key in _HUB_ARGUMENTS if key in arguments}
    folder = None if arguments.get("gguf_file") else _folder(name, hub)  # a GGUF file holds its own settings
    quantization = None if folder is None else settings.of_quantization(settings.of_model(folder), folder)
    config, arguments = _config(name, folder, hub, arguments)
    is_quantized = quantization is not None
    if quantization is not None:
        reader_for(quantization)  # refuses a method before any tensor is downloaded
    if folder is not None and Path(name).is_dir():
        is_quantized |= native.wrote(_checked_keys(folder, config, arguments, is_quantized=is_quantized))
    if is_quantized:
        if not isinstance(arguments.get("quantization_config"), HotgemmConfig | dict | None):
            raise ValueError(f"hotgemm: {name} is quantized already, and is read as it is: omit quantization_config")
        for holder in (config, config.get_text_config(decoder=True)):
            for key in _CONFIG_KEYS:
                vars(holder).pop(key, None)
        config.quantization_config = HotgemmConfig().to_dict()
    rounds_while_loading = not is_quantized and not any(arguments.get(key) for key in _OTHER_WAYS_TO_LOAD)
    if recipe is not None and rounds_while_loading:
        arguments["quantization_config"] = RoundingConfig(recipe.format, recipe.group_size, recipe.skip)

    model_class = _model_class(transformers, config, trusts_its_code=bool(arguments.get("trust_remote_code")))
    reporting = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    model, loading = model_class.from_pretrained(name, config=config, **arguments | reporting)
    # transformers has filled all of these at random.
    if loading["missing_keys"]:
        raise ValueError(f"hotgemm: the checkpoint lacks {', '.join(sorted(loading['missing_keys'])[:5])}")
    if loading["mismatched_keys"] and not arguments.get("ignore_mismatched_sizes"):
        key, found, wanted = min(loading["mismatched_keys"])
        raise wrong_shape(f"tensor {key}", wanted, found)
    stored = 0 if rounds_while_loading else _count_quantized(model)
    report = accelerate.apply(model, recipe)
    if recipe is not None and _count_quantized(model) == stored:
        cause = "the checkpoint is quantized already" if stored else "no layer can be quantized"
        warnings.warn(f"hotgemm: quantize={quantize!r} did nothing, as {cause}. {report}", stacklevel=2)
    elif (share := accelerate.share_left(model)) > _MUCH:
        left = "".join(f"\n  {line}" for line in grouped(report.left))
        warnings.warn(f"hotgemm: PyTorch still runs {share:.0%} of this model's matrices. Left:{left}", stacklevel=2)
    return (model, loading) if arguments.get("output_loading_info") else model


def _count_quantized(model: Any) -> int:
    return sum(isinstance(each, Storing) for each in model.modules())


def _model_class(transformers: Any, config: Any, *, trusts_its_code: bool) -> Any:
    """The class that the config names, or the auto class that leads to it."""
    name = next(iter(config.architectures or ()), "")
    own_code = (getattr(config, "auto_map", None) or {}) if trusts_its_code else {}
    autos = [auto for auto in own_code if auto.startswith("AutoModel") and hasattr(transformers, auto)]
    named = [auto for auto in autos if own_code[auto].endswith(f".{name}")]
    if named or _CAUSAL in autos:
        return getattr(transformers, named[0] if named and _CAUSAL not in named else _CAUSAL)
    kind = getattr(transformers, name, None)
    # A converted model often keeps the name of its former family. Its model_type then decides, as in transformers.
    is_stale = name.endswith("ForCausalLM") and getattr(kind, "config_class", None) is not type(config)
    if kind is None or (is_stale and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        return getattr(transformers, _CAUSAL)
    return kind


def _config(
    name: str, folder: Path | None, hub: dict[str, Any], arguments: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The configuration with the caller's changes to it, and the arguments that remain for the model."""
    from transformers import PreTrainedConfig

    rest = ({} if folder is None else _reencoded(folder)) | arguments
    config = rest.pop("config", None)
    if isinstance(arguments.get("config"), PreTrainedConfig):
        return copy.deepcopy(config), rest
    if config is None and folder is not None and not (folder / "config.json").exists():
        is_adapter = (folder / "adapter_config.json").exists()
        advice = ". It holds an adapter: open its base model, and add the adapter with peft" if is_adapter else ""
        raise ValueError(f"hotgemm: {folder} has no config.json{advice}")
    if not isinstance(config, PreTrainedConfig):
        config = _read_config(config or name, hub | {key: rest[key] for key in _CONFIG_ARGUMENTS if key in rest})
    for key in rest.keys() - {"dtype", "torch_dtype", "quantization_config"}:
        if hasattr(config, key):
            old, new = getattr(config, key), rest.pop(key)
            is_partial = isinstance(old, PreTrainedConfig) and isinstance(new, dict)  # as text_config={...} may be
            setattr(config, key, type(old)(**old.to_dict() | new) if is_partial else new)
    return config, rest


def _read_config(name: str, arguments: dict[str, Any]) -> Any:
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(name, **arguments)
    except (StrictDataclassError, ArithmeticError, AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"hotgemm: transformers refuses the config.json of {name}: {error}") from error


def _reencoded(folder: Path) -> dict[str, Any]:
    """Arguments that spare transformers a config.json in an editor's encoding, which it cannot read."""
    from transformers import AutoConfig, GenerationConfig

    path, generation = folder / "config.json", folder / "generation_config.json"
    if not path.exists() or _json_files.is_plain_utf8(path):
        return {}
    values = settings.of_model(folder)
    if not values.has("model_type"):
        values.refuse("model_type", "the name of an architecture")
    config = AutoConfig.for_model(**values.values)
    if generation.exists():
        return {"config": config, "generation_config": GenerationConfig.from_dict(_json_files.read_object(generation))}
    return {"config": config, "generation_config": GenerationConfig.from_model_config(config)}


def _folder(name: str, hub: dict[str, Any]) -> Path:
    """Where the files of settings are. Those of a model on the hub are downloaded."""
    from transformers.utils.hub import cached_file

    if Path(name).is_dir():
        return Path(name, hub.get("subfolder") or "")
    for file in settings.OLDER_FILES:
        cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
    return Path(str(cached_file(name, "config.json", **hub))).parent


def _checked_keys(folder: Path, config: Any, arguments: dict[str, Any], *, is_quantized: bool) -> list[str]:
    """The tensors' names, unless the caller or the config has chosen other files.

    It names a damaged file before transformers meets it, and points transformers at one with an unusual name.
    """
    if arguments.get("variant") or arguments.get("use_safetensors") is False:
        return []
    is_usual = any((folder / name).exists() for name in _USUAL_FILES)
    if getattr(config, "transformers_weights", None) or not (is_usual or is_quantized):
        return []
    shards = Shards(folder)
    if not is_usual:  # AutoGPTQ names its file after the bits and the group size
        config.transformers_weights = shards.entry.name
    return shards.names
