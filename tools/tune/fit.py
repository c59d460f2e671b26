"""Fits the cost model's correction to sweeps, and writes it to src/plan/fitted.inc."""

import json
import lzma
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer
from cases import Case
from torch import Tensor, nn

ROOT = Path(__file__).parents[2]
KERNEL_FORMATS = {"int4": "int4f16", "fp8_block": "fp8block"}


class Timing(NamedTuple):
    group: int
    card: str
    case: Case
    plan: str
    microseconds: float


class Data(NamedTuple):
    """One row for each timed plan."""

    group: Tensor
    held_back: Tensor
    staging: Tensor
    product: Tensor
    features: Tensor
    log_time: Tensor

    def where(self, chosen: Tensor) -> "Data":
        return Data(*(column[chosen] for column in self))

    def least_in_group(self, values: Tensor) -> Tensor:
        least = values.new_zeros(int(self.group.max()) + 1)
        return least.scatter_reduce(0, self.group, values, "amin", include_self=False)[self.group]

    def sum_in_group(self, values: Tensor) -> Tensor:
        return values.new_zeros(int(self.group.max()) + 1).index_add(0, self.group, values)[self.group]


class Correction(nn.Module):
    """The same network as in src/plan/cost.cpp."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.layers = nn.ModuleDict(
            {"kFirst": nn.Linear(features, 48), "kMiddle": nn.Linear(48, 16), "kLast": nn.Linear(16, 1)}
        )

    def forward(self, data: Data) -> Tensor:
        """The logarithm of the predicted time."""
        values = data.features
        for layer in self.layers.values():
            values = layer(values)
            values = values * (1 + values * values).rsqrt()
        return (data.staging + data.product * (0.8 * values[:, 0]).exp()).log()

    def as_cpp(self) -> str:
        def braced(values: Tensor) -> str:
            return "{" + ", ".join(f"{value:.4f}F" for value in values.tolist()) + "}"

        lines = ["// Written by tools/tune/fit.py."]
        for name, layer in self.layers.items():
            lines.append(f"constexpr Layer<{layer.in_features}, {layer.out_features}> {name}{{{{")
            lines += [f"    {braced(row)}," for row in layer.weight.T]
            lines.append(f"}}, {braced(layer.bias)}}};")
        return "\n".join(lines) + "\n"


def read_timings(sweeps: list[Path]) -> Iterator[Timing]:
    group = 0
    for path in sweeps:
        with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as lines:
            for result in map(json.loads, lines):
                case, card = Case.parse(result["case"]), result["card"].replace(" ", "")
                for times in result["groups"]:
                    group += 1
                    for plan, (cold, chain) in times.items():
                        if not plan.startswith(("torch", "portable")):
                            yield Timing(group, card, case, plan, (cold * chain) ** 0.5)


def ask_planner(timings: list[Timing]) -> list[list[float]]:
    """Builds features.cpp against the planner as it is now, so that old sweeps serve a changed estimate."""
    toolkit = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parents[1]
    includes = [f"-I{folder}" for folder in (ROOT / "src", ROOT / "include", toolkit / "include")]
    planner = [ROOT / f"src/plan/{name}.cpp" for name in ("catalog", "choice", "cost", "device", "estimate", "plan")]
    questions = "".join(
        f"{card} {KERNEL_FORMATS.get(case.format, case.format)} {' '.join(map(str, case[1:]))} {plan}\n"
        for _, card, case, plan, _ in timings
    )
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "features"
        sources = [Path(__file__).with_name("features.cpp"), *planner]
        subprocess.run(["c++", "-std=c++17", *includes, *sources, "-o", program], check=True)
        answers = subprocess.run([program], input=questions, capture_output=True, text=True, check=True).stdout
    return [[float(word) for word in line.split()] for line in answers.splitlines()]


def load(sweeps: list[Path]) -> Data:
    timings = list(read_timings(sweeps))
    known = [(timing, answer) for timing, answer in zip(timings, ask_planner(timings), strict=True) if len(answer) > 1]
    answers = torch.tensor([answer for _, answer in known])
    return Data(
        group=torch.tensor([timing.group for timing, _ in known]),
        # Whole layers are held back, at every M, since it is other models that the planner must get right.
        held_back=torch.tensor([zlib.crc32(f"{t.case.n}x{t.case.k}".encode()) % 5 == 0 for t, _ in known]),
        staging=answers[:, 0],
        product=answers[:, 1],
        features=answers[:, 2:],
        log_time=torch.tensor([timing.microseconds for timing, _ in known]).log(),
    )


def train(data: Data, steps: int) -> Correction:
    """What counts is the order of a group's fastest plans. Its common level, which follows the clock, counts little."""
    torch.manual_seed(0)
    model = Correction(data.features.shape[1])
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    truly_fast = (-6 * (data.log_time - data.least_in_group(data.log_time))).exp()
    for _ in range(steps):
        predicted = model(data)
        seemingly_fast = (-12 * (predicted - data.least_in_group(predicted))).exp().detach()
        weights = truly_fast + seemingly_fast + 0.05
        weights = weights / data.sum_in_group(weights)
        errors = predicted - data.log_time
        level = data.sum_in_group(weights * errors)
        losses = nn.functional.smooth_l1_loss(errors, level, reduction="none", beta=0.03) + 0.1 * level.abs()
        optimizer.zero_grad()
        ((weights * losses).sum() / weights.sum()).backward()
        optimizer.step()
        schedule.step()
    return model


def report(title: str, data: Data, predicted: Tensor) -> None:
    """How much slower the model's choice was than the fastest plan timed beside it."""
    chosen = predicted == data.least_in_group(predicted)
    losses = (data.log_time - data.least_in_group(data.log_time))[chosen].expm1()
    typical_error = (predicted - data.log_time)[chosen].abs().median().expm1()
    print(
        f"{title}: {len(data.group.unique())} products; the choice loses {losses.mean():.1%} on average, "
        f"{losses.quantile(0.95):.1%} at the 95th percentile, {losses.max():.1%} at worst; "
        f"its time is typically off by {typical_error:.1%}"
    )


def main(sweeps: list[Path], steps: Annotated[int, typer.Option(help="Of the optimizer.")] = 2000) -> None:
    data = load(sweeps)
    held_back = data.where(data.held_back)
    report("the estimate alone", data, (data.staging + data.product).log())
    report("layers held back from the fit", held_back, train(data.where(~data.held_back), steps)(held_back))
    model = train(data, steps)
    report("all layers, fitted on all", data, model(data))
    (ROOT / "src/plan/fitted.inc").write_text(model.as_cpp())


if __name__ == "__main__":
    typer.run(main)
