"""Tells how far the installed planner's choice is from the fastest plan in a sweep that the fit has not seen."""

from pathlib import Path
from statistics import mean, quantiles

import typer
from cases import Case
from fit import read_products

from hotgemm._ops import capi

FITTED = sorted(Path(__file__).with_name("sweeps").glob("*.xz"))


def choice(case: Case, card: str) -> str:
    x, weights = case.operands("meta")
    problem = capi.problem(x, weights[0], **case.arguments(x))
    problem.quantization = case.quantization
    return str(capi.explain(problem, case.options(), card=card)["plan"])


def report(title: str, losses: list[float]) -> None:
    if len(losses) > 1:
        print(
            f"{title}: {len(losses)} products; the choice loses {mean(losses):.1%} on average, "
            f"{quantiles(losses, n=20, method='inclusive')[-1]:.1%} at the 95th percentile, "
            f"{max(losses):.1%} at worst; {sum(loss > 0.1 for loss in losses)} lose over 10%"
        )


def main(sweep: Path) -> None:
    products = list(read_products([sweep]))
    losses = [
        (times[plan] / min(times.values()) - 1, case)
        for _, card, case, times in products
        if (plan := choice(case, card)) in times
    ]
    fitted_weights = {(product.case.n, product.case.k) for product in read_products(FITTED)}
    report("all", [loss for loss, _ in losses])
    report("weights that the fit never saw", [loss for loss, case in losses if (case.n, case.k) not in fitted_weights])
    print(f"the choice was not timed for {len(products) - len(losses)} products")
    for loss, case in sorted(losses, reverse=True)[:5]:
        print(f"{loss:6.1%}  {case}")


if __name__ == "__main__":
    typer.run(main)
