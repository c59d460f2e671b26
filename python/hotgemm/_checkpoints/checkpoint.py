"""`load_checkpoint`, and the object behind it, which reads a layer at a time."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .._quantized.weight import QuantizedWeight, from_plain
from . import awq, bitnet, compressed_tensors, fp8, gptq, native, settings
from .layer import FLOATS, Reader, StoredLayer
from .shards import Shards

_READERS: dict[str, Callable[[settings.Settings], Reader]] = {
    "gptq": gptq.Reader,
    "awq": awq.Reader,
    "compressed-tensors": compressed_tensors.Reader,
    "fp8": fp8.Reader,
    "bitnet": bitnet.Reader,
    native.METHOD: native.Reader,
}
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}

# The skip lists of exporters differ in name and syntax, so the tensors themselves tell which layers are quantized.
_TELLING_PARTS = {"qweight", "qzeros", "scales", "g_idx", "weight_packed", "weight_scale", "weight_scale_inv"}
_KV_CACHE_PARTS = {"k_scale", "v_scale", "kv_scale"}
_NORM_GAIN = "rms_norm.weight"


class Layer(NamedTuple):
    """The arguments of `linear` that give a quantized layer's result."""

    weight: QuantizedWeight
    bias: Tensor | None
    rms_norm: tuple[Tensor, float] | None


def load_checkpoint(
    path: str | os.PathLike[str], device: torch.device | str | int = "cpu"
) -> dict[str, Tensor | QuantizedWeight]:
    """Reads a GPTQ, AWQ, compressed-tensors, fp8 or BitNet checkpoint, a layer at a time.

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
        self._reader = None if found is None else _READERS[found.choice("quant_method", *_READERS)](found)
        self._shards = Shards(path)
        self.notes: list[str] = []
        self.layers: dict[str, set[str]] = {_split(name)[0]: set() for name in self._shards.names if self._tells(name)}
        self.tensors: list[str] = []
        for name in self._shards.names:
            layer, part = _split(name)
            if layer in self.layers and part not in _KV_CACHE_PARTS:
                self.layers[layer].add(part)
            else:
                self.tensors.append(name)

    def nbytes(self, layer: str) -> int:
        """What a quantized layer takes in the files."""
        return sum(self._shards.nbytes(f"{layer}.{part}") for part in self.layers[layer])

    def tensor(self, name: str, device: torch.device) -> Tensor:
        return self._shards.read(name, device)

    def layer(self, name: str, device: torch.device) -> Layer:
        if device.type == "meta":
            raise ValueError("hotgemm: a checkpoint is checked as it is read, so the device must not be meta")
        stored = StoredLayer(name, set(self.layers[name]), self._shards, device, self._note)
        if self._reader is None:
            stored.refuse(max(stored.parts), f"is quantized, but {self._folder}/config.json has no quantization_config")
        if not stored.parts & {"weight", *_TELLING_PARTS}:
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
            yield f"{name}.weight", weight
            if bias is not None:
                yield f"{name}.bias", bias
            if norm is not None:
                self._note(f"Each layer norms its input: give linear rms_norm=(its {_NORM_GAIN}, {norm[1]}).")
                yield f"{name}.{_NORM_GAIN}", norm[0]
        for name in self.tensors:
            yield name, self.tensor(name, device)

    def _tells(self, name: str) -> bool:
        """Whether this tensor shows that its layer is quantized."""
        part, dtype = _split(name)[1], self._shards.stored_dtype(name)
        return part in _TELLING_PARTS or dtype.startswith("F8") or (part == "weight" and dtype[0] in "IU")

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def _split(name: str) -> tuple[str, str]:
    if name.endswith(f".{_NORM_GAIN}"):
        return name.removesuffix(f".{_NORM_GAIN}"), _NORM_GAIN
    layer, _, part = name.rpartition(".")
    return layer, part
