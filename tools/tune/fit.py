"""Fits the cost model's correction to sweeps of products or of layers of experts, and writes it to src/plan."""

import re
import subprocess
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer
from layers import Layer
from records import Product, read_products, report_refusals
from torch import Tensor, nn

ROOT = Path(__file__).parents[2]
REFUSED = "refused: "  # as features.cpp starts such a line
MOST_PLANS = 64  # of one product; its slowest beyond these are left out


class Data(NamedTuple):
    """A row for each product and a column for each of its plans. Spare columns are not `timed`.

    `staging`, `product` and `features` have a further dimension, for the two products of a layer of experts.
    """

    sweep: Tensor
    held_back: Tensor
    timed: Tensor
    staging: Tensor
    product: Tensor
    features: Tensor
    log_time: Tensor

    def where(self, chosen: Tensor) -> "Data":
        return Data(*(column[chosen] for column in self))

    def above_least(self, values: Tensor) -> Tensor:
        values = values.where(self.timed, 100)
        return values - values.amin(1, keepdim=True)


class Correction(nn.Module):
    """The same network as in src/plan/correction.h."""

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
        return (data.staging + data.product * (0.8 * values[..., 0]).exp()).sum(-1).log()

    def read_cpp(self, text: str) -> None:
        numbers = iter(map(float, re.findall(r"(-?\d+\.\d+)F", text)))
        for layer in self.layers.values():
            for values in (layer.weight.data.T, layer.bias.data):
                values.copy_(torch.tensor([next(numbers) for _ in range(values.numel())]).view(values.shape))

    def as_cpp(self) -> str:
        def braced(values: Tensor) -> str:
            return "{" + ", ".join(f"{value:.4f}F" for value in values.tolist()) + "}"

        lines = ["// Written by tools/tune/fit.py."]
        for name, layer in self.layers.items():
            lines.append(f"constexpr Layer<{layer.in_features}, {layer.out_features}> {name}{{{{")
            lines += [f"    {braced(row)}," for row in layer.weight.T]
            lines.append(f"}}, {braced(layer.bias)}}};")
        return "\n".join(lines) + "\n"


def build_features(build: Path) -> Path:
    """Builds features.cpp against the planner as it is now, so that old sweeps serve a changed estimate."""
    if not (build / "tests").is_dir():
        raise SystemExit(f"{build} is no build with the tests: run scripts/setup --dev, or name another with --build")
    subprocess.run(["cmake", "--build", build, "--target", "tuner_features"], check=True)
    return build / "tests/tuner_features"


def ask_planner(products: list[Product], program: Path) -> Iterator[list[float] | None]:
    """For each plan of each product, its estimates and features, or None if the planner refuses it."""
    experts = isinstance(products[0].case, Layer)
    questions = "".join(
        f'"{card}" {case.code if experts else case.quantization.format} {" ".join(map(str, case))} {plan}\n'
        for _, card, case, plans in products
        for plan in plans
    )
    command = [program, "--experts"] if experts else [program]
    answers = subprocess.run(command, input=questions, capture_output=True, text=True, check=True).stdout.splitlines()
    report_refusals([line.removeprefix(REFUSED) for line in answers if line.startswith(REFUSED)], products)
    return (None if line.startswith(REFUSED) else [float(word) for word in line.split()] for line in answers)


def load(sweeps: list[Path], program: Path, chain_share: float = 0.5) -> Data:
    products = list(read_products(sweeps, chain_share))
    experts = isinstance(products[0].case, Layer)
    if any(isinstance(product.case, Layer) != experts for product in products):
        raise SystemExit("products and layers of experts have a fit each, so give sweeps of one kind")
    answers = ask_planner(products, program)
    tables, origins, held_back = [], [], []
    for sweep, _, case, plans in products:
        runnable = [[time, *answer] for time in plans.values() if (answer := next(answers))]
        if len(runnable) > 1:
            tables.append(torch.tensor(sorted(runnable)[: MOST_PLANS * (2 if experts else 1)]))
            origins.append(sweep)
            # Whole layers are held back, at every M, since it is other models that the planner must get right.
            sizes = case[2:] if experts else (case.n, case.k)
            held_back.append(zlib.crc32("x".join(map(str, sizes)).encode()) % 5 == 0)
    print(f"{len(products) - len(tables)} of {len(products)} products have fewer than two plans, and are left out")
    if not tables:
        raise SystemExit("there is nothing to fit")
    table = nn.utils.rnn.pad_sequence(tables, batch_first=True, padding_value=1)
    timed = torch.arange(table.shape[1]) < torch.tensor([len(rows) for rows in tables])[:, None]
    parts = table[..., 1:].unflatten(-1, (2 if experts else 1, -1))
    columns = parts[..., 0], parts[..., 1], parts[..., 2:], table[..., 0].log()
    return Data(torch.tensor(origins), torch.tensor(held_back), timed, *columns)


def loss(data: Data, predicted: Tensor) -> Tensor:
    """The order of a product's fastest plans counts most. Their common level follows the clock, and counts little."""
    regret, seeming_regret = data.above_least(data.log_time), data.above_least(predicted)
    weights = ((-6 * regret).exp() + (-12 * seeming_regret.detach()).exp() + 0.05) * data.timed
    weights = weights / weights.sum(1, keepdim=True)
    errors = predicted - data.log_time
    level = (weights * errors).sum(1, keepdim=True)
    misfit = nn.functional.smooth_l1_loss(errors, level.expand_as(errors), reduction="none", beta=0.03)
    choice = (-seeming_regret / 0.02).softmax(1)
    return (weights * (misfit + 0.1 * level.abs()) + 0.15 * choice * regret * (1 + 10 * regret)).sum(1).mean()


def train(data: Data, steps: int, extended: Path | None) -> Correction:
    """With `extended`, it starts from that file's weights, and changes only those of the last feature."""
    torch.manual_seed(0)
    model = Correction(data.features.shape[-1])
    if extended:
        model.read_cpp(extended.read_text())
        first = model.requires_grad_(False).layers["kFirst"].weight.requires_grad_()
        first.register_hook(lambda gradient: nn.functional.pad(gradient[:, -1:], (first.shape[1] - 1, 0)))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0 if extended else 0.04)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for _ in range(steps):
        batch = data.where(torch.randint(len(data.timed), (48,)))
        # A product's plans are all shifted alike, so that the fit learns how they differ, and not the product.
        shifted = batch._replace(features=batch.features + 0.1 * torch.randn_like(batch.features[:, :1]))
        optimizer.zero_grad()
        loss(batch, model(shifted)).backward()
        optimizer.step()
        schedule.step()
    return model


def report(title: str, data: Data, predicted: Tensor) -> None:
    """How much slower the model's choice was than the fastest plan timed beside it."""
    chosen = data.above_least(predicted).argmin(1, keepdim=True)
    losses = data.above_least(data.log_time).gather(1, chosen).expm1()
    typical_error = (predicted - data.log_time).gather(1, chosen).abs().median().expm1()
    print(
        f"{title}: {len(losses)} products; the choice loses {losses.mean():.1%} on average, "
        f"{losses.quantile(0.95):.1%} at the 95th percentile, {losses.max():.1%} at worst; "
        f"its time is typically off by {typical_error:.1%}"
    )


def main(
    sweeps: list[Path],
    steps: Annotated[int, typer.Option(help="How many steps the optimizer takes.")] = 12000,
    extend: Annotated[bool, typer.Option(help="Fit the last feature alone, so that no other plan changes.")] = False,
    chain_share: Annotated[float, typer.Option(help="The weight of a chain against a cold call.")] = 0.5,
    build: Annotated[Path, typer.Option(help="A CMake build of this tree, with the tests.")] = ROOT / "build/python",
) -> None:
    data = load(sweeps, build_features(build), chain_share)
    target = ROOT / "src/plan" / ("fitted_grouped.inc" if data.product.shape[-1] == 2 else "fitted.inc")
    report("the estimate alone", data, (data.staging + data.product).sum(-1).log())
    trial = train(data.where(~data.held_back), steps, target if extend else None)
    for sweep, path in enumerate(sweeps):
        if (chosen := data.held_back & (data.sweep == sweep)).any():
            held_back = data.where(chosen)
            report(f"{path.name}, layers held back from the fit", held_back, trial(held_back))
    model = train(data, steps, target if extend else None)
    report("all layers, fitted on all", data, model(data))
    target.write_text(model.as_cpp())


if __name__ == "__main__":
    typer.run(main)
