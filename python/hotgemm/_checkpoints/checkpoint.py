"""`load_checkpoint`, and the object behind it, which reads a layer at a time."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .._quantized.weight import QuantizedWeight, from_plain
from . import auto_round, awq, bitnet, compressed_tensors, fp8, gptq, modelopt, native, settings
from .layer import FLOATS, Reader, StoredLayer, key_of
from .overrides import refuse_transforms
from .shards import Shards

_READERS: dict[str, Callable[[settings.Settings], Reader]] = {
    "gptq": gptq.Reader,
    "awq": awq.Reader,
    "auto-round": auto_round.Reader,
    "compressed-tensors": compressed_tensors.Reader,
    "fp8": fp8.Reader,
    "modelopt": modelopt.Reader,
    "bitnet": bitnet.Reader,
    native.METHOD: native.Reader,
}
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}

# The skip lists of exporters differ in name and syntax, so the tensors themselves tell which layers are quantized.
_TELLING_PARTS = {
    *("qweight", "qzeros", "g_idx", "weight_packed", "weight_scale", "weight_scale_inv", "pre_quant_scale"),
    *(part for part in native.PARTS.values() if part != "weight"),
}
# The scales of a quantized KV cache or attention. Older files call them the output scales of the projections.
_KV_CACHE = re.compile(
    r"(^|\.)(([qkv]|kv|prob|prob_output)_(scale|zero_point)|([qkv]+_proj|query_key_value|c_attn)\.output_(scale|zero_point))$"
)
_NORM_GAIN = "rms_norm.weight"


class Layer(NamedTuple):
    """The arguments of `linear` that give a quantized layer's result."""

    weight: QuantizedWeight
    bias: Tensor | None
    rms_norm: tuple[Tensor, float] | None


def load_checkpoint(
    path: str | os.PathLike[str], device: torch.device | str | int = "cpu"
) -> dict[str, Tensor | QuantizedWeight]:
    """Reads a GPTQ, AWQ, AutoRound, compressed-tensors, fp8, ModelOpt or BitNet checkpoint, a layer at a time.

    The keys are those of the unquantized model, and each quantized layer's "weight" is a `QuantizedWeight`. A warning
    tells where products will differ from what the checkpoint describes, as when it has static activation scales.

    Args:
        path: A folder with config.json and safetensors files, or one of its files.
        device: Where everything is put.
    """
    checkpoint = Checkpoint(path)
    loaded = dict(checkpoint.items(torch.device(device)))
    for note in checkpoint.notes:
        warnings.warn(f"hotgemm: {note}", stacklevel=2)
    return loaded


class Checkpoint:
    """Making one reads the configuration and the files' headers, and no tensor.

    Attributes:
        layers: The quantized layers by name, with the parts of each. `layer` reads one.
        tensors: The names of all other tensors, which `tensor` reads.
        kv_cache_scales: Those of `tensors` that a model with a 16-bit KV cache has no use for.
        activation_scales: Those of `tensors` by which AWQ divides the result of an activation function.
        notes: What the user should hear of the layers read so far.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path).expanduser()
        if not path.exists():
            raise FileNotFoundError(f"hotgemm: there is no folder or file {path}")
        self._folder = path if path.is_dir() else path.parent
        model = settings.of_model(self._folder)
        self._dtype = _DTYPES.get(str(model.values.get(model.first("dtype", "torch_dtype"))), torch.float16)
        found = settings.of_quantization(model, self._folder)
        self._reader = None if found is None else reader_for(found)
        self._shards = Shards(path)
        self.notes: list[str] = []
        self.kv_cache_scales = set(filter(_KV_CACHE.search, self._shards.names))
        names = [name for name in self._shards.names if name not in self.kv_cache_scales]
        self.layers: dict[str, set[str]] = {name.rpartition(".")[0]: set() for name in names if self._tells(name)}
        self.tensors = sorted(self.kv_cache_scales)
        for name in names:
            if (layer := self._owner(name)) is None:
                self.tensors.append(name)
            else:
                self.layers[layer].add(name.removeprefix(f"{layer}."))
        self.activation_scales = [name for name in self.tensors if found is not None and name.endswith(".scales")]

    def nbytes(self, layer: str) -> int:
        """What a quantized layer takes in the files."""
        return sum(self._shards.nbytes(key_of(layer, part)) for part in self.layers[layer])

    def tensor(self, name: str, device: torch.device) -> Tensor:
        return self._shards.read(name, device)

    def divisors(self, name: str, device: torch.device) -> Tensor:
        """One of `activation_scales`."""
        scales = self.tensor(name, device)
        if scales.dtype not in FLOATS or not (scales.isfinite() & (scales != 0)).all():
            raise ValueError(f"hotgemm: the checkpoint's tensor {name} must hold finite numbers other than zero")
        return scales

    def layer(self, name: str, device: torch.device, name_in_model: str | None = None) -> Layer:
        if device.type == "meta":
            raise ValueError("hotgemm: a checkpoint is checked as it is read, so the device must not be meta")
        stored = StoredLayer(name, set(self.layers[name]), self._shards, device, self._note, name_in_model)
        if self._reader is None:
            stored.refuse(max(stored.parts), f"is quantized, but {self._folder}/config.json has no quantization_config")
        if not stored.parts & {"weight", "scales", *_TELLING_PARTS}:
            stored.refuse(min(stored.parts), "is quantized, but is not the weight of one linear layer")
        plain, bias_factor, norm_eps = self._reader.decode(stored)
        bias = stored.take("bias", FLOATS, [plain.header.n]) if "bias" in stored.parts else None
        if bias is not None and bias_factor is not None:
            bias = (bias * bias_factor).to(bias.dtype)
        norm = None if norm_eps is None else (stored.take(_NORM_GAIN, FLOATS, [plain.header.k]), norm_eps)
        if stored.parts:
            stored.refuse(min(stored.parts), "has no meaning that hotgemm knows under this quantization_config")
        try:
            plain.header.check()
        except ValueError as error:
            raise ValueError(f"hotgemm: the checkpoint's layer {name}: {error}") from None
        return Layer(from_plain(plain, self._dtype), bias, norm)

    def items(self, device: torch.device) -> Iterator[tuple[str, Tensor | QuantizedWeight]]:
        for name in self.layers:
            weight, bias, norm = self.layer(name, device)
            yield key_of(name, "weight"), weight
            if bias is not None:
                yield key_of(name, "bias"), bias
            if norm is not None:
                self._note(f"Each layer norms its input: give linear rms_norm=(its {_NORM_GAIN}, {norm[1]}).")
                yield key_of(name, _NORM_GAIN), norm[0]
        for name in self.tensors:
            yield name, self.tensor(name, device)
        if self.activation_scales:
            self._note(
                "This checkpoint scales its activation functions: divide the result of each by its scales, "
                f"such as {self.activation_scales[0]}."
            )

    def _tells(self, name: str) -> bool:
        """Whether this tensor shows that its layer is quantized."""
        part, dtype = name.rpartition(".")[2], self._shards.stored_dtype(name)
        if part == "scales":  # a vector belongs to an activation function, or is an ordinary parameter
            return self._reader is not None and len(self._shards.shape(name)) > 1
        return part in _TELLING_PARTS or dtype.startswith("F8") or (part == "weight" and dtype[0] in "IU")

    def _owner(self, name: str) -> str | None:
        """The quantized layer that a tensor lies under, at any depth, so that none is passed over in silence."""
        while name:
            name = name.rpartition(".")[0]
            if name in self.layers:
                return name
        return None

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def reader_for(quantization: settings.Settings) -> Reader:
    method = quantization.choice("quant_method", *_READERS)
    refuse_transforms(quantization)
    return _READERS[method](quantization)
