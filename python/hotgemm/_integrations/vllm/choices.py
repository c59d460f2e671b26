"""Keeps the results of the timings, so that later starts and the other ranks give the same bits."""

from __future__ import annotations

import contextlib
import hashlib
import json
from pathlib import Path

import torch
import vllm
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform
from vllm.utils.file_utils import atomic_writer

from ..._ops import capi
from . import logger, race
from .race import Ranges

known: dict[str, Ranges] = {}


def digest(*factors: object) -> str:
    return hashlib.sha256(repr(factors).encode()).hexdigest()[:16]


def settle(key: str, problem: race.Problem) -> Ranges:
    """The choice from memory, from the cache, or else from new timings."""
    if key in known:
        return known[key]
    path = _path(key)
    stored = _read(path)
    ranges = race.their_ranges(problem) if stored is None else stored
    if problem.is_replicated:
        # Whichever rank gets here first decides. Unlike a broadcast, this waits for no other rank.
        store = get_tp_group().cpu_group.get_group_store()
        ranges = _parse(store.compare_set(f"hotgemm/{key}", "", json.dumps(ranges)))
    if ranges != stored:
        _write(path, ranges)
    if ranges:
        spans = ", ".join(f"{first} to {last}" if first < last else str(first) for first, last in ranges)
        logger.info("hotgemm leaves %s to vLLM's faster kernel at %s tokens.", problem.name, spans)
    known[key] = ranges
    return ranges


def _path(key: str) -> Path:
    setting = digest(
        current_platform.get_device_name(), capi.build_info()["version"], vllm.__version__, torch.__version__
    )
    return Path(envs.VLLM_CACHE_ROOT, "torch_compile_cache", "hotgemm", setting, f"{key}.json")


def _parse(text: bytes) -> Ranges:
    return [(int(first), int(last)) for first, last in json.loads(text)]


def _read(path: Path) -> Ranges | None:
    with contextlib.suppress(OSError, TypeError, ValueError):  # a damaged file is timed and written again
        return None if envs.VLLM_DISABLE_COMPILE_CACHE else _parse(path.read_bytes())
    return None


def _write(path: Path, ranges: Ranges) -> None:
    if envs.VLLM_DISABLE_COMPILE_CACHE:
        return
    with contextlib.suppress(OSError):  # an engine that compiles nothing may have no cache to write to
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_writer(path) as file:
            json.dump(ranges, file)
