"""`options`, the variables that set its defaults, and the integer in which a call's switches reach the operators."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

import torch

# src/torch/flags.h reads the same bits.
PORTABLE = 1
BATCH_INVARIANT = 2
CONSTANT_WEIGHT = 4
ALLOW_TF32 = 8
FLOAT_RESULT = 16
INTERLEAVED = 32
RESULT_DTYPES = {torch.float32: FLOAT_RESULT, torch.float16: 64, torch.bfloat16: 128}  # with none, it is x's
_SM_LIMIT_SHIFT = 8
_MOST_SMS = 2**31 - 1
_SWITCHES = {"batch_invariant": BATCH_INVARIANT, "portable": PORTABLE}
VARIABLES = tuple(f"HOTGEMM_{name.upper()}" for name in (*_SWITCHES, "sm_limit"))


@contextlib.contextmanager
def options(
    *, batch_invariant: bool | None = None, sm_limit: int | None = None, portable: bool | None = None
) -> Iterator[None]:
    """Sets options for the calls that this thread makes inside the `with` block, and for their gradients.

    An option that is left out keeps its value. Variables such as HOTGEMM_BATCH_INVARIANT, one for each option and read
    at import, give every thread's defaults.

    Args:
        batch_invariant: A row's bits depend neither on the number of rows nor on the other rows.
        sm_limit: Occupy at most this many SMs, or all of them for 0.
        portable: Use the kernels that run on every GPU, even on Hopper.
    """
    before = _this_thread.flags
    _this_thread.flags = _changed(before, sm_limit, batch_invariant=batch_invariant, portable=portable)
    try:
        yield
    finally:
        _this_thread.flags = before


def flags(dtype: torch.dtype, constant_weight: bool = False) -> int:
    """The switches in force for a product of `dtype` operands."""
    bits = _this_thread.flags | CONSTANT_WEIGHT if constant_weight else _this_thread.flags
    return bits | ALLOW_TF32 if dtype is torch.float32 and _tf32_is_allowed() else bits


def result_dtype(flags: int, x: torch.dtype) -> torch.dtype:
    for dtype, bit in RESULT_DTYPES.items():
        if flags & bit:
            return dtype
    return x


def needs_own_kernels(flags: int) -> bool:
    """Whether an option is in force that PyTorch's kernels would not keep."""
    return bool(flags & (PORTABLE | BATCH_INVARIANT) or flags >> _SM_LIMIT_SHIFT)


def _tf32_is_allowed() -> bool:
    # The one getter that follows all of PyTorch's ways to set the precision, and that none of them makes raise.
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


# What torch.compiler.assume_constant_result does, without its slow import. Compiled code already guards the setting.
_tf32_is_allowed._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _changed(flags: int, sm_limit: int | None, **switches: bool | None) -> int:
    for name, value in switches.items():
        if value not in (None, False, True):
            raise TypeError(f"hotgemm: {name} must be True or False, but is {value!r}")
        if value is not None:
            flags = flags | _SWITCHES[name] if value else flags & ~_SWITCHES[name]
    if sm_limit is None:
        return flags
    if isinstance(sm_limit, bool) or not isinstance(sm_limit, int) or sm_limit < 0:
        raise ValueError(f"hotgemm: sm_limit must be a number of SMs, or 0 for all, but is {sm_limit!r}")
    return flags % (1 << _SM_LIMIT_SHIFT) | min(sm_limit, _MOST_SMS) << _SM_LIMIT_SHIFT


def switch_variable(name: str) -> bool:
    word = os.environ.get(name, "").strip().lower()
    if word in ("1", "true", "yes", "on"):
        return True
    if word in ("", "0", "false", "no", "off"):
        return False
    raise ValueError(f"hotgemm: {name} must be 1 or 0 (or true, yes, on, false, no, off), but is {word!r}")


def _count_variable(name: str) -> int:
    word = os.environ.get(name, "").strip() or "0"
    if not word.isdecimal():
        raise ValueError(f"hotgemm: {name} must be a number of SMs, or 0 for all, but is {word!r}")
    return int(word)


def _flags_from_environment() -> int:
    switches = {name: switch_variable(f"HOTGEMM_{name.upper()}") for name in _SWITCHES}
    return _changed(0, _count_variable("HOTGEMM_SM_LIMIT"), **switches)


class _ThreadState(threading.local):
    """Thread-local like `torch.no_grad`. `torch.compile` guards on it, which it cannot do for a context variable."""

    def __init__(self, flags: int) -> None:
        self.flags = flags


_this_thread = _ThreadState(_flags_from_environment())
