import subprocess
import sys

import hotgemm

PROGRAM = """
import sys, torch, hotgemm
assert not torch.cuda.is_initialized()
x = torch.ones(8, 8, device="cuda" if torch.cuda.is_available() else "cpu")
before = set(sys.modules)
hotgemm.matmul(x, hotgemm.linear(x, x), out=torch.empty_like(x))
print(sorted(set(sys.modules) - before), "torch._dynamo" in sys.modules)
"""


def test_neither_the_import_nor_a_first_call_loads_anything_heavy():
    finished = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    assert finished.stdout.strip() == "[] False"


def test_every_public_name_is_documented():
    assert all(getattr(hotgemm, name).__doc__ for name in hotgemm.__all__)
