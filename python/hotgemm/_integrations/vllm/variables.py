"""vLLM forwards the variables in its list to Ray's workers, and hashes their values into its compile cache's key."""

from __future__ import annotations

import functools
import hashlib
import os

import torch
from vllm import envs

from ... import _options
from ..._ops import capi
from . import SWITCH

_taken = hashlib.sha256()


def register() -> None:
    for name in _options.VARIABLES:
        envs.environment_variables[name] = functools.partial(os.environ.get, name)
    envs.environment_variables[SWITCH] = _fingerprint


def note_taken(description: str) -> None:
    _taken.update(description.encode())


def _fingerprint() -> str:
    """A compiled graph holds the calls of the layers that were taken, and their flags."""
    return f"{capi.build_info()['version']} {_options.flags(torch.float16)} {_taken.hexdigest()}"
