"""`hotgemm info`."""

from . import machine, output


def info(json: output.JsonFlag = False) -> None:
    """Show the versions, the GPU and the architectures that were built."""
    output.print_record(machine.describe(), json)
