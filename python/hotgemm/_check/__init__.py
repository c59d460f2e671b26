"""`hotgemm check`: proves the kernels on the card at hand."""
