"""The `hotgemm` command. Each subcommand is a module."""

import sys

import typer

from . import bench, check, explain, export_solution, info

app = typer.Typer(
    help="Matrix multiplication for LLM inference on NVIDIA GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(bench.bench)
app.command()(check.check)
app.command()(explain.explain)
app.command()(export_solution.export_solution)
app.command()(info.info)


def main() -> None:
    """Exits with 2 for a wrong argument or file, and with 1 for any other failure."""
    try:
        app(prog_name="hotgemm")
    except (ValueError, OSError, RuntimeError) as error:
        print("hotgemm:", str(error).removeprefix("hotgemm: "), file=sys.stderr)
        sys.exit(1 if isinstance(error, RuntimeError) else 2)
