"""What this machine has."""

import ctypes
import os
import platform
from typing import Any

import torch

from .._ops import capi

CARD_WITHOUT_GPU = "H100"

_CUDA_13 = 13000


def why_no_gpu() -> str | None:
    """What keeps hotgemm's kernels from running here, or None if nothing does."""
    driver = _driver_cuda_version()
    if driver is None:
        return "no NVIDIA driver was found"
    if driver < _CUDA_13:
        return f"the NVIDIA driver supports CUDA {_dotted(driver)}, and CUDA 13 needs driver 580 or later"
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return "PyTorch sees no GPU" + ("" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})")
    if torch.cuda.get_device_capability() < (8, 0):
        return f"the {torch.cuda.get_device_name()} is older than Ampere (sm_80)"
    return None


def describe() -> dict[str, Any]:
    build, driver, obstacle = capi.build_info(), _driver_cuda_version(), why_no_gpu()
    return {
        "hotgemm": build["version"],
        "built_with_cuda": build["cuda"],
        "architectures": build["architectures"],
        "kernels": len(build["kernels"]),
        "plans_for": build["cards"],
        "python": platform.python_version(),
        "torch": torch.__version__,
        "driver_cuda": driver and _dotted(driver),
        "gpu": None if obstacle else _gpu(),
        "no_gpu_because": obstacle,
    }


def _gpu() -> str:
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    memory = f"{card.total_memory / 2**30:.0f} GiB"
    return f"{card.name} (sm_{card.major}{card.minor}, {card.multi_processor_count} SMs, {memory})"


def _driver_cuda_version() -> int | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return None if driver.cuDriverGetVersion(ctypes.byref(version)) else version.value


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
