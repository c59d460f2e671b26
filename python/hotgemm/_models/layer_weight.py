"""The `weight` of a quantized layer, which a model's own code and other libraries treat as a tensor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .._quantized.plain import Header, Plain
from .._quantized.weight import QuantizedWeight, from_plain

# Attributes of a tensor that need none of its values, and those that would give the address of a passing copy.
_DESCRIPTIVE = frozenset(
    {"dim", "element_size", "get_device", "grad", "grad_fn", "is_cpu", "is_cuda", "is_floating_point", "is_leaf"}
    | {"is_meta", "is_nested", "is_sparse", "itemsize", "layout", "ndim", "nelement", "numel", "requires_grad", "size"}
)
_ADDRESSES = frozenset({"data_ptr", "storage", "untyped_storage"})
_BINARY = ("add", "sub", "mul", "truediv", "pow", "matmul")
_OPERATORS = (
    *_BINARY,
    *(f"r{name}" for name in _BINARY),
    "neg",
    "abs",
    "getitem",
    "iter",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
)
_UPDATES = ("copy_", "add_", "sub_", "mul_", "div_", "addmm_", "__iadd__", "__isub__", "__imul__", "__itruediv__")

_HOW_TO_WRITE = "make the layer dense first, with `layer.weight = torch.nn.Parameter(layer.weight.dequantize())`"


class LayerWeight(QuantizedWeight):
    """Some rows of `whole`. PyTorch's operators read it as its dequantized matrix, which is made anew for each.

    An update, as when peft merges an adapter or RWKV rescales itself, makes `layer` dense. Other writes are refused:
    an initializer would otherwise overwrite trained weights, which it cannot tell from new ones.
    """

    def __init__(self, whole: QuantizedWeight, first_row: int, rows: int, layer: Any) -> None:
        self._whole, self._first_row, self._rows, self._layer = whole, first_row, rows, layer
        self._dtype = whole.dtype

    def alone(self) -> QuantizedWeight:
        """A copy, if `whole` has other rows too."""
        return self._whole if self._rows == self._whole._header.n else from_plain(self._plain(), self._dtype)

    def to(self, *arguments: Any, **keywords: Any) -> QuantizedWeight:
        return LayerWeight(self.alone().to(*arguments, **keywords), 0, self._rows, None)

    # What QuantizedWeight holds, found only when it is asked for: most callers want no more than a dtype or a device.

    @property
    def _header(self) -> Header:  # type: ignore[override]
        return replace(self._whole._header, n=self._rows)

    @property
    def _stored(self) -> Tensor | Plain:  # type: ignore[override]
        return self.alone()._stored

    @property
    def _for_operators(self) -> tuple[int, int, int]:  # type: ignore[override]
        return self._header.for_operators

    def _any_tensor(self) -> Tensor:
        return self._whole._any_tensor()

    def _plain(self) -> Plain:
        header, arrays = self._header, self._whole._plain().arrays()
        for name in arrays.keys() - {"order"}:
            first = self._first_row if name == "codes" else self._first_row // header.group[0]
            arrays[name] = arrays[name].narrow(0, first, header.arrays()[name][1][0])
        return Plain(header, **arrays)

    # Reading it as a tensor

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling() and function in (Tensor.matmul, Tensor.__getitem__):
            torch._dynamo.graph_break()  # Dynamo hands over `weight @ x` and `weight[x]` with the operands swapped
        kwargs = kwargs or {}
        written = [kwargs.get("out")]
        if _is_in_place(function.__name__):
            written.append(args[0] if args else kwargs.get("tensor"))  # nn.init passes it by name
        if any(isinstance(each, LayerWeight) for each in pytree.tree_leaves(written)):
            _refuse_write()
        args, kwargs = pytree.tree_map_only(LayerWeight, LayerWeight.dequantize, (args, kwargs))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"hotgemm: a quantized weight has no attribute {name!r}")
        if name in _ADDRESSES:
            raise AttributeError(f"hotgemm: a quantized weight has no {name}; {_HOW_TO_WRITE}")
        if name in _DESCRIPTIVE:
            return getattr(torch.empty((), dtype=self._dtype, device=self.device).expand(self.shape), name)
        return _refuse_write if _is_in_place(name) else getattr(self.dequantize(), name)

    def __len__(self) -> int:
        return self._rows

    # Writing to it. `data` and `detach` give no copy, in which a write would be lost in silence.

    @property
    def data(self) -> LayerWeight:
        return self

    @data.setter
    def data(self, value: Any) -> None:
        if self._layer is None:
            _refuse_write()
        self._layer.weight = nn.Parameter(value, requires_grad=False) if isinstance(value, Tensor) else value

    def detach(self) -> LayerWeight:
        return self

    def requires_grad_(self, requires_grad: bool = True) -> LayerWeight:
        return _refuse_write() if requires_grad else self

    def __setitem__(self, index: object, value: object) -> None:
        _refuse_write()


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _refuse_write(*arguments: object, **keywords: object) -> NoReturn:
    raise RuntimeError(f"hotgemm: a quantized weight cannot be changed in place; {_HOW_TO_WRITE}")


def _reading(name: str) -> Callable[..., Any]:
    return lambda weight, *operands: getattr(weight.dequantize(), name)(*operands)


def _assigning(name: str) -> Callable[..., Any]:
    def operator(weight: LayerWeight, *operands: Any, **keywords: Any) -> Any:
        if weight._layer is None:
            _refuse_write()
        if isinstance(weight._layer.weight, LayerWeight):  # an earlier write may have made it dense
            weight.data = weight._layer.weight.dequantize()
        with torch.no_grad():
            return getattr(weight._layer.weight, name)(*operands, **keywords)

    return operator


for _name in _OPERATORS:
    setattr(LayerWeight, f"__{_name}__", _reading(f"__{_name}__"))
for _name in _UPDATES:
    setattr(LayerWeight, _name, _assigning(_name))
