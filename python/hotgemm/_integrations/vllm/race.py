"""Times one of our operators against vLLM's kernels on a model's own weights."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..._bench import timing
from . import logger, their_kernels

Arguments = dict[str, Any]
Ranges = list[tuple[int, int]]
"""The first and the last of each range of tokens that is left to vLLM."""

PER_TOKEN = ("x", "ids", "weights", "residual")

_MARGIN = 1.03  # two timings of one kernel differ by less
_TOLERANCE = 0.1  # each side rounds x to 8 bits in its own way
_MOST_COPIES = 12
_ROUNDS = (3, 7, 11)  # a win is timed again and for longer, since another process on the GPU can fake one


class Problem(NamedTuple):
    operator: Any
    arguments: Arguments  # of one call; only the sizes of its tensors are read
    most_tokens: int
    layers: list[Arguments]  # the weights that such calls meet
    remote_experts: int  # on other ranks
    is_replicated: bool  # on all tensor-parallel ranks
    has_cuda_graphs: bool  # without them, the host's time counts too

    @property
    def name(self) -> str:
        """For the log."""
        inputs = self.arguments["x"].shape[-1]
        if "ids" in self.arguments:
            return f"experts with {inputs} inputs"
        return f"a linear layer of {self.arguments.get('n') or self.arguments['weight'].shape[0]} x {inputs}"


def their_ranges(problem: Problem) -> Ranges:
    """Times the powers of two. The numbers between two of them go to vLLM if it wins at both."""
    counts = sorted({problem.most_tokens, *(2**power for power in range(problem.most_tokens.bit_length()))})
    with _disable_current_modes(), torch.no_grad(), _unseen_by_memory_profile():
        try:
            wins = {tokens: _is_theirs_faster(problem, _sample(problem, tokens)) for tokens in counts}
        except Exception as error:  # a build of vLLM may lack a kernel, or refuse a size
            logger.info("hotgemm keeps %s, since vLLM's kernel cannot run it: %r", problem.name, error)
            return []
    runs = [list(run) for won, run in itertools.groupby(counts, wins.get) if won]
    return [(run[0], run[-1]) for run in runs]


@contextlib.contextmanager
def _unseen_by_memory_profile() -> Iterator[None]:
    """vLLM shrinks the KV cache by the start's peak memory. PyTorch cannot set a peak, so a tensor restores it."""
    peak = torch.cuda.max_memory_allocated()
    yield
    if torch.cuda.max_memory_allocated() > peak:
        torch.cuda.reset_peak_memory_stats()
        torch.empty(max(peak - torch.cuda.memory_allocated(), 0), dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()


def _sample(problem: Problem, tokens: int) -> Arguments:
    """Real operands for so many tokens, which are spread evenly over any experts."""
    arguments, layer = problem.arguments, problem.layers[0]
    generator = torch.Generator(device := arguments["x"].device)

    def one(name: str, like: Tensor) -> Tensor:
        if name == "ids":
            local = (layer["down_packing"] or layer["down"].shape)[0]
            scores = torch.rand(tokens, local + problem.remote_experts, generator=generator, device=device)
            ids = scores.topk(int(like.shape[-1])).indices
            return ids.where(ids < local, -1).to(like.dtype)
        shape = (tokens, *like.shape[-1:]) if name in PER_TOKEN else like.shape
        noise = torch.randn([*map(int, shape)], generator=generator, dtype=like.dtype, device=device)
        return noise.zero_() if name.endswith("bias") or name == "residual" else noise  # these would hide an error

    others = {name: like for name, like in arguments.items() if isinstance(like, Tensor) and name not in layer}
    return arguments | {name: one(name, like) for name, like in others.items()}


def _is_theirs_faster(problem: Problem, sample: Arguments) -> bool:
    """The calls go through the layers as the model does, so their weights come from DRAM."""

    def call(function: Callable[..., Tensor], index: int) -> Tensor:
        return function(*(sample | problem.layers[index]).values())

    theirs = functools.partial(call, getattr(their_kernels, problem.operator._opname))
    ours = functools.partial(call, problem.operator)
    copies = min(len(problem.layers), _MOST_COPIES)
    for rounds in _ROUNDS:
        times = timing.chain({"theirs": theirs, "ours": ours}, copies, rounds=rounds, captured=problem.has_cuda_graphs)
        torch.cuda.empty_cache()  # the graphs hold their memory until then
        if times["theirs"] * _MARGIN >= times["ours"]:
            return False
    expected = ours(0)
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    return bool(norm(theirs(0).sub_(expected)) <= _TOLERANCE * norm(expected))
