"""`QuantizedWeight`, `quantize`, and the package's own ways to make one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import _routing
from . import packing, rounding, state
from .formats import FORMATS, Format
from .plain import Header, Plain, grouped_formats

_DEFAULT_GROUP_SIZE = 128


class QuantizedWeight:
    """An `[N, K]` weight in a low-bit format, for `linear`. It never changes once made.

    `quantize` makes one from a matrix, and `QuantizedWeight(other.state_dict())` from the saved form, on the device of
    its codes.
    """

    __module__ = "hotgemm"  # the name in pickles, which must outlive any rearrangement of the package

    _header: Header
    _dtype: torch.dtype
    _stored: Tensor | Plain  # packed on a GPU, and plain anywhere else
    _for_operators: tuple[int, int, int]

    def __init__(self, state_dict: Mapping[str, Tensor]) -> None:
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"hotgemm: state_dict must be a dict of tensors, but is {type(state_dict).__name__}; "
                "hotgemm.quantize makes a QuantizedWeight from a matrix"
            )
        try:
            plain, dtype = state.read(state_dict)
        except ValueError as error:
            raise ValueError(f"hotgemm: not a QuantizedWeight's state_dict: {error}") from None
        self._hold(plain.header, _stored_form(plain), dtype)

    @property
    def format(self) -> str:
        return self._header.format

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._header.n, self._header.k))

    @property
    def group_size(self) -> int | None:
        """The columns that share a scale. None for a whole row, and in a format that leaves no choice."""
        return self._header.group_size or None

    @property
    def dtype(self) -> torch.dtype:
        """What `dequantize` gives by default. It does not bind the dtype of x."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._any_tensor().device

    @property
    def nbytes(self) -> int:
        """The memory that it takes on its device, scales included."""
        stored = self._stored
        return stored.nbytes if isinstance(stored, Tensor) else sum(each.nbytes for each in stored.arrays().values())

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The matrix that this weight stands for, on its device."""
        if dtype is not None and dtype not in (*_routing.KERNEL_DTYPES, torch.float64):
            raise TypeError(f"hotgemm: dtype must be float16, bfloat16, float32 or float64, but is {dtype!r}")
        return self._plain().dequantize(dtype or self._dtype)

    def to(self, *arguments: Any, **keywords: Any) -> QuantizedWeight:
        """Takes the arguments of `Tensor.to`, and waits for the copy. A dtype changes `dtype`, and no code or scale."""
        device, dtype, _, _ = torch._C._nn._parse_to(*arguments, **keywords)
        if dtype is not None and dtype not in _routing.KERNEL_DTYPES:
            raise TypeError(f"hotgemm: a quantized weight's dtype is float16, bfloat16 or float32, not {dtype}")
        stored = self._stored
        if device is not None and torch.empty(0, device=device).device != self.device:
            between_gpus = isinstance(stored, Tensor) and device.type == "cuda"
            stored = stored.to(device) if between_gpus else _stored_form(self._plain().to(device))
        if stored is self._stored and dtype in (None, self._dtype):
            return self
        return _holding(self._header, stored, dtype or self._dtype)

    def cpu(self) -> QuantizedWeight:
        return self.to("cpu")

    def cuda(self, device: torch.device | str | int | None = None) -> QuantizedWeight:
        return self.to("cuda" if device is None else device)

    def state_dict(self) -> dict[str, Tensor]:
        """The plain, versioned form that docs/quantization.md describes. It is a copy, and what pickling writes."""
        return state.write(self._plain().to(self.device, copy=True), self._dtype)

    def __reduce__(self) -> tuple[type[QuantizedWeight], tuple[dict[str, Tensor]]]:
        return QuantizedWeight, (self.state_dict(),)

    def __repr__(self) -> str:
        groups = f", group_size={self.group_size}" if self._header.traits.scales.group_sizes else ""
        return f"QuantizedWeight({self.format}, shape={list(self.shape)}{groups}, {self.dtype}, device={self.device})"

    def _hold(self, header: Header, stored: Tensor | Plain, dtype: torch.dtype) -> None:
        self._header, self._stored, self._dtype, self._for_operators = header, stored, dtype, header.for_operators
        if isinstance(stored, Tensor):
            # As mark_static_address would, without its slow import: compiled CUDA graphs then read it in place.
            stored._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
            if stored.is_cuda:  # so that constant_weight holds from the first call, on any stream
                torch.cuda.current_stream(stored.device).synchronize()

    def _plain(self) -> Plain:
        return packing.unpack(self._stored, self._header) if isinstance(self._stored, Tensor) else self._stored

    def _any_tensor(self) -> Tensor:
        return self._stored if isinstance(self._stored, Tensor) else self._stored.codes


# Unpickling only calls the constructor, which checks its tensors.
torch.serialization.add_safe_globals([QuantizedWeight])


def quantize(weight: Tensor, format: Format, *, group_size: int | None = _DEFAULT_GROUP_SIZE) -> QuantizedWeight:  # noqa: A002
    """Rounds a matrix to a low-bit format, on its own device, and waits for the result.

    Args:
        weight: `[N, K]`, of a floating-point dtype, with any strides.
        format: The name of a format, such as "int4" or "fp8". docs/quantization.md describes them all.
        group_size: The columns that share a scale, in a format that leaves a choice: 32, 64, 128, or None (also -1
            or K) for a whole row.
    """
    if not isinstance(weight, Tensor) or weight.dtype not in (*_routing.KERNEL_DTYPES, torch.float64):
        found = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
        raise TypeError(f"hotgemm: weight must be a float16, bfloat16, float32 or float64 tensor, but is {found}")
    if weight.dim() != 2:
        raise ValueError(f"hotgemm: weight must have shape [N, K], but has shape {list(weight.shape)}")
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"hotgemm: format must be one of {', '.join(FORMATS)}, but is {format!r}")
    n, k = weight.shape
    header = Header(format, n, k, _checked_group_size(group_size, format, k))
    try:
        header.check()
    except ValueError as error:
        raise ValueError(f"hotgemm: {error}") from None
    weight = weight.detach().float() if weight.dtype is torch.float64 else weight.detach()
    if weight.is_meta:
        return from_plain(Plain.empty(header, weight.device), weight.dtype)
    plain = packing.quantize(weight, header) if _routing.is_on_gpu(weight) else rounding.quantize(weight, header)
    return from_plain(plain, weight.dtype)


def from_plain(plain: Plain, dtype: torch.dtype) -> QuantizedWeight:
    return _holding(plain.header, _stored_form(plain), dtype)


def concatenate(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """The rows of all the weights, exactly, as for q, k and v. Raises ValueError if no one weight can hold them."""
    first = weights[0]
    if any(
        (replace(each._header, n=0), each.device) != (replace(first._header, n=0), first.device) for each in weights
    ):
        raise ValueError(f"hotgemm: weights must differ only in N to merge, column order included, but are {weights}")
    rows = first._header.group[0]
    if any(each.shape[0] % rows for each in weights[:-1]):
        raise ValueError(
            f"hotgemm: {first.format} weights merge only in whole blocks of {rows} rows, but are {weights}"
        )
    parts = [each._plain().arrays() for each in weights]
    orders = [part.pop("order") for part in parts if "order" in part]
    if not all(torch.equal(order, orders[0]) for order in orders):
        raise ValueError("hotgemm: weights must have the same column order to merge, but these differ")
    arrays = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    header = replace(first._header, n=len(arrays["codes"]))
    return from_plain(Plain(header, **arrays, **({"order": orders[0]} if orders else {})), first.dtype)


def select_rows(weight: QuantizedWeight, rows: Tensor) -> QuantizedWeight:
    """Exactly these rows, in this order. Raises ValueError if rows would then share a scale that did not before."""
    header, arrays = replace(weight._header, n=len(rows)), weight._plain().arrays()
    size = header.group[0]
    blocks = rows[::size] // size
    if not torch.equal(rows // size, blocks.repeat_interleave(size)[: len(rows)]):
        raise ValueError(f"hotgemm: {header.format} weights split only in whole blocks of {size} rows")
    for name in arrays.keys() - {"order"}:
        arrays[name] = arrays[name][rows if len(arrays[name]) == weight.shape[0] else blocks]
    return from_plain(Plain(header, **arrays), weight.dtype)


def _checked_group_size(group_size: int | None, format_name: str, k: int) -> int:
    layout = FORMATS[format_name].scales
    whole_row = layout.columns is None and group_size in (None, -1, k)
    if group_size is not None and group_size in layout.group_sizes:
        return int(group_size)
    if layout.group_sizes and not whole_row:
        choices = ", ".join(map(str, layout.group_sizes))
        raise ValueError(f"hotgemm: group_size must be {choices}, or None for a whole row, but is {group_size!r}")
    if not whole_row and group_size not in (_DEFAULT_GROUP_SIZE, layout.columns or _DEFAULT_GROUP_SIZE):
        raise ValueError(
            f"hotgemm: only {grouped_formats()} takes a group_size, but it is {group_size!r} for {format_name}"
        )
    return 0


def _stored_form(plain: Plain) -> Tensor | Plain:
    """It shares no memory with `plain`, whose arrays may be the caller's or lie in a mapped file."""
    device = plain.codes.device
    if _routing.is_on_gpu(plain.codes):
        return packing.pack(plain.to(device))
    return Plain(plain.header, **plain.header.traits.as_if_packed(plain.to(device, copy=True).arrays()))


def _holding(header: Header, stored: Tensor | Plain, dtype: torch.dtype) -> QuantizedWeight:
    weight = QuantizedWeight.__new__(QuantizedWeight)
    weight._hold(header, stored, dtype)
    return weight
