"""The planner's table of registers follows the kernels."""

import runpy
from pathlib import Path

import pytest

from hotgemm._ops import capi

ROOT = Path(__file__).parents[2]


def test_the_table_is_what_the_build_takes(capsys):
    table, build = (ROOT / "src/plan/registers.inc").read_text(), capi.build_info()
    if f"CUDA {build['cuda']}." not in table or "sm_90a" not in build["architectures"]:
        pytest.skip("the table is for another build")
    try:
        runpy.run_path(str(ROOT / "tools/tune/registers.py"), run_name="__main__")
    except RuntimeError as error:
        if "is needed, from the CUDA toolkit" not in str(error):
            raise
        pytest.skip(str(error))
    assert capsys.readouterr().out == table, "run: python tools/tune/registers.py > src/plan/registers.inc"
