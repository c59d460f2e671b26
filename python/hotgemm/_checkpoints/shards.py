"""The tensors in one safetensors file or in several, read one at a time."""

from __future__ import annotations

import functools
import math
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from .. import _json_files
from .settings import Settings

_INDEX = "model.safetensors.index.json"
_INDEX_NAMES = "*.safetensors.index*.json"
_SHARD_NAME = re.compile(r"-\d+-of-\d+\.safetensors$")
_LFS_POINTER = b"version https://git-lfs"


class Shards:
    def __init__(self, path: Path) -> None:
        """`path` is a folder or any file in it. A safetensors file that is no shard is read by itself."""
        self.entry = path = _entry_for(path)
        listed = {} if path.suffix == ".safetensors" else _read_index(path)
        files = {file: _open(file) for file in sorted(set(listed.values())) or [path]}
        contents = {file: set(handle.keys()) for file, handle in files.items()}
        for name, file in listed.items():
            if name not in contents[file]:
                raise ValueError(f"hotgemm: {file} lacks the tensor {name}, which {path.name} puts there")
        homes: dict[str, Path] = {}
        for file, names in contents.items():
            for name in sorted(names):
                if name in homes and name not in listed:
                    raise ValueError(f"hotgemm: {homes[name]} and {file} both hold {name}, which {path.name} omits")
                homes[name] = listed.get(name, file)
        self._handles = {name: files[file] for name, file in homes.items()}
        self.names = list(homes)

    def stored_dtype(self, name: str) -> str:
        """As the file spells it, such as "F8_E4M3"."""
        return str(self._handles[name].get_slice(name).get_dtype())

    def shape(self, name: str) -> list[int]:
        return list(self._handles[name].get_slice(name).get_shape())

    def nbytes(self, name: str) -> int:
        bits = re.search(r"\d+", self.stored_dtype(name))
        return math.prod(self.shape(name)) * (int(bits[0]) if bits else 8) // 8

    def read(self, name: str, device: torch.device) -> Tensor:
        """The tensor has memory of its own, which no change to the file reaches."""
        import safetensors

        try:
            tensor: Tensor = self._handles[name].get_tensor(name)
        except (safetensors.SafetensorError, RuntimeError) as error:
            raise ValueError(f"hotgemm: the checkpoint's tensor {name} cannot be read: {error}") from None
        return tensor.to(device, copy=_backend() == {})


def _entry_for(path: Path) -> Path:
    """The file that lists the tensors: an index, or the only file of them."""
    if path.is_dir():
        return _entry_of(path)
    if path.suffix == ".safetensors" and path.name != "model.safetensors":  # a shard may have any other name
        for index in sorted(path.parent.glob(_INDEX_NAMES)):
            if not index.name.startswith(".") and path in _read_index(index).values():
                return index
    if _SHARD_NAME.search(path.name):
        raise FileNotFoundError(f"hotgemm: {path} is a shard, but {_INDEX} is missing or does not list it")
    return path if path.suffix == ".safetensors" or path.match(_INDEX_NAMES) else _entry_of(path.parent)


def _entry_of(folder: Path) -> Path:
    """The folder's only file of tensors, or its index. The usual names come first, as in transformers."""
    for pattern in ("model.safetensors", _INDEX, _INDEX_NAMES, "*.safetensors"):
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if found and _SHARD_NAME.search(found[0].name):
            raise FileNotFoundError(f"hotgemm: {found[0]} is a shard, but {_INDEX} is missing")
        if len(found) > 1:
            raise ValueError(f"hotgemm: {folder} holds {', '.join(path.name for path in found)}: name one of them")
        if found:
            return found[0]
    raise FileNotFoundError(f"hotgemm: {folder} holds no .safetensors file, and hotgemm reads no other kind")


def _read_index(path: Path) -> dict[str, Path]:
    index = Settings(_json_files.read_object(path), f"{path}: ")
    weight_map = index.section("weight_map")
    if not weight_map.values:
        index.refuse("weight_map", "the file of each tensor")
    files = {name: Path(file.strip()) for name, file in weight_map.values.items() if isinstance(file, str)}
    for name in weight_map.values:
        if name not in files or files[name].is_absolute() or ".." in files[name].parts or not files[name].name:
            weight_map.refuse(name, "a file in the same folder")
    return {name: path.parent / file for name, file in files.items()}


@functools.cache
def _backend() -> dict[str, Any]:
    """Before 0.8, safetensors can only map a file. Its tensors are then views, whose pages stay in the process."""
    import safetensors

    return {"backend": "pread"} if TorchVersion(safetensors.__version__) >= "0.8" else {}


def _open(path: Path) -> Any:
    import safetensors  # here, so that importing hotgemm stays quick

    if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises for a name that is too long)
        raise FileNotFoundError(f"hotgemm: the checkpoint's file {path} is missing")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"hotgemm: {path} is a Git LFS pointer and holds no tensors: run `git lfs pull`")
    try:
        return safetensors.safe_open(path, framework="pt", **_backend())
    except safetensors.SafetensorError as error:
        raise ValueError(f"hotgemm: {path} is damaged or incomplete: {error}") from None
