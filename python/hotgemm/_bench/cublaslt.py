"""cuBLASLt's algorithms for one product, through ctypes on the library that PyTorch has loaded.

PyTorch asks cuBLASLt's heuristic for one algorithm. A careful engine asks for all and times them, so that is the
opponent to beat. The constants and structs follow cublasLt.h.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

import torch

Algorithm = Callable[[torch.Tensor], None]
"""Enqueues the product on the current stream, for a weight laid out like the one that it was found for."""

_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_32F = 68
_COMPUTE_32F_FAST_TF32 = 77
_DESC_TRANSA = 3
_DESC_TRANSB = 4
_PREF_MAX_WORKSPACE_BYTES = 1
_PREF_REDUCTION_SCHEME_MASK = 3
_REDUCTION_SCHEME_COMPUTE_TYPE = 2

_MOST_ALGORITHMS = 16
_WORKSPACE_BYTES = 64 * 2**20


class _HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


_SIGNATURES = {
    "Create": [POINTER(c_void_p)],
    "Destroy": [c_void_p],
    "MatmulDescCreate": [POINTER(c_void_p), c_int, c_int],
    "MatmulDescSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
    "MatmulDescDestroy": [c_void_p],
    "MatrixLayoutCreate": [POINTER(c_void_p), c_int, c_uint64, c_uint64, c_int64],
    "MatrixLayoutDestroy": [c_void_p],
    "MatmulPreferenceCreate": [POINTER(c_void_p)],
    "MatmulPreferenceSetAttribute": [c_void_p, c_int, c_void_p, c_size_t],
    "MatmulPreferenceDestroy": [c_void_p],
    "MatmulAlgoGetHeuristic": [*[c_void_p] * 7, c_int, POINTER(_HeuristicResult), POINTER(c_int)],
    "Matmul": [*[c_void_p] * 14, c_size_t, c_void_p],
}


class CublasLtError(RuntimeError):
    """cuBLASLt is missing, or refused a call."""


@contextlib.contextmanager
def algorithms(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, tf32: bool) -> Iterator[list[Algorithm]]:
    """The heuristic's candidates for `out = x @ weight.T` that keep partial sums in fp32, as hotgemm does."""
    workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=x.device)
    one, zero = c_float(1), c_float(0)
    with contextlib.ExitStack() as stack:
        handle = _create(stack, "")
        operation = _create(
            stack, "MatmulDesc", _COMPUTE_32F_FAST_TF32 if tf32 else _COMPUTE_32F, _DATA_TYPES[torch.float32]
        )
        # cuBLASLt's matrices are column-major, so it is asked for out.T = weight @ x.T.
        (a, transpose_a), (b, transpose_b), (c, _) = (_layout(stack, matrix) for matrix in (weight, x.T, out.T))
        _set("MatmulDesc", operation, _DESC_TRANSA, c_int32(transpose_a))
        _set("MatmulDesc", operation, _DESC_TRANSB, c_int32(transpose_b))

        preference = _create(stack, "MatmulPreference")
        _set("MatmulPreference", preference, _PREF_MAX_WORKSPACE_BYTES, c_uint64(_WORKSPACE_BYTES))
        _set("MatmulPreference", preference, _PREF_REDUCTION_SCHEME_MASK, c_uint32(_REDUCTION_SCHEME_COMPUTE_TYPE))
        results, count = (_HeuristicResult * _MOST_ALGORITHMS)(), c_int()
        _call("MatmulAlgoGetHeuristic", handle, operation, a, b, c, c, preference, len(results), results, byref(count))

        def run(result: _HeuristicResult, copy: torch.Tensor) -> None:
            product = (byref(one), copy.data_ptr(), a, x.data_ptr(), b)
            output = (byref(zero), out.data_ptr(), c, out.data_ptr(), c)
            means = (result.algo, workspace.data_ptr(), _WORKSPACE_BYTES, torch.cuda.current_stream().cuda_stream)
            _call("Matmul", handle, operation, *product, *output, *means)

        yield [functools.partial(run, result) for result in results[: count.value] if result.state == 0]


def _layout(stack: contextlib.ExitStack, matrix: torch.Tensor) -> tuple[c_void_p, bool]:
    """The matrix as it is stored, and whether cuBLASLt has to transpose that."""
    transposed = not matrix.T.is_contiguous()
    rows, columns = matrix.T.shape if transposed else matrix.shape
    return _create(stack, "MatrixLayout", _DATA_TYPES[matrix.dtype], rows, columns, rows), transposed


def _create(stack: contextlib.ExitStack, kind: str, *arguments: int) -> c_void_p:
    created = c_void_p()
    _call(f"{kind}Create", byref(created), *arguments)
    stack.callback(_call, f"{kind}Destroy", created)
    return created


def _set(kind: str, target: c_void_p, attribute: int, value: c_int32 | c_uint32 | c_uint64) -> None:
    _call(f"{kind}SetAttribute", target, attribute, byref(value), ctypes.sizeof(value))


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise CublasLtError(f"cublasLt{name}: {_library().cublasLtGetStatusString(status).decode()}")


@functools.cache
def _library() -> ctypes.CDLL:
    name = f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}"
    try:
        library = ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    except OSError:
        raise CublasLtError(f"this PyTorch has not loaded {name}") from None
    for function, parameters in _SIGNATURES.items():
        getattr(library, f"cublasLt{function}").argtypes = parameters
    library.cublasLtGetStatusString.restype = c_char_p
    return library
