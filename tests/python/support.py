"""Operands whose products are known to the bit, and a view of the operators that a call reaches."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def whole(*shape, device, dtype=torch.float16):
    """Whole numbers so small that every fp32 sum of their products is exact, in any order."""
    return torch.randint(-3, 4, shape, device=device, dtype=dtype)


def reference(x, weight, bias=None, dtype=None):
    exact = torch.nn.functional.linear(x.double(), weight.double())
    return (exact if bias is None else exact + bias).to(dtype or x.dtype)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def error(found, exact):
    assert found.shape == exact.shape
    return ((found.double() - exact).norm() / exact.norm()).item()


class Operators(TorchDispatchMode):
    """Records each operator called inside the `with` block, and the flags of those that are hotgemm's."""

    def __init__(self):
        super().__init__()
        self.names, self.flags = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        names = [argument.name for argument in operator._schema.arguments]
        if operator.namespace == "hotgemm" and "flags" in names:
            self.flags.append(args[names.index("flags")])
        return operator(*args, **(kwargs or {}))
