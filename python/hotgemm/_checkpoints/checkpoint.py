"""`load_checkpoint`, and the object behind it, which reads a layer at a time."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Iterator
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .._quantized.plain import Plain
from .._quantized.weight import QuantizedWeight, from_plain
from . import auto_round, awq, bitnet, compressed_tensors, fp8, gptq, modelopt, mxfp4, native, settings, stacks
from .experts import Experts, ExpertsReader
from .layer import FLOATS, Matrix, Reader, StoredLayer, key_of
from .overrides import refuse_transforms
from .shards import Shards

_READERS: dict[str, Callable[[settings.Settings], Reader]] = {
    "gptq": gptq.Reader,
    "awq": awq.Reader,
    "auto-round": auto_round.Reader,
    compressed_tensors.METHOD: compressed_tensors.Reader,
    "fp8": fp8.Reader,
    modelopt.METHOD: modelopt.Reader,
    mxfp4.METHOD: mxfp4.Reader,
    "bitnet": bitnet.Reader,
    native.METHOD: native.Reader,
}
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}

# The skip lists of exporters differ in name and syntax, so the tensors themselves tell which layers are quantized.
_TELLING_PARTS = {
    *("qweight", "qzeros", "g_idx", "weight_packed", "weight_scale", "weight_scale_inv", "pre_quant_scale"),
    mxfp4.BLOCKS,
    *(part for part in native.PARTS.values() if part != "weight"),
}
# The scales of a quantized KV cache or attention. Older files call them the output scales of the projections.
_KV_CACHE = re.compile(
    r"(^|\.)(([qkv]|kv|prob|prob_output)_(scale|zero_point)|([qkv]+_proj|query_key_value|c_attn)\.output_(scale|zero_point))$"
)
_NORM_GAIN = "rms_norm.weight"
_ROUTER_BIAS = ".e_score_correction_bias"  # it lies beside a router's weight, but has no part in the product


class Layer(NamedTuple):
    """The arguments of `linear` that give a quantized layer's result."""

    weight: QuantizedWeight
    bias: Tensor | None
    rms_norm: tuple[Tensor, float] | None


def load_checkpoint(
    path: str | os.PathLike[str], device: torch.device | str | int = "cpu", *, stack_experts: bool = False
) -> dict[str, Tensor | QuantizedWeight]:
    """Reads a GPTQ, AWQ, AutoRound, compressed-tensors, fp8, MXFP4, ModelOpt or BitNet checkpoint, layer by layer.

    The keys are those of the unquantized model, and each quantized layer's "weight" is a `QuantizedWeight`. A warning
    tells where products will differ from what the checkpoint describes, as when it has static activation scales.
    Quantized experts that are stored stacked come back as `experts` takes them: `[E, N, K]`, gate rows first.

    Args:
        path: A folder with config.json and safetensors files, or one of its files.
        device: Where everything is put.
        stack_experts: Also stacks quantized experts that are stored one by one, as "gate_up_proj" and "down_proj".
    """
    checkpoint = Checkpoint(path)
    loaded = dict(checkpoint.items(torch.device(device), stack_experts=stack_experts))
    for note in checkpoint.notes:
        warnings.warn(f"hotgemm: {note}", stacklevel=2)
    return loaded


class Checkpoint:
    """Making one reads the configuration and the files' headers, and no tensor.

    Attributes:
        layers: The quantized layers by name, with the parts of each. `layer` reads one.
        stored_experts: The layers of quantized experts by their prefix, which `experts` reads. Those that are stored
            one by one are among `layers` too.
        tensors: The names of all other tensors, which `tensor` reads.
        kv_cache_scales: Those of `tensors` that a model with a 16-bit KV cache has no use for.
        activation_scales: Those of `tensors` by which AWQ divides the result of an activation function.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path).expanduser()
        if not path.exists():
            raise FileNotFoundError(f"hotgemm: there is no folder or file {path}")
        self._folder = path if path.is_dir() else path.parent
        model = settings.of_model(self._folder)
        with_text = model.section("text_config").under(model)  # a vision-language model may say it only there
        self._dtype = _DTYPES.get(str(with_text.values.get(with_text.first("dtype", "torch_dtype"))), torch.float16)
        found = settings.of_quantization(model, self._folder)
        self._reader = None if found is None else reader_for(found)
        self._shards = Shards(path)
        if found is None and any(name.endswith("_weight.blocks") for name in self._shards.names):
            self._reader = mxfp4.Reader(model)  # OpenAI's own files have no quantization_config
        elif found is None and native.wrote(self._shards.names):
            self._reader = native.Reader(settings.Settings({}, model.prefix))
        self._is_gpt_oss = model.says("model_type", "gpt_oss")
        self._is_from_llm_compressor = found is not None and compressed_tensors.is_from_llm_compressor(found)
        self._notes: dict[str, None] = {}
        self.kv_cache_scales = set(filter(_KV_CACHE.search, self._shards.names))
        names = [name for name in self._shards.names if name not in self.kv_cache_scales]
        self.stored_experts = stacks.find(names, self._shards, self._tells)
        stacked = {key for each in self.stored_experts.values() if each.is_stacked for key in each.keys}
        names = [name for name in names if name not in stacked]
        self.layers: dict[str, set[str]] = {
            name.rpartition(".")[0]: set() for name in names if self._tells(name.rpartition(".")[2], name)
        }
        self.tensors = sorted(self.kv_cache_scales)
        for name in names:
            if (layer := self._owner(name)) is None or name.endswith(_ROUTER_BIAS):
                self.tensors.append(name)
            else:
                self.layers[layer].add(name.removeprefix(f"{layer}."))
        self.activation_scales = [name for name in self.tensors if found is not None and name.endswith(".scales")]
        for stored in self.stored_experts.values():
            stored.layers = {each.name for each in stored.projections if each.name in self.layers}

    @property
    def notes(self) -> list[str]:
        """What the user should hear of the layers read so far."""
        return list(self._notes)

    def nbytes(self, layer: str) -> int:
        """What a quantized layer takes in the files."""
        return sum(self._shards.nbytes(key_of(layer, part)) for part in self.layers[layer])

    def experts_nbytes(self, prefix: str) -> int:
        return sum(map(self._shards.nbytes, self.stored_experts[prefix].keys))

    def tensor(self, name: str, device: torch.device) -> Tensor:
        return self._shards.read(name, device)

    def divisors(self, name: str, device: torch.device) -> Tensor:
        """One of `activation_scales`."""
        scales = self.tensor(name, device)
        if scales.dtype not in FLOATS or not (scales.isfinite() & (scales != 0)).all():
            raise ValueError(f"hotgemm: the checkpoint's tensor {name} must hold finite numbers other than zero")
        return scales

    def layer(self, name: str, device: torch.device, name_in_model: str | None = None) -> Layer:
        aliases = [name_in_model] if name_in_model else []
        if (match := re.match(r"(.*experts)\.\d+\.", name)) is not None:
            aliases.append(match[1])  # settings may name all of a layer's experts at once
        stored = StoredLayer(name, set(self.layers[name]), self._shards, _checked(device), self.note, aliases)
        plain, bias, norm = self._decode(stored)
        assert isinstance(plain, Plain)
        return Layer(from_plain(plain, self._dtype, copy=False), bias, norm)

    def experts(self, prefix: str, device: torch.device, name_in_model: str | None = None) -> Experts:
        return ExpertsReader(
            self.stored_experts[prefix],
            self._shards,
            self._decode,
            self.note,
            _checked(device),
            self._dtype,
            self._is_gpt_oss,
            self._is_from_llm_compressor,
            name_in_model,
        ).read()

    def items(
        self, device: torch.device, *, stack_experts: bool = False
    ) -> Iterator[tuple[str, Tensor | QuantizedWeight]]:
        stacked = [each for each in self.stored_experts.values() if stack_experts or each.is_stacked]
        taken = {name for each in stacked for name in (*each.layers, *each.keys)}
        for stored in stacked:
            pairs = zip(stored.stacked_keys, self.experts(stored.prefix, device), strict=True)
            yield from ((key, value) for key, value in pairs if value is not None)
        for name in filterfalse(taken.__contains__, self.layers):
            weight, bias, norm = self.layer(name, device)
            yield key_of(name, "weight"), weight
            if bias is not None:
                yield key_of(name, "bias"), bias
            if norm is not None:
                self.note(f"Each layer norms its input: give linear rms_norm=(its {_NORM_GAIN}, {norm[1]}).")
                yield key_of(name, _NORM_GAIN), norm[0]
        for name in filterfalse(taken.__contains__, self.tensors):
            yield name, self.tensor(name, device)
        if self.activation_scales:
            self.note(
                "This checkpoint scales its activation functions: divide the result of each by its scales, "
                f"such as {self.activation_scales[0]}."
            )

    def _decode(self, stored: StoredLayer) -> Matrix:
        weight: Plain | Tensor
        if not any(self._tells(part, stored.key(part)) for part in stored.parts):
            weight, bias_factor, norm_eps = stored.take("weight", FLOATS, [None, None]), None, None
        elif self._reader is None:
            stored.refuse(max(stored.parts), f"is quantized, but {self._folder}/config.json has no quantization_config")
        elif not stored.parts & {"weight", "scales", *_TELLING_PARTS}:
            stored.refuse(min(stored.parts), "is quantized, but is not the weight of one linear layer")
        else:
            weight, bias_factor, norm_eps = self._reader.decode(stored)
            try:
                weight.header.check()
            except ValueError as error:
                raise ValueError(f"hotgemm: the checkpoint's layer {stored.name}: {error}") from None
        bias = stored.take("bias", FLOATS, weight.shape[:-1]) if "bias" in stored.parts else None
        if bias is not None and bias_factor is not None:
            bias = (bias * bias_factor).to(bias.dtype)
        norm = None if norm_eps is None else (stored.take(_NORM_GAIN, FLOATS, weight.shape[-1:]), norm_eps)
        if stored.parts:
            stored.refuse(min(stored.parts), "has no meaning that hotgemm knows under this quantization_config")
        return Matrix(weight, bias, norm)

    def _tells(self, part: str, name: str) -> bool:
        """Whether this tensor shows that its layer is quantized."""
        dtype = self._shards.stored_dtype(name)
        if part == "scales":  # a vector belongs to an activation function, or is an ordinary parameter
            return self._reader is not None and len(self._shards.shape(name)) > 1
        return part in _TELLING_PARTS or dtype.startswith(("F8", "F4")) or (part == "weight" and dtype[0] in "IU")

    def _owner(self, name: str) -> str | None:
        """The quantized layer that a tensor lies under, at any depth, so that none is passed over in silence."""
        while name:
            name = name.rpartition(".")[0]
            if name in self.layers:
                return name
        return None

    def note(self, note: str) -> None:
        self._notes[note] = None


def _checked(device: torch.device) -> torch.device:
    if device.type == "meta":
        raise ValueError("hotgemm: a checkpoint is checked as it is read, so the device must not be meta")
    return device


def reader_for(quantization: settings.Settings) -> Reader:
    method = quantization.choice("quant_method", *_READERS)
    refuse_transforms(quantization)
    return _READERS[method](quantization)
