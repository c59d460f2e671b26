"""`python -m hotgemm` is the `hotgemm` command."""

from ._cli import main

main()
