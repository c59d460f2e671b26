"""Tells how far the installed planner's choice is from the fastest plan in a sweep that the fit has not seen."""

from pathlib import Path
from statistics import mean, quantiles
from typing import Annotated

import typer
from cases import Case
from records import Product, read_products, report_refusals

from hotgemm._ops import capi

FITTED = sorted(Path(__file__).with_name("sweeps").glob("*.xz"))


def regret(product: Product, refusals: list[str]) -> float | None:
    """How much slower the choice is than the fastest plan, or None if the sweep did not time the choice."""
    case = product.case
    x, weights = case.operands("meta")
    problem = case.problem(x, weights[0], **case.arguments(x))

    def planned(plan: str | None) -> str:
        return str(capi.explain(problem, case.options(plan), card=product.card)["plan"])

    times = {}
    for plan, microseconds in product.microseconds.items():
        try:
            times[planned(plan)] = microseconds
        except ValueError as error:  # noqa: PERF203
            refusals.append(str(error))
    chosen = times.get(planned(None))
    # A refused plan still counts as a rival: to lose a fast plan is a regret too.
    return None if chosen is None else chosen / min(product.microseconds.values()) - 1


def report(title: str, losses: list[float]) -> None:
    if len(losses) > 1:
        print(
            f"{title}: {len(losses)} products; the choice loses {mean(losses):.2%} on average, "
            f"{quantiles(losses, n=20, method='inclusive')[-1]:.1%} at the 95th percentile, "
            f"{max(losses):.1%} at worst; {sum(loss > 0.1 for loss in losses)} lose over 10%"
        )


def main(
    sweep: Path,
    max_mean: Annotated[float | None, typer.Option(help="Fail if the mean is over this many per cent.")] = None,
    max_untimed: Annotated[int | None, typer.Option(help="Fail if more choices than this were not timed.")] = None,
) -> None:
    products = list(read_products([sweep]))
    refusals: list[str] = []
    regrets = [(regret(product, refusals), product.case) for product in products]
    losses: list[tuple[float, Case]] = [(loss, case) for loss, case in regrets if loss is not None]
    untimed = [case for loss, case in regrets if loss is None]

    fitted_weights = {(product.case.n, product.case.k) for product in read_products(FITTED)}
    report("all", [loss for loss, _ in losses])
    report("weights that the fit never saw", [loss for loss, case in losses if (case.n, case.k) not in fitted_weights])
    for loss, case in sorted(losses, reverse=True)[:5]:
        print(f"{loss:8.1%}  {case}")
    print(f"the choice was not timed for {len(untimed)} products", *untimed[:5], sep="\n          ")
    report_refusals(refusals, products)

    if not losses:
        raise SystemExit("there is no product whose choice was timed")
    if max_untimed is not None and len(untimed) > max_untimed:
        raise SystemExit(f"more than {max_untimed} choices were not timed, so the mean says too little")
    if max_mean is not None and 100 * mean(loss for loss, _ in losses) > max_mean:
        raise SystemExit(f"the mean regret is over {max_mean}%")


if __name__ == "__main__":
    typer.run(main)
