"""`hotgemm bench`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

import hotgemm

from .._bench import contenders, plot, report, spelling, workloads
from .._bench.case import Case
from .._bench.experts_case import ExpertsCase
from .._bench.measure import PROTOCOLS, Run
from .._quantized.formats import FORMATS
from . import explain, generate, machine, output

Words = list[str] | None

_SOURCES_HELP = (
    "Weight shapes (4096x14336 is NxK, 16x4096x14336 is MxNxK), a model's folder, config.json or hub name, "
    "or a FlashInfer trace folder. Default: Llama-3.1-8B."
)
_FORMATS_HELP = f"The weight: dense (the default), {', '.join(FORMATS)}; or all, for every format but dense."
_EXPERTS_HELP = "A layer of experts, such as 128x8x2048x768: E experts, top-K, hidden size H, intermediate size I."
_ROUTING_HELP = "For experts: uniform (the default), skewed (all tokens on the same experts); or all."
_WHOLE_GRAPH_HELP = "With --generate: compile all layers as one graph, which takes far longer."
_INTERRUPTED = 130


def bench(
    sources: Annotated[Words, typer.Argument(metavar="SHAPE|PATH", help=_SOURCES_HELP)] = None,
    m: Annotated[Words, typer.Option("--m", "-m", "-M", metavar="LIST", help="Token counts, such as 1,16,256.")] = None,
    model: Annotated[Words, typer.Option(metavar="PATH", help="A model's folder, config.json or hub name.")] = None,
    dtype: Annotated[Words, typer.Option(metavar="LIST", help="fp16 (the default), bf16, tf32, fp32.")] = None,
    layout: Annotated[Words, typer.Option(metavar="LIST", help="nt (linear, the default), nn, tn, tt; or all.")] = None,
    formats: Annotated[Words, typer.Option("--format", metavar="LIST", help=_FORMATS_HELP)] = None,
    experts: Annotated[Words, typer.Option(metavar="ExKxHxI", help=_EXPERTS_HELP)] = None,
    routing: Annotated[Words, typer.Option(metavar="LIST", help=_ROUTING_HELP)] = None,
    protocol: Annotated[Words, typer.Option(metavar="LIST", help="cold, chain; the default is both.")] = None,
    decode: Annotated[bool, typer.Option("--generate", help="Time a whole model's decoding instead.")] = False,
    whole_graph: Annotated[bool, typer.Option("--whole-graph", help=_WHOLE_GRAPH_HELP)] = False,
    json: output.JsonFlag = False,
    plot_file: Annotated[Path | None, typer.Option("--plot", help="Draw speed-up against M: .png, .svg, .pdf.")] = None,
) -> None:
    """Time hotgemm against PyTorch, the best cuBLASLt algorithm, other low-bit kernels and vLLM's experts."""
    sources = [*(sources or []), *(model or [])]
    if decode:
        if m or layout or protocol or plot_file:
            raise ValueError("--generate decodes at batch 1, and takes no --m, --layout, --protocol or --plot")
        if experts or routing:
            raise ValueError("--generate runs a model's own experts and router, and takes no --experts or --routing")
        is_sound = generate.run(sources, dtype or [], formats or [], whole_graph=whole_graph, json=json)
        raise typer.Exit(not is_sound)
    if whole_graph:
        raise ValueError("--whole-graph goes with --generate")

    cases, notes = workloads.gather(
        sources,
        spelling.sizes(m or []),
        spelling.dtypes(dtype or []),
        spelling.layouts(layout or []),
        spelling.weight_formats(formats or []),
        experts or [],
        spelling.routings(routing or []),
    )
    protocols = spelling.protocols(protocol or []) or list(PROTOCOLS)
    if plot_file:
        plot_file = plot_file.expanduser()
        plot.check_target(plot_file)

    console = output.console(stderr=json)
    facts = machine.describe()
    run, plans, finished = Run(notes=notes), [], True
    if facts["gpu"]:
        console.print(f"hotgemm {facts['hotgemm']} and PyTorch {facts['torch']} on {facts['gpu']}")
        finished = _measure(run, cases, protocols)
        console.print(*report.tables(run.results), sep="\n")
    else:
        console.print(f"No GPU, so nothing is timed: {facts['no_gpu_because']}.")
        plans = _rehearse(run, cases, console)
    contested = [result for result in run.results if result.speedups]
    if plot_file and not contested:
        run.notes.append(f"{plot_file} was not written, since nothing was timed beside an opponent.")

    for note in run.notes:
        console.print(note, style="yellow")
    for failure in run.failures:
        console.print(f"FAILED {failure}", style="bold red")
    if json:
        results = [report.as_json(result) for result in run.results]
        output.print_json(
            {"machine": facts, "results": results, "plans": plans, "notes": run.notes, "failures": run.failures}
        )
    if plot_file and contested:
        plot.save(contested, facts["gpu"], plot_file)
    raise typer.Exit(bool(run.failures) if finished else _INTERRUPTED)


def _measure(run: Run, cases: Sequence[Case | ExpertsCase], protocols: Sequence[str]) -> bool:
    """Whether it got to the end. If it did not, `run` keeps what was measured."""
    console = output.console(stderr=True)
    with Progress(console=console, transient=True, auto_refresh=False, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, description=f"{case!s:32}", completed=done, refresh=True)
            try:
                run.measure(case, protocols)
            except KeyboardInterrupt:
                run.notes.append(f"Interrupted after {done} of {len(cases)} cases.")
                return False
            except RuntimeError as error:  # after a CUDA error, no later call can be trusted
                run.failures.append(f"{case}: {error}")
                run.notes.append(f"Stopped after {done} of {len(cases)} cases.")
                break
    return True


def _rehearse(run: Run, cases: Sequence[Case | ExpertsCase], console: Console) -> list[dict[str, Any]]:
    """What can be done without a GPU: check a product on the CPU, and show the plans."""
    small = Case(m=5, n=24, k=40, dtype="fp32")
    x, weight = small.operands("cpu")
    if contenders.agree(hotgemm.linear(x, weight), (x.double()[:, None] * weight).sum(-1), small):
        console.print("A small product on the CPU, which hotgemm hands to PyTorch, is correct.")
    else:
        run.failures.append(f"{small}: the result on the CPU is wrong")
    planned = [(case, explain.plan(case, machine.CARD_WITHOUT_GPU)) for case in cases]
    console.print(f"\nThe plans that an {machine.CARD_WITHOUT_GPU} would get:", style="bold")
    console.print(report.plans(planned))
    return [asdict(case) | {"plan": plan} for case, plan in planned]
