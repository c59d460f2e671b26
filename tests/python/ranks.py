"""Two processes for gloo to join, whose products run on the twin."""

import os

import pytest
import torch
import torch.distributed as dist

from hotgemm import _routing
from hotgemm._models import devices

RANKS = 2


def on_each_rank(check, *arguments):
    """Calls `check(rank, *arguments)` in each process. The check starts the process group."""
    if not os.environ.get("HOTGEMM_TWIN_BINDING"):
        pytest.skip("needs the CPU twin named by HOTGEMM_TWIN_BINDING")
    torch.multiprocessing.spawn(_run, (check, *arguments), RANKS)


def _run(rank, check, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.ops.load_library(os.environ["HOTGEMM_TWIN_BINDING"])
    _routing.is_on_gpu = devices.is_on_hopper = lambda tensor: tensor.is_cpu
    check(rank, *arguments)
    dist.barrier()
    os._exit(0)  # a gloo thread that frees a tensor while Python shuts down aborts the process
