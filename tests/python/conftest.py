"""Where a test runs.

`gpu` needs a real GPU. `kernels` takes one if there is one, and otherwise the CPU twin, if HOTGEMM_TWIN_BINDING names
the libhotgemm_torch_twin.so that tests/python/twin builds. `device` is `kernels`, and then the CPU through PyTorch.
"""

import functools
import os

import pytest
import torch

from hotgemm import _routing
from hotgemm._models import devices


@functools.cache
def load_twin():
    if not (path := os.environ.get("HOTGEMM_TWIN_BINDING")):
        pytest.skip("needs an NVIDIA GPU, or the CPU twin named by HOTGEMM_TWIN_BINDING")
    torch.ops.load_library(path)


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return "cuda"


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.setattr(_routing, "_has_other_cards", lambda: False)  # on any card, the kernels are what is tested
    if torch.cuda.is_available():
        return "cuda"
    load_twin()
    monkeypatch.setattr(_routing, "is_on_gpu", lambda tensor: tensor.is_cpu)
    return "cpu"


@pytest.fixture
def hopper(kernels, monkeypatch):
    """`kernels`, which `accelerate` takes for a Hopper GPU."""
    if kernels == "cpu" or torch.cuda.get_device_capability() != (9, 0):
        monkeypatch.setattr(devices, "is_on_hopper", _routing.is_on_gpu)
    return kernels


@pytest.fixture(params=["kernels", "pytorch"])
def device(request):
    return request.getfixturevalue("kernels") if request.param == "kernels" else "cpu"


@pytest.fixture(params=[torch.float16, torch.bfloat16, torch.float32], ids=["fp16", "bf16", "fp32"])
def dtype(request):
    return request.param


@pytest.fixture
def precision():
    """Sets PyTorch's fp32 matmul precision for one test."""
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
