"""The C API through ctypes, for plans, the command line and developers' tools. `linear` runs through binding.py."""

from __future__ import annotations

import ctypes
import functools
import json
from typing import TYPE_CHECKING, Any

import torch

from .. import _activations
from . import libraries

if TYPE_CHECKING:
    from .._linear import Weight

DTYPES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3}
_ALL_DTYPES = DTYPES | {torch.int32: 4, torch.int64: 5, torch.int8: 6, torch.float8_e4m3fn: 7}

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
        ("x_scales", Matrix),
    )


class ExpertsProblem(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        *((name, ctypes.c_int64) for name in ("tokens", "top_k", "experts", "hidden", "intermediate")),
        *((name, Matrix) for name in ("x", "ids", "weights", "out", "gate_up", "down")),
        ("gate_up_quantization", Quantization),
        ("down_quantization", Quantization),
        *((name, Matrix) for name in ("gate_up_bias", "down_bias", "residual", "norm_gain")),
        ("norm_epsilon", ctypes.c_float),
        ("activation", ctypes.c_int32),
        ("clamp", Clamp),
        ("interleaved", ctypes.c_int32),
    )


class GroupedProblem(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        *((name, ctypes.c_int64) for name in ("groups", "m", "n", "k")),
        *((name, Matrix) for name in ("x", "weight", "offsets", "bias", "out")),
        ("quantization", Quantization),
        ("activation", ctypes.c_int32),
        ("clamp", Clamp),
        ("reserved", ctypes.c_int32),
    )


AnyProblem = Problem | ExpertsProblem | GroupedProblem

# The function that runs each kind of problem, and how the names of its companions start.
_FUNCTIONS: dict[type[AnyProblem], tuple[str, str]] = {
    Problem: ("hotgemm_gemm", "hotgemm_"),
    ExpertsProblem: ("hotgemm_experts", "hotgemm_experts_"),
    GroupedProblem: ("hotgemm_grouped", "hotgemm_grouped_"),
}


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
    )

    def __init__(self, *, plan: str | None = None, **fields: int) -> None:
        if unknown := fields.keys() - {field[0] for field in self._fields_}:
            raise TypeError(f"hotgemm_options has no field {', '.join(sorted(unknown))}")
        super().__init__(size=ctypes.sizeof(self), plan=plan.encode() if plan else None, **fields)


def problem(
    x: torch.Tensor,
    weight: Weight,
    out: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    rms_norm: tuple[torch.Tensor, float] | None = None,
    activation: _activations.Activation | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    x_scales: torch.Tensor | None = None,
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
        quantization=_quantization(weight),
        clamp=Clamp(*clamp or ()),
        **_matrices(x=x, weight=weight, bias=bias, out=out, residual=residual, norm_gain=gain, x_scales=x_scales),
    )


def experts_problem(
    x: torch.Tensor,
    gate_up: Weight,
    down: Weight,
    ids: torch.Tensor,
    weights: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    activation: _activations.Activation | None = "swiglu",
    rms_norm: tuple[torch.Tensor, float] | None = None,
    **addends: torch.Tensor | None,
) -> ExpertsProblem:
    """Like `problem`, for `hotgemm.experts` with a matrix as x. `addends` are the biases and the residual."""
    (tokens, top_k), (experts, hidden, intermediate) = ids.shape, down.shape
    code, clamp = _activations.encode(activation)
    out = torch.empty(x.shape, dtype=x.dtype, device="meta") if out is None else out
    gain, epsilon = rms_norm or (None, 0.0)
    return ExpertsProblem(
        *(ctypes.sizeof(ExpertsProblem), tokens, top_k, experts, hidden, intermediate),
        gate_up_quantization=_quantization(gate_up),
        down_quantization=_quantization(down),
        norm_epsilon=epsilon,
        activation=code,
        clamp=Clamp(*clamp or ()),
        **_matrices(x=x, ids=ids, weights=weights, out=out, gate_up=gate_up, down=down, norm_gain=gain, **addends),
    )


def grouped_problem(
    x: torch.Tensor,
    weight: Weight,
    offsets: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    activation: _activations.Activation | None = None,
) -> GroupedProblem:
    """Like `problem`, for `hotgemm.grouped_linear`."""
    m, (groups, n, k) = len(x), weight.shape
    code, clamp = _activations.encode(activation)
    if out is None:
        out = torch.empty(m, _activations.columns(code, n), dtype=x.dtype, device="meta")
    return GroupedProblem(
        *(ctypes.sizeof(GroupedProblem), groups, m, n, k),
        quantization=_quantization(weight),
        activation=code,
        clamp=Clamp(*clamp or ()),
        **_matrices(x=x, weight=weight, offsets=offsets, bias=bias, out=out),
    )


def _quantization(weight: Weight) -> Quantization:
    if isinstance(weight, torch.Tensor):
        return Quantization()
    return Quantization(weight._header.traits.code, weight._header.group_size, weight._header.reordered)


def _matrices(**operands: Weight | None) -> dict[str, Matrix]:
    return {name: _matrix(each, slot) for slot, (name, each) in enumerate(operands.items()) if each is not None}


def _matrix(operand: Weight, slot: int) -> Matrix:
    # A meta tensor's address is its offset alone. Each slot gets a distant base, so that no two seem to overlap.
    base = (slot + 1) << 48 if operand.device.type == "meta" else 0
    if not isinstance(operand, torch.Tensor):
        return Matrix(base + operand._any_tensor().data_ptr())
    tensor = operand[(None,) * (3 - operand.dim())]
    batch_stride, *strides = tensor.stride()
    return Matrix(base + tensor.data_ptr(), _ALL_DTYPES[tensor.dtype], batch_stride if len(tensor) > 1 else 0, *strides)


def build_info() -> dict[str, Any]:
    info: dict[str, Any] = json.loads(_library().hotgemm_build_info())
    return info


def explain(problem: AnyProblem, options: Options | None = None, card: str | None = None) -> dict[str, Any]:
    """The plan for the current device, or for a card such as "H100", which needs no GPU."""
    plan: dict[str, Any] = _ask("explain", problem, options, card)
    return plan


def list_plans(problem: AnyProblem, options: Options | None = None, card: str | None = None) -> list[dict[str, Any]]:
    """Every plan that the planner considers, the most promising first."""
    plans: list[dict[str, Any]] = _ask("list_plans", problem, options, card)
    return plans


def scratch_bytes(problem: AnyProblem, options: Options | None = None) -> int:
    needed = ctypes.c_size_t()
    _check(_companion("scratch_bytes", problem)(problem, options, needed))
    return needed.value


def gemm(problem: AnyProblem, options: Options | None = None) -> None:
    """Enqueues the problem on PyTorch's current device and stream, with scratch from PyTorch's allocator."""
    scratch = torch.empty(scratch_bytes(problem, options), dtype=torch.uint8, device="cuda")
    stream = torch.cuda.current_stream().cuda_stream
    enqueue = getattr(_library(), _FUNCTIONS[type(problem)][0])
    _check(enqueue(problem, options, scratch.data_ptr(), len(scratch), stream))


def _companion(name: str, problem: AnyProblem) -> Any:
    return getattr(_library(), _FUNCTIONS[type(problem)][1] + name)


def _ask(name: str, problem: AnyProblem, options: Options | None, card: str | None) -> Any:
    answer = ctypes.c_char_p()
    _check(_companion(name, problem)(problem, options, None if card is None else card.encode(), answer))
    return json.loads(ctypes.string_at(answer))


def _check(status: int) -> None:
    if status:
        error = ValueError if status == _INVALID_ARGUMENT else RuntimeError
        raise error(_library().hotgemm_last_error().decode(errors="replace"))


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(libraries.find("libhotgemm.so")))
    for kind, (enqueue, prefix) in _FUNCTIONS.items():
        call = (ctypes.POINTER(kind), ctypes.POINTER(Options))
        getattr(library, enqueue).argtypes = (*call, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
        getattr(library, prefix + "scratch_bytes").argtypes = (*call, ctypes.POINTER(ctypes.c_size_t))
        for name in ("explain", "list_plans"):
            getattr(library, prefix + name).argtypes = (*call, ctypes.c_char_p, ctypes.POINTER(ctypes.c_char_p))
    library.hotgemm_last_error.restype = library.hotgemm_build_info.restype = ctypes.c_char_p
    return library
