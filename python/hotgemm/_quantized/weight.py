"""`QuantizedWeight`, `quantize`, and the package's own ways to make one."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import _routing
from . import merging, packing, rounding, state
from .formats import FORMATS, Format
from .plain import Header, Plain, grouped_formats

_DEFAULT_GROUP_SIZE = 128


class QuantizedWeight:
    """A weight in a low-bit format: `[N, K]` for `linear`, or a stack `[E, N, K]` for `experts`. It never changes.

    `quantize` makes one from a tensor, and `QuantizedWeight(other.state_dict())` from the saved form, on the device of
    its codes.
    """

    __module__ = "hotgemm"  # the name in pickles, which must outlive any rearrangement of the package

    _header: Header
    _dtype: torch.dtype
    _stored: Tensor | Plain  # packed on a GPU, and plain anywhere else
    _for_operators: tuple[int, int, int]
    _is_stack = False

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
        return self._header.shape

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
        """The tensor that this weight stands for, on its device."""
        if dtype is not None and dtype not in (*_routing.KERNEL_DTYPES, torch.float64):
            raise TypeError(f"hotgemm: dtype must be float16, bfloat16, float32 or float64, but is {dtype!r}")
        if not self._is_stack:
            return self._plain().dequantize(dtype or self._dtype)
        result = torch.empty(self.shape, dtype=dtype or self._dtype, device=self.device)
        for experts in self._header.chunks():
            result[experts] = self._plain_of(experts).dequantize(result.dtype)
        return result

    def __getitem__(self, experts: int | slice) -> QuantizedWeight:
        """A copy of one expert's matrix, or a smaller stack."""
        if not self._is_stack:
            raise TypeError(f"hotgemm: only a stack of experts can be indexed, but this is {self}")
        count = self._header.experts
        if isinstance(experts, slice):
            if not (chosen := range(count)[experts]) or chosen.step < 0:
                raise IndexError(f"hotgemm: a slice must take an expert at least, in rising order, but is {experts}")
            return from_plain(self._plain_of(experts), self._dtype)
        if not -count <= (index := operator.index(experts)) < count:
            raise IndexError(f"hotgemm: there is no expert {index} among {count}")
        return from_plain(self._plain_of(slice(index, index + 1 or None))[0], self._dtype)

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
        self._is_stack = header.experts > 0
        if isinstance(stored, Tensor):
            # As mark_static_address would, without its slow import: compiled CUDA graphs then read it in place.
            stored._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
            if stored.is_cuda:  # so that constant_weight holds from the first call, on any stream
                torch.cuda.current_stream(stored.device).synchronize()

    def _dequantize_for(self, dtype: torch.dtype) -> Tensor:
        """For a product in `dtype`, but in fp32 where the format may lie outside the range of `dtype`."""
        return self.dequantize(torch.float32 if dtype is torch.float16 and self._header.traits.exceeds_fp16 else dtype)

    def _plain(self) -> Plain:
        return packing.unpack(self._stored, self._header) if isinstance(self._stored, Tensor) else self._stored

    def _plain_of(self, experts: slice) -> Plain:
        stored, header = self._stored, self._header
        if isinstance(stored, Tensor):
            return packing.unpack(packing.select_experts(stored, header, experts), header.of_experts(experts))
        return stored[experts]

    def _any_tensor(self) -> Tensor:
        return self._stored if isinstance(self._stored, Tensor) else self._stored.codes


# Unpickling only calls the constructor, which checks its tensors.
torch.serialization.add_safe_globals([QuantizedWeight])


def quantize(weight: Tensor, format: Format, *, group_size: int | None = _DEFAULT_GROUP_SIZE) -> QuantizedWeight:  # noqa: A002
    """Rounds a weight to a low-bit format, on its own device, and waits for the result.

    Args:
        weight: `[N, K]`, or `[E, N, K]` for a stack of experts, of a floating-point dtype, with any strides.
        format: The name of a format, such as "int4" or "fp8". docs/quantization.md describes them all.
        group_size: The columns that share a scale, in a format that leaves a choice: 32, 64, 128, or None (also -1
            or K) for a whole row.
    """
    if not isinstance(weight, Tensor) or weight.dtype not in (*_routing.KERNEL_DTYPES, torch.float64):
        found = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
        raise TypeError(f"hotgemm: weight must be a float16, bfloat16, float32 or float64 tensor, but is {found}")
    if weight.dim() < 2 or weight.dim() > 3 or 0 in weight.shape[:-2]:
        raise ValueError(
            f"hotgemm: weight must have shape [E, N, K] with E > 0, or [N, K], but has shape {list(weight.shape)}"
        )
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"hotgemm: format must be one of {', '.join(FORMATS)}, but is {format!r}")
    *batch, n, k = weight.shape
    header = Header(format, n, k, _checked_group_size(group_size, format, k), False, *batch)
    try:
        header.check()
    except ValueError as error:
        raise ValueError(f"hotgemm: {error}") from None
    weight = weight.detach().float() if weight.dtype is torch.float64 else weight.detach()
    if weight.is_meta:
        return from_plain(Plain.empty(header, weight.device), weight.dtype)
    plain = packing.quantize(weight, header) if _routing.is_on_gpu(weight) else rounding.quantize(weight, header)
    return from_plain(plain, weight.dtype, copy=False)


def from_plain(plain: Plain, dtype: torch.dtype, *, copy: bool = True) -> QuantizedWeight:
    """Without `copy` the weight may keep the arrays, so nothing else may hold them."""
    return _holding(plain.header, _stored_form(plain, copy=copy), dtype)


def concatenate(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """The rows of all the weights, exactly, as for q, k and v. Raises ValueError if no one weight can hold them."""
    return from_plain(merging.concatenate([each._plain() for each in weights]), weights[0].dtype)


def select_rows(weight: QuantizedWeight, rows: Tensor) -> QuantizedWeight:
    """Exactly these rows, in this order. Raises ValueError if rows would then share a scale that did not before."""
    return from_plain(merging.select_rows(weight._plain(), rows), weight.dtype)


def stack(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """The matrices as experts, exactly. Raises ValueError if no one weight can hold them."""
    return from_plain(merging.stack((each._plain() for each in weights), len(weights)), weights[0].dtype)


def as_stack(weight: QuantizedWeight) -> QuantizedWeight:
    """A matrix as the only expert of a stack. Where it can, it shares the matrix's memory."""
    header, stored = replace(weight._header, experts=1), weight._stored
    if isinstance(stored, Tensor):
        return _holding(header, packing.as_stack(stored), weight.dtype)
    return _holding(header, Plain(header, **{name: each[None] for name, each in stored.arrays().items()}), weight.dtype)


def _checked_group_size(group_size: int | None, format_name: str, k: int) -> int:
    layout = FORMATS[format_name].scales
    if group_size is None:  # also what a weight reports in a format that leaves no choice
        return 0
    whole_row = layout.columns is None and group_size in (-1, k)
    if group_size in layout.group_sizes:
        return int(group_size)
    if layout.group_sizes and not whole_row:
        choices = ", ".join(map(str, layout.group_sizes))
        raise ValueError(f"hotgemm: group_size must be {choices}, or None for a whole row, but is {group_size!r}")
    if not whole_row and group_size not in (_DEFAULT_GROUP_SIZE, layout.columns or _DEFAULT_GROUP_SIZE):
        raise ValueError(
            f"hotgemm: only {grouped_formats()} take a group_size, but it is {group_size!r} for {format_name}"
        )
    return 0


def _stored_form(plain: Plain, *, copy: bool = True) -> Tensor | Plain:
    """With `copy` it shares no memory with `plain`, whose arrays may be the caller's or lie in a mapped file."""
    device = plain.codes.device
    if _routing.is_on_gpu(plain.codes):
        return packing.pack(plain.to(device))
    return Plain(plain.header, **plain.header.traits.as_if_packed(plain.to(device, copy=copy).arrays()))


def _holding(header: Header, stored: Tensor | Plain, dtype: torch.dtype) -> QuantizedWeight:
    weight = QuantizedWeight.__new__(QuantizedWeight)
    weight._hold(header, stored, dtype)
    return weight
