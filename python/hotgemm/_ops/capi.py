"""The C API through ctypes, for the command line and developers' tools. `linear` does not come this way."""

from __future__ import annotations

import ctypes
import functools
import json
from typing import Any

import torch

from .. import _activations
from . import libraries

DTYPES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3}

_INVALID_ARGUMENT = 1


class Matrix(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("batch_stride", ctypes.c_int64),
        ("row_stride", ctypes.c_int64),
        ("column_stride", ctypes.c_int64),
    )


class Quantization(ctypes.Structure):
    _fields_ = (("format", ctypes.c_int32), ("group_size", ctypes.c_int32), ("reordered", ctypes.c_int32))


class Clamp(ctypes.Structure):
    _fields_ = (("limit", ctypes.c_float), ("alpha", ctypes.c_float), ("offset", ctypes.c_float))


class Problem(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("batch", ctypes.c_int64),
        ("m", ctypes.c_int64),
        ("n", ctypes.c_int64),
        ("k", ctypes.c_int64),
        ("alpha", ctypes.c_float),
        ("beta", ctypes.c_float),
        ("x", Matrix),
        ("weight", Matrix),
        ("bias", Matrix),
        ("out", Matrix),
        ("residual", Matrix),
        ("norm_gain", Matrix),
        ("norm_epsilon", ctypes.c_float),
        ("activation", ctypes.c_int32),
        ("quantization", Quantization),
        ("clamp", Clamp),
    )


class Options(ctypes.Structure):
    """Takes its fields as keywords, such as `Options(constant_weight=True, plan=found["plan"])`."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("sm_limit", ctypes.c_int32),
        ("portable", ctypes.c_int32),
        ("constant_weight", ctypes.c_int32),
        ("allow_tf32", ctypes.c_int32),
        ("batch_invariant", ctypes.c_int32),
        ("plan", ctypes.c_char_p),
        ("safe_launch_order", ctypes.c_int32),
        ("reserved", ctypes.c_int32),
    )

    def __init__(self, *, plan: str | None = None, **fields: int) -> None:
        if unknown := fields.keys() - {field[0] for field in self._fields_}:
            raise TypeError(f"hotgemm_options has no field {', '.join(sorted(unknown))}")
        super().__init__(size=ctypes.sizeof(self), plan=plan.encode() if plan else None, **fields)


def problem(
    x: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    rms_norm: tuple[torch.Tensor, float] | None = None,
    activation: _activations.Activation | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Problem:
    """Describes `x[m, k] @ weight[n, k].T`, where any matrix may have one batch dimension in front.

    Meta tensors, and no `out`, give a problem that can be planned but not run. The problem holds bare pointers: keep
    the tensors alive, and see to it that their sizes agree.
    """
    (m, k), n = x.shape[-2:], weight.shape[-2]
    (batch,) = torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2], (1,))
    code, clamp = _activations.encode(activation)
    if out is None:
        out = torch.empty(batch, m, _activations.columns(code, n), dtype=x.dtype, device="meta")
    gain, epsilon = rms_norm or (None, 0.0)
    operands = {"x": x, "weight": weight, "bias": bias, "out": out, "residual": residual, "norm_gain": gain}
    return Problem(
        size=ctypes.sizeof(Problem),
        batch=batch,
        m=m,
        n=n,
        k=k,
        alpha=alpha,
        beta=beta,
        norm_epsilon=epsilon,
        activation=code,
        clamp=Clamp(*clamp or ()),
        **{name: _matrix(tensor, slot) for slot, (name, tensor) in enumerate(operands.items()) if tensor is not None},
    )


def _matrix(tensor: torch.Tensor, slot: int) -> Matrix:
    # A meta tensor's address is its offset alone. Each slot gets a distant base, so that no two seem to overlap.
    base = (slot + 1) << 48 if tensor.is_meta else 0
    tensor = tensor[(None,) * (3 - tensor.dim())]
    batch_stride, row_stride, column_stride = tensor.stride()
    address = base + tensor.data_ptr()
    return Matrix(address, DTYPES[tensor.dtype], batch_stride if len(tensor) > 1 else 0, row_stride, column_stride)


def build_info() -> dict[str, Any]:
    info: dict[str, Any] = json.loads(_library().hotgemm_build_info())
    return info


def explain(problem: Problem, options: Options | None = None, card: str | None = None) -> dict[str, Any]:
    """The plan for the current device, or for a card such as "H100", which needs no GPU."""
    plan: dict[str, Any] = _ask(_library().hotgemm_explain, problem, options, card)
    return plan


def list_plans(problem: Problem, options: Options | None = None, card: str | None = None) -> list[dict[str, Any]]:
    """Every plan that the planner considers, the most promising first."""
    plans: list[dict[str, Any]] = _ask(_library().hotgemm_list_plans, problem, options, card)
    return plans


def scratch_bytes(problem: Problem, options: Options | None = None) -> int:
    needed = ctypes.c_size_t()
    _check(_library().hotgemm_scratch_bytes(problem, options, needed))
    return needed.value


def gemm(problem: Problem, options: Options | None = None) -> None:
    """Enqueues the product on PyTorch's current device and stream, with scratch from PyTorch's allocator."""
    scratch = torch.empty(scratch_bytes(problem, options), dtype=torch.uint8, device="cuda")
    stream = torch.cuda.current_stream().cuda_stream
    _check(_library().hotgemm_gemm(problem, options, scratch.data_ptr(), len(scratch), stream))


def _ask(function: Any, problem: Problem, options: Options | None, card: str | None) -> Any:
    answer = ctypes.c_char_p()
    _check(function(problem, options, None if card is None else card.encode(), answer))
    return json.loads(ctypes.string_at(answer))


def _check(status: int) -> None:
    if status:
        error = ValueError if status == _INVALID_ARGUMENT else RuntimeError
        raise error(_library().hotgemm_last_error().decode(errors="replace"))


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(libraries.find("libhotgemm.so")))
    call = (ctypes.POINTER(Problem), ctypes.POINTER(Options))
    library.hotgemm_scratch_bytes.argtypes = (*call, ctypes.POINTER(ctypes.c_size_t))
    library.hotgemm_gemm.argtypes = (*call, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    library.hotgemm_explain.argtypes = (*call, ctypes.c_char_p, ctypes.POINTER(ctypes.c_char_p))
    library.hotgemm_list_plans.argtypes = library.hotgemm_explain.argtypes
    library.hotgemm_last_error.restype = library.hotgemm_build_info.restype = ctypes.c_char_p
    return library
