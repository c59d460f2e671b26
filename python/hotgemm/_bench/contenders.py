"""Who computes a case, on which operands, and whether the answers agree."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

import hotgemm

from . import cublaslt, rivals, timing
from .case import Case
from .timing import Call

# The largest difference allowed in any element, in standard deviations of the result: a few last places at six of them.
_TOLERANCE = {"fp16": 0.02, "bf16": 0.15, "tf32": 0.02, "fp32": 0.001}

# Relative errors of a whole result. Rivals may round the weight afresh, and a misread weight would give 1 or more.
_OUR_LOW_BIT_ERROR, _RIVAL_ERROR = 0.05, 0.5


class WrongResultError(RuntimeError):
    """hotgemm's answer differs from PyTorch's."""


@dataclass
class Field:
    """The contenders for one case. An opponent may have several algorithms, of which the fastest counts."""

    copies: int
    ours: dict[str, Call]  # by protocol
    opponents: dict[str, list[Call]]
    notes: list[str]


@contextlib.contextmanager
def dense(case: Case, device: str) -> Iterator[Field]:
    """hotgemm, PyTorch and cuBLASLt on the same operands, each checked against PyTorch."""
    x, weight = case.operands(device)
    weights = [weight, *(weight.clone() for _ in range(timing.copies_for(weight.nbytes) - 1))]
    out = x.new_empty(case.m, case.n)
    with case.precision(), contextlib.ExitStack() as stack:
        expected = x @ weight.T

        def is_right(call: Call) -> bool:
            out.fill_(math.nan)
            call(0)
            return agree(out, expected, case)

        ours = _ours(case, x, weights, out)
        # The first check waits for the device, so the copies are complete before constant_weight says they are.
        if not all(is_right(call) for call in ours.values()):
            raise WrongResultError("hotgemm's result differs from PyTorch's")
        field = Field(len(weights), ours, {"PyTorch": [lambda i: torch.mm(x, weights[i].T, out=out)]}, notes=[])
        try:
            algorithms = stack.enter_context(cublaslt.algorithms(x, weight, out, tf32=case.dtype == "tf32"))
            field.opponents["cuBLASLt"] = _usable([_on_copies(each, weights) for each in algorithms], is_right)
        except cublaslt.CublasLtError as error:
            field.notes.append(f"cuBLASLt is missing from some rows: {error}.")
        yield field


@contextlib.contextmanager
def quantized(case: Case, device: str) -> Iterator[Field]:
    """hotgemm and the other low-bit kernels on a quantized weight, and the dense opponents in 16 bits."""
    assert case.format is not None
    with dense(replace(case, format=None), device) as baseline:
        x, matrix = case.operands(device)
        first = hotgemm.quantize(matrix, case.format)
        copies = math.ceil(timing.copies_for(first.nbytes) / baseline.copies) * baseline.copies
        weights = [first, *(hotgemm.quantize(matrix, case.format) for _ in range(copies - 1))]
        expected = (x @ first.dequantize().T).float()

        def error(result: torch.Tensor) -> float:
            return relative_error(result, expected)

        ours = _ours_in_linear(x, weights, x.new_empty(case.m, case.n))
        if not all(error(call(0)) < _OUR_LOW_BIT_ERROR for call in ours.values()):
            raise WrongResultError("hotgemm's result differs from PyTorch's with the dequantized weight")
        opponents = {
            name: [_in_turn(call, baseline.copies) for call in calls] for name, calls in baseline.opponents.items()
        }
        field = Field(copies, dict(ours), opponents, baseline.notes)
        for name, rival in rivals.available(case.format).items():
            with noting_refusal(name, field.notes):
                field.opponents[name] = [_checked_rival(rival, x, weights, error)]
        yield field


@contextlib.contextmanager
def noting_refusal(opponent: str, notes: list[str]) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as refusal:  # libraries refuse a shape or a GPU with any type of exception
        reason = str(refusal).strip().partition("\n")[0] or type(refusal).__name__
        notes.append(f"{opponent} is missing from some rows: {reason}")


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return float((result.float() - expected).norm() / expected.norm())


def agree(result: torch.Tensor, expected: torch.Tensor, case: Case) -> bool:
    """Whether two products of standard normal operands differ by rounding alone. A NaN never agrees."""
    return bool((result - expected).abs_().max() <= _TOLERANCE[case.dtype] * math.sqrt(case.k))


def _ours(case: Case, x: torch.Tensor, weights: list[torch.Tensor], out: torch.Tensor) -> dict[str, Call]:
    if case.layout != "nt":
        return dict.fromkeys(["cold", "chain"], lambda i: hotgemm.matmul(x, weights[i].T, out=out))
    return dict(_ours_in_linear(x, weights, out))


def _ours_in_linear(
    x: torch.Tensor, weights: Sequence[torch.Tensor | hotgemm.QuantizedWeight], out: torch.Tensor
) -> dict[str, Callable[[int], torch.Tensor]]:
    return {
        "cold": lambda i: hotgemm.linear(x, weights[i], out=out),
        "chain": lambda i: hotgemm.linear(x, weights[i], out=out, constant_weight=True),
    }


def _checked_rival(
    rival: rivals.Rival, x: torch.Tensor, weights: list[hotgemm.QuantizedWeight], error: Callable[[torch.Tensor], float]
) -> Call:
    first = rival(x, weights[0])
    if not error(first.finish(first.run())) < _RIVAL_ERROR:
        raise WrongResultError("its result differs from PyTorch's")
    products = [first, *(rival(x, weight) for weight in weights[1:])]
    for product in products:
        product.run()  # whatever a copy sets up on first use must not be captured
    return lambda i: products[i].run()


def _in_turn(call: Call, copies: int) -> Call:
    return lambda i: call(i % copies)


def _on_copies(algorithm: cublaslt.Algorithm, weights: list[torch.Tensor]) -> Call:
    return lambda i: algorithm(weights[i])


def _usable(calls: list[Call], is_right: Callable[[Call], bool]) -> list[Call]:
    usable = []
    for call in calls:
        with contextlib.suppress(cublaslt.CublasLtError):  # the heuristic may offer what the launch refuses
            if is_right(call):
                usable.append(call)
    if not usable:
        raise cublaslt.CublasLtError("none of its algorithms gave PyTorch's result")
    return usable
