"""Printing that the subcommands share."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON on standard output.")]


def console(stderr: bool = False) -> Console:
    """Prints text as it is, even a file name with brackets or colons in it."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_record(record: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(record)
    else:
        console().print(_grid(record))


def _grid(record: Mapping[str, Any]) -> Table:
    grid = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for key, value in record.items():
        if isinstance(value, Mapping):
            grid.add_row(key.replace("_", " "), _grid(value))
        elif value is not None and value != []:
            grid.add_row(key.replace("_", " "), ", ".join(map(str, value)) if isinstance(value, list) else str(value))
    return grid
