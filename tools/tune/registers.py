"""Prints src/plan/registers.inc from the installed library, for the families whose blocks can share an SM."""

import re

from hotgemm._cli import disassembly
from hotgemm._ops import capi

GRANULE = 8  # in which a thread's registers are allocated


def main() -> None:
    build = capi.build_info()
    modules = disassembly.cuobjdump("--dump-resource-usage").split("arch = ")
    for_hopper = "".join(module for module in modules if module.startswith("sm_90"))
    counts = dict(re.findall(r"Function (\w+):\s+REG:(\d+)", for_hopper))
    print(f"// Written by tools/tune/registers.py, from a build with CUDA {build['cuda']}.")
    for kernel in build["kernels"]:
        if kernel.startswith(("direct", "swapped", "gemv", "grouped_swapped", "grouped_gemv")):
            count = int(counts[disassembly.symbol(kernel)])
            print(f'{{"{kernel}", {count + -count % GRANULE}}},')


if __name__ == "__main__":
    main()
