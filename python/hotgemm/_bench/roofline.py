"""The least time that this GPU needs for a case."""

import ctypes
import functools

import torch

from .._quantized.formats import FORMATS
from . import timing
from .experts_case import ExpertsCase

_MEMORY_CLOCK_RATE, _GLOBAL_MEMORY_BUS_WIDTH = 36, 37  # of CUdevice_attribute, in kHz and in bits
_SIDE = 4096


def microseconds(case: ExpertsCase) -> float:
    """To move its bytes at the card's nominal bandwidth, or to multiply as fast as cuBLAS, whichever takes longer."""
    quantized_x = FORMATS[case.format].x if case.format else None
    speed = 16 / quantized_x.encoding.bits if quantized_x else 1
    return max(case.bytes_moved / _bytes_per_microsecond(), case.flops / (speed * _flops_per_microsecond()))


@functools.cache
def _bytes_per_microsecond() -> float:
    driver, device = ctypes.CDLL("libcuda.so.1"), torch.cuda.current_device()
    kilohertz, bits = ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGetAttribute(ctypes.byref(kilohertz), _MEMORY_CLOCK_RATE, device)
    driver.cuDeviceGetAttribute(ctypes.byref(bits), _GLOBAL_MEMORY_BUS_WIDTH, device)
    transfers = 2 * kilohertz.value / 1e3
    return transfers * bits.value / 8 or torch.inf  # some integrated GPUs report no clock


@functools.cache
def _flops_per_microsecond() -> float:
    x, weight, out = torch.randn(3, _SIDE, _SIDE, dtype=torch.bfloat16, device="cuda")
    (time,) = timing.chain({"square": lambda _: torch.mm(x, weight.T, out=out)}, copies=1).values()
    return 2 * _SIDE**3 / time
